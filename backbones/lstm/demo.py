"""A small LSTM for demonstrations, pretrained on first use from a bundled text."""

import tempfile
from dataclasses import asdict
from pathlib import Path

from filelock import FileLock

from backbones.pretrain_settings import LstmSettings
from lightprobe_core.storage import atomic_write, cache_folder, file_digest, value_digest

TEXT = Path(__file__).with_name("demo.txt")
SETTINGS = LstmSettings(
    hidden=96, epochs=8, batch_size=16, bptt=16, lr=0.015, dropout=0.2, samples=256, tokenized=True
)
HELD_OUT_EVERY = 20


def demo_folder() -> Path:
    """The model's folder in the cache, after training the model if it is not there yet."""
    key = value_digest([file_digest(TEXT), asdict(SETTINGS)])
    folder = cache_folder() / "models" / f"demo-{key[:16]}"
    if folder.exists():  # It arrives whole, and a read-only cache has no lock to give.
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            _pretrain(folder)
    return folder


def _pretrain(folder: Path) -> None:
    from backbones.lstm.pretrain import pretrain_lstm  # Lightning is slow to import.

    train = TEXT.read_bytes().splitlines(keepends=True)
    valid = train[::HELD_OUT_EVERY]
    del train[::HELD_OUT_EVERY]
    with tempfile.TemporaryDirectory() as scratch, atomic_write(folder) as out:
        texts = {"train": Path(scratch, "train.txt"), "valid": Path(scratch, "valid.txt")}
        texts["train"].write_bytes(b"".join(train))
        texts["valid"].write_bytes(b"".join(valid))
        pretrain_lstm(texts, out, SETTINGS, "cpu", "float32", verbose=False)
