"""The names of splits, and cutting a dev and a test split from data that came without them."""

import re
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar
from unicodedata import normalize

import numpy as np

from datamodules.formats.table_files import Given, Origin, origin_of
from datamodules.stratifying import hold_out, numbered
from lightprobe_core.errors import UserError

SPLITS = ("train", "dev", "test")
BALANCED = "balanced"
"""A balanced sample of a test that is not. Loss curves are measured on it."""
TUNING = "tuning"
"""Dev examples at their natural rates, where `dev` itself is balanced. Thresholds are set on it."""
TRANSFER = "transfer:"
"""Opens the name of a split that is a further test on other data."""
UNSEEN = "unseen:"
"""Opens the name of the part of a transfer test whose groups training lacks."""
SOURCE = "source:"
"""Opens the name of a test on one source of a table, by a probe fitted to the others."""
THRESHOLD, BACKGROUND, BURIED = MONITOR_SPLITS = ("threshold", "background", "buried")
"""Ordinary texts that set a threshold, others that are held out, and test rows amid those."""
HELD_OUT_SHARE = 0.1

Item = TypeVar("Item")
Fold = dict[str, np.ndarray]
"""Of a cross-validation: the indices of `train`, `dev` and `test`."""

_SPELLINGS = {
    "train": ("train", "training", "trn", "tr"),
    "dev": ("dev", "devel", "development", "val", "valid", "validate", "validation", "va"),
    "test": ("test", "testing", "tst", "te", "holdout", "heldout"),
}


def split_named(value: str) -> str:
    """The split that a value such as `VAL` or `test set` names, or else ""."""
    word = re.sub(r"[-_. ]", "", normalize("NFKC", value).casefold()).removesuffix("set")
    return next((split for split, words in _SPELLINGS.items() if word in words), "")


def origins_by_split(
    train: Given, dev: Given | None, test: Given | None, transfer: Sequence[Given]
) -> dict[str, Origin]:
    """Of the splits that are given."""
    given = dict(zip(SPLITS, (train, dev, test), strict=True))
    origins = {
        split: origin_of(table, f"{split} table")
        for split, table in given.items()
        if table is not None
    }
    for number, table in enumerate(transfer, start=1):
        origin = origin_of(table, f"transfer table {number}")
        name = str(table if isinstance(table, str) else origin)
        if origins.setdefault(TRANSFER + name, origin) != origin:
            raise UserError(f"data.transfer: two different tests would both be named {name}.")
    return origins


def fill_missing_splits(
    splits: dict[str, list[Item]],
    key: Callable[[Item], Hashable],
    origin: Origin,
    seed: int,
    label: Callable[[Item], Hashable] | None = None,
    unit: str = "distinct texts",
) -> list[str]:
    """Complete `splits` in place from the first that exists, and return a note if any was cut.

    Items with one `key`, such as rows about the same text, stay in one split. `unit` names such
    groups in a message. With `label`, which gives a class, a float or a tuple of floats, the splits
    are stratified, and their shares count items instead of keys.
    """
    if splits.keys() >= set(SPLITS):
        return []
    pool = splits.pop(next(split for split in SPLITS if split in splits))
    missing = [split for split in SPLITS[1:] if split not in splits]
    groups = numbered(map(key, pool))
    if (count := int(groups.max()) + 1) <= len(missing):
        raise UserError(f"{origin} has too few {unit} ({count}) to split into train, dev and test.")
    random, names = np.random.default_rng(seed), [*missing, "train"]
    if label is None:
        size = max(round(count * HELD_OUT_SHARE), 1)
        parts = np.minimum(random.permutation(count)[groups] // size, len(missing))
    else:
        parts = hold_out(groups, list(map(label, pool)), [HELD_OUT_SHARE] * len(missing), random)
    for item, part in zip(pool, parts.tolist(), strict=True):
        splits.setdefault(names[part], []).append(item)
    sizes = ", ".join(f"{len(splits[split]):,} {split}" for split in ["train", *missing])
    how = "" if label is None else ", stratified by label"
    return [f"{origin.name} was split at random{how} (data.seed={seed}): {sizes}."]
