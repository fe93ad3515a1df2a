"""A table whose rows come from several sources, each of which is held out in turn."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from datamodules.splitting import SOURCE, Fold
from datamodules.stratifying import numbered
from datamodules.tables.related import group_numbers, links_across_sources
from datamodules.tables.rows import Row, Splits
from datamodules.tables.splits import fold_of
from lightprobe_core.errors import UserError

MAX_SOURCES = 100


def split_by_source(rows: Sequence[Row]) -> Splits:
    """`source:NAME` for each, in order of appearance."""
    splits = Splits()
    for row in rows:
        if not row.source:
            raise UserError(f"{row.where}: this row has no value in data.source_column.")
        splits.setdefault(SOURCE + row.source, []).append(row)
    if not 2 <= len(splits) <= MAX_SOURCES:
        raise UserError(
            f"data.source_column must hold from 2 to {MAX_SOURCES} different values, and holds "
            f"{len(splits):,}. To keep many small sets of rows together, use data.group_column."
        )
    return splits


def source_folds(
    rows: Sequence[Row], sound: bool, counts: Counter[str], seed: int
) -> tuple[list[Fold], list[str]]:
    """A fold for each source, with a dev share cut from the others, and notes on them.

    Under `sound`, a row of another source is left out if it is a copy of a held-out row, or has its
    value of the group column.
    """
    sources = numbered(row.source for row in rows)
    links, groups = links_across_sources(rows) if sound else (sources, group_numbers(rows))
    folds, dropped, random = [], 0, np.random.default_rng([seed, sources.max() + 1])
    for source in range(sources.max() + 1):
        test = np.flatnonzero(sources == source)
        others = np.flatnonzero(~np.isin(links, links[test]))
        dropped += len(rows) - len(test) - len(others)
        labels = {rows[index].label for index in others.tolist()}
        if len(labels) < 2 or len(np.unique(groups[others])) < 2:
            raise UserError(
                f"data.source_column: without {rows[test[0]].source!r}, and the rows that are its "
                "copies or share its values of data.group_column, too little is left to train on. "
                "The other sources need two different labels, in rows that are not all related."
            )
        folds.append(fold_of(rows, groups, test, others, random))
    notes = [f"Each of {len(folds)} sources is tested by a probe that was fitted to the others."]
    if len(folds) == 2:
        notes.append(
            "With only two sources, a fold has one to train on, and chooses a layer in it."
        )
    if dropped:
        counts["train_copies_of_test"] = dropped
        notes.append(
            f"{dropped:,} training rows were dropped as copies of a held-out source's, or for "
            "sharing its values of data.group_column."
        )
    return folds, notes
