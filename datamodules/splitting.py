"""Cutting a dev and a test split from data that came without them."""

from collections.abc import Callable, Hashable
from pathlib import Path
from typing import TypeVar

import numpy as np

from lightprobe.core.errors import UserError

SPLITS = ("train", "dev", "test")
HELD_OUT_SHARE = 0.1

Item = TypeVar("Item")


def fill_missing_splits(
    splits: dict[str, list[Item]], key: Callable[[Item], Hashable], origin: Path, seed: int
) -> list[str]:
    """Complete `splits` in place from the first that exists, and return a note if any was cut.

    Items with one `key`, such as rows about the same text, stay in one split.
    """
    if splits.keys() >= set(SPLITS):
        return []
    pool = splits.pop(next(split for split in SPLITS if split in splits))
    missing = [split for split in SPLITS[1:] if split not in splits]
    keys = list(dict.fromkeys(map(key, pool)))
    size = max(round(len(keys) * HELD_OUT_SHARE), 1)
    if len(keys) <= size * len(missing):
        raise UserError(
            f"{origin} has too few distinct texts ({len(keys)}) to split into train, dev and test."
        )
    ranks = dict(zip(keys, np.random.default_rng(seed).permutation(len(keys)), strict=True))
    names = [*missing, "train"]
    for item in pool:
        splits.setdefault(names[min(ranks[key(item)] // size, len(missing))], []).append(item)
    sizes = ", ".join(f"{len(splits[split]):,} {split}" for split in ["train", *missing])
    return [f"{origin.name} was split at random (data.seed={seed}): {sizes}."]
