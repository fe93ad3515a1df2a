"""Pretraining an LSTM language model on plain text, into a folder that `LstmBackbone` reads."""

import json
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import torch
from filelock import FileLock, Timeout
from lightning.pytorch.utilities.exceptions import SIGTERMException

from backbones.corpus import Corpus
from backbones.devices import choose_device
from backbones.errors import writing_to
from backbones.lightning_setup import quiet_trainer
from backbones.lstm.callbacks import Bar, Epochs, KeptSteps
from backbones.lstm.language_model import LanguageModel
from backbones.lstm.settings import LstmSettings
from backbones.lstm.vocabulary import Vocabulary
from backbones.lstm.weights import (
    DAMAGED_RECORD,
    FORMAT,
    RECORD_FILE,
    VOCAB_FILE,
    WEIGHTS_FILE,
    check_empty,
    write_weights,
)
from backbones.lstm.windows import TrainingWindows, evaluation_windows, read_stream
from lightprobe.core.errors import UserError
from lightprobe.core.progress import console, progress_bars
from lightprobe.core.storage import atomic_write, check_format, file_digest

CHECKPOINT_FILE = "resume.ckpt"
KEPT_FOLDER = "checkpoints"

Precision = Literal["auto", "float32", "bfloat16"]


def pretrain_lstm(
    texts: dict[str, Path],
    out: Path,
    settings: LstmSettings,
    accelerator: str = "auto",
    precision: Precision = "auto",
    verbose: bool = True,
    checkpoints: int = 0,
) -> dict[str, float]:
    """Train on `texts` (`train`, `valid` and optionally `test`) and return the perplexities.

    A second call with the same texts and settings resumes after the last whole epoch, or returns
    at once if the run has finished. The model is also kept at `checkpoints` steps along the way,
    which changes nothing in its training.
    """
    if checkpoints < 0 or checkpoints == 1:
        raise UserError(f"--checkpoints is {checkpoints}, not 0 or at least 2: the first and last.")
    device = choose_device(accelerator)
    for split, path in texts.items():
        if not path.is_file():
            raise UserError(f"--{split}: {path} is not a file.")
    digests = {split: file_digest(path) for split, path in texts.items()}
    record: dict[str, Any] = {"format": FORMAT, "settings": asdict(settings), "sha256": digests}
    record |= {"checkpoints": checkpoints} if checkpoints else {}
    if finished := _earlier_record(out, record).get("perplexity"):
        return finished

    corpora = {
        split: Corpus(path, settings.encoding, settings.tokenized) for split, path in texts.items()
    }
    vocabulary = Vocabulary.from_text(corpora["train"], settings.min_count, settings.max_vocab)
    streams = {split: read_stream(corpus, vocabulary) for split, corpus in corpora.items()}
    if not vocabulary.ids:
        raise UserError(f"No word of {texts['train']} reaches --min-count {settings.min_count}.")
    if verbose:
        tokens = len(streams["train"]) - 1
        console.print(f"{tokens:,} training tokens, and a vocabulary of {len(vocabulary):,}")

    with writing_to(out), _sole_run(out):
        if finished := _earlier_record(out, record).get("perplexity"):
            return finished
        _write_record(out, record)
        # Training seeds the global generators, since dropout takes no other.
        with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
            record |= _train(
                streams, vocabulary, out, settings, device, precision, verbose, checkpoints
            )
        _write_record(out, record)
        for leftover in [out / CHECKPOINT_FILE, *out.rglob(".*.partial")]:
            leftover.unlink()
    return record["perplexity"]


@contextmanager
def _sole_run(out: Path) -> Iterator[None]:
    """Hold the folder's lock, and end with SIGTERM's own status if that stops the run."""
    try:
        with FileLock(out / ".lock", blocking=False):
            yield
    except Timeout:
        raise UserError(f"Another process is training in {out}.") from None
    except SIGTERMException:
        raise SystemExit(128 + signal.SIGTERM) from None  # Lightning would report success.


def _train(
    streams: dict[str, torch.Tensor],
    vocabulary: Vocabulary,
    out: Path,
    settings: LstmSettings,
    device: torch.device,
    precision: Precision,
    verbose: bool,
    checkpoints: int,
) -> dict[str, Any]:
    """Fit the model, save its best weights, and return what the record says of the run."""
    torch.manual_seed(settings.seed)
    model = LanguageModel(settings, streams["train"].bincount(minlength=len(vocabulary)))
    if precision == "auto":
        # cuDNN's LSTM runs in TF32, and autocast would take it to float16.
        precision = "float32"
    shape = settings.batch_size, settings.bptt
    epochs = Epochs(out / CHECKPOINT_FILE, settings.seed)
    kept = [KeptSteps(out / KEPT_FOLDER, vocabulary, checkpoints)] if checkpoints else []
    with progress_bars() as progress:
        trainer = quiet_trainer(
            device,
            max_epochs=settings.epochs,
            precision="bf16-mixed" if precision == "bfloat16" else "32-true",
            callbacks=[epochs, *kept, Bar(progress, each_epoch=verbose)],
            inference_mode=False,  # Or autocast converts the whole decoder again at every use.
        )
        trainer.fit(
            model,
            TrainingWindows(streams["train"], vocabulary, *shape),
            evaluation_windows(streams["valid"], *shape),
            ckpt_path=epochs.checkpoint if epochs.checkpoint.exists() else None,
            weights_only=True,
        )
        perplexity = {"valid": min(epochs.perplexities)}
        if "test" in streams:
            model.load_state_dict(epochs.best_weights)
            trainer.validate(model, evaluation_windows(streams["test"], *shape), verbose=False)
            perplexity["test"] = model.perplexity
    vocabulary.write(out / VOCAB_FILE)
    write_weights(epochs.best_weights, out / WEIGHTS_FILE)
    return {
        "device": device.type,
        "precision": precision,
        "valid_perplexity_by_epoch": epochs.perplexities,
        "perplexity": perplexity,
    }


def _earlier_record(out: Path, record: dict[str, Any]) -> dict[str, Any]:
    """The record of this same run in `out`, if any. Anything else there is refused."""
    path = out / RECORD_FILE
    if not path.exists():
        check_empty(out)
        return {}
    try:
        earlier = json.loads(path.read_bytes())
        check_format(path, earlier["format"], FORMAT)
        was, now = (run["settings"] | run["sha256"] for run in (earlier, record))
    except DAMAGED_RECORD:
        raise UserError(f"{path} is damaged. Choose another --out.") from None
    if "checkpoints" in record or "perplexity" not in earlier:  # Spare ones do no harm.
        was["checkpoints"], now["checkpoints"] = (x.get("checkpoints") for x in (earlier, record))
    if changed := [key for key in was | now if was.get(key) != now.get(key)]:
        options = ", ".join(f"--{key.replace('_', '-')}" for key in changed)
        raise UserError(f"{out} holds a run with a different {options}. Choose another --out.")
    return earlier


def _write_record(out: Path, record: dict[str, Any]) -> None:
    with atomic_write(out / RECORD_FILE) as partial:
        partial.write_text(json.dumps(record, indent=2) + "\n")
