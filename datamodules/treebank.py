"""A treebank's three splits, from files or by name."""

import gzip
import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from backbones.errors import UserError
from datamodules import named_treebanks
from datamodules.conllu import Sentence, read_conllu
from datamodules.named_treebanks import SPLITS

HELD_OUT_SHARE = 0.1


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
    limit: int | None = None,
    seed: int = 0,
    encoding: str = "utf-8",
) -> Treebank:
    """Read a named treebank or CoNLL-U files. Paths win over the name, and `train` sets it aside.

    A missing dev or test split is cut from the training sentences with `seed`. `limit` keeps the
    first sentences of each split.
    """
    given = zip(SPLITS, (train, dev, test), strict=True)
    paths = {split: [Path(path).expanduser()] for split, path in given if path is not None}
    named: dict[str, list[Path]] = {}
    if train is None:
        if name is None:
            raise UserError("There is no data: set data.name or data.train.")
        named = named_treebanks.treebank_files(name)
        named = {split: files for split, files in named.items() if split not in paths}
    splits = {
        split: [sentence for path in files for sentence in read_conllu(path, code)]
        for group, code in ((named, "utf-8"), (paths, encoding))
        for split, files in group.items()
    }
    digests = {
        f"{split}/{path.name}": content_digest(path)
        for split, files in (named | paths).items()
        for path in files
    }
    notes = _notes_on(name, named, digests) if name and named else []
    notes += _fill_missing_splits(splits, seed)
    return Treebank({split: splits[split][:limit] for split in SPLITS}, digests, notes)


def content_digest(path: Path) -> str:
    """The SHA-256 of a file, after gzip is undone."""
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _notes_on(name: str, named: dict[str, list[Path]], digests: dict[str, str]) -> list[str]:
    if name == "sample":
        return [
            "This is a demonstration on a small, model-labelled sample. For a real experiment, "
            "run: lightprobe train --config pos_distilgpt2"
        ]
    return [
        f"{path} differs from EWT {named_treebanks.RELEASE}, to which {name} is pinned."
        for split, (path, *_) in named.items()
        if named_treebanks.is_ewt(name)
        and digests[f"{split}/{path.name}"] != named_treebanks.EWT_SHA256[split]
    ]


def _fill_missing_splits(splits: dict[str, list[Sentence]], seed: int) -> list[str]:
    if len(splits) == len(SPLITS):
        return []
    donor = next(split for split in SPLITS if split in splits)
    pool = splits.pop(donor)
    missing = [split for split in SPLITS[1:] if split not in splits]
    size = max(round(len(pool) * HELD_OUT_SHARE), 1)
    if len(pool) <= size * len(missing):
        raise UserError(
            f"{pool[0].path} has too few sentences ({len(pool)}) to split into train, dev and test."
        )
    order = np.random.default_rng(seed).permutation(len(pool))
    parts = np.split(order, size * np.arange(1, len(missing) + 1))
    for split, part in zip([*missing, "train"], parts, strict=True):
        splits[split] = [pool[index] for index in np.sort(part)]
    sizes = ", ".join(f"{len(splits[split]):,} {split}" for split in ["train", *missing])
    return [f"{pool[0].path.name} was split at random (data.seed={seed}) into {sizes} sentences."]
