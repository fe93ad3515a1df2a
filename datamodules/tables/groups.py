"""Which rows must stay together: in a split, in a fold and in a draw of the bootstrap."""

from collections.abc import Mapping, Sequence
from operator import attrgetter

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from datamodules.splitting import SPLITS
from datamodules.stratifying import numbered
from datamodules.tables.rows import Row


def group_numbers(rows: Sequence[Row]) -> np.ndarray:
    """[rows]: one number for all that a chain of shared texts and shared groups connects."""
    texts = numbered(map(attrgetter("identity"), rows))
    if not any(map(attrgetter("group"), rows)):
        return texts
    # A graph of texts, in which each grouped row links its own to that of its group's first row.
    first_texts: dict[str, int] = {}
    firsts = [
        first_texts.setdefault(row.group, text) if row.group else text
        for row, text in zip(rows, texts.tolist(), strict=True)
    ]
    links = coo_array((np.ones(len(rows)), (texts, firsts)), shape=(len(rows), len(rows)))
    return numbered(connected_components(links, directed=False)[1][texts].tolist())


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
