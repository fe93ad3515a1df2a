"""A treebank's three splits, from files or by name."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from datamodules.formats.conllu import Sentence, read_conllu
from datamodules.splitting import SPLITS, TRANSFER, fill_missing_splits
from datamodules.treebanks.named import EWT_SHA256, RELEASE, is_ewt, treebank_files
from lightprobe.core.errors import UserError, each
from lightprobe.core.lines import content_digest


@dataclass(frozen=True)
class Treebank:
    splits: dict[str, list[Sentence]]
    files: dict[str, str]
    """The SHA-256 of each file read, uncompressed."""
    notes: list[str]
    """What a reader of the results should know about this data."""


def load_treebank(
    name: str | None = None,
    *,
    train: str | Path | None = None,
    dev: str | Path | None = None,
    test: str | Path | None = None,
    transfer: Sequence[str] = (),
    limit: int | None = None,
    seed: int = 0,
    encoding: str = "utf-8",
) -> Treebank:
    """Read a named treebank or CoNLL-U files. Paths win over the name, and `train` sets it aside.

    A missing dev or test split is cut from the training sentences with `seed`. `limit` keeps the
    first sentences of each split. Each name or file of `transfer` is a further test split.
    """
    given = zip(SPLITS, (train, dev, test), strict=True)
    paths = {split: [Path(path).expanduser()] for split, path in given if path is not None}
    further = {f"{TRANSFER}{other}": _transfer_files(other) for other in transfer}
    paths |= further
    named: dict[str, list[Path]] = {}
    if train is None:
        if name is None:
            raise UserError("There is no data: set data.name or data.train.")
        named = treebank_files(name)
        named = {split: files for split, files in named.items() if split not in paths}
    splits: dict[str, list[Sentence]] = {}
    digests = {}

    def read(file: tuple[str, Path]) -> None:
        split, path = file
        digest = digests[f"{split}/{path.name}"] = content_digest(path)
        is_own = split not in named and (split in SPLITS or _is_file(split.removeprefix(TRANSFER)))
        sentences = _sentences(path, encoding if is_own else "utf-8", digest)
        splits.setdefault(split, []).extend(sentences)

    each(read, [(split, path) for split, files in (named | paths).items() for path in files])
    notes = _notes_on(name, named, digests) if name and named else []
    origin = next(splits[split][0].path for split in SPLITS if split in splits)
    notes += fill_missing_splits(splits, lambda sentence: sentence.words, origin, seed)
    kept = {split: splits[split][:limit] for split in (*SPLITS, *further)}
    return Treebank(kept, digests, notes)


@lru_cache(maxsize=6)
def _sentences(path: Path, encoding: str, digest: str) -> tuple[Sentence, ...]:
    """Each task and bank of a study reads the same files. By its digest, an edited one is new."""
    return tuple(read_conllu(path, encoding))


def _notes_on(name: str, named: dict[str, list[Path]], digests: dict[str, str]) -> list[str]:
    if name == "sample":
        return [
            "This is a demonstration on a small, model-labelled sample. For a real experiment, "
            "run: lightprobe train --config pos_distilgpt2"
        ]
    return [
        f"{path} differs from EWT {RELEASE}, to which {name} is pinned."
        for split, (path, *_) in named.items()
        if is_ewt(name) and digests[f"{split}/{path.name}"] != EWT_SHA256[split]
    ]


def _transfer_files(name: str) -> list[Path]:
    """A file, or the test split of a named treebank."""
    if _is_file(name):
        return [Path(name).expanduser()]
    files = treebank_files(name)
    return files.get("test") or next(iter(files.values()))


def _is_file(name: str) -> bool:
    return bool(Path(name).suffix) or Path(name).expanduser().is_file()
