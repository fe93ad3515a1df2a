"""Which rows must stay together: in a split, in a fold and in a draw of the bootstrap."""

from collections.abc import Mapping, Sequence
from operator import attrgetter

import numpy as np

from datamodules.splitting import SPLITS
from datamodules.tables.rows import Row
from datamodules.tables.stratifying import numbered


def group_numbers(rows: Sequence[Row]) -> np.ndarray:
    """[rows]: one number for all that a chain of shared texts and shared groups connects."""
    texts = numbered(map(attrgetter("identity"), rows))
    if not any(map(attrgetter("group"), rows)):
        return texts
    parents = list(range(len(rows)))

    def root(text: int) -> int:
        while parents[text] != text:
            parents[text] = parents[parents[text]]
            text = parents[text]
        return text

    first_texts: dict[str, int] = {}
    for row, text in zip(rows, texts.tolist(), strict=True):
        if row.group:
            parents[root(text)] = root(first_texts.setdefault(row.group, text))
    return numbered(map(root, texts.tolist()))


def straddling_groups(splits: Mapping[str, Sequence[Row]]) -> list[str]:
    """A note if the splits that the user gave cut through groups."""
    homes: dict[str, str] = {}
    strays: dict[str, str] = {}
    for split in SPLITS:
        for row in splits.get(split, ()):
            if row.group and (home := homes.setdefault(row.group, split)) != split:
                strays.setdefault(
                    row.group, f"{row.group[:80]!r} in {home} and {split} ({row.where})"
                )
    if not strays:
        return []
    return [
        f"The given splits cut through {len(strays):,} of {len(homes):,} groups, such as "
        f"{next(iter(strays.values()))}. That can raise or lower the score."
    ]
