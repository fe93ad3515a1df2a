"""Cross-validation over a table."""

from collections.abc import Sequence

import numpy as np

from datamodules.splitting import HELD_OUT_SHARE
from datamodules.stratifying import equal_parts, hold_out, numbered
from datamodules.tables.groups import group_numbers
from datamodules.tables.rows import Row
from lightprobe.core.errors import UserError

Fold = dict[str, np.ndarray]
"""By split, the indices of its rows."""


def stratified_folds(rows: Sequence[Row], count: int, origin: object, seed: int) -> list[Fold]:
    """Test on each fold in turn, with a dev share cut from the others. Groups stay whole."""
    groups, random = group_numbers(rows), np.random.default_rng([seed, count])
    too_few = UserError(
        f"data.folds: {origin} has too few distinct texts or groups ({groups.max() + 1:,}) for "
        f"{count} folds, each with a train, a dev and a test split."
    )
    if groups.max() + 1 < count:
        raise too_few
    tested_in = equal_parts(groups, [row.label for row in rows], count, random)
    folds = []
    for fold in range(count):
        test, others = np.flatnonzero(tested_in == fold), np.flatnonzero(tested_in != fold)
        if not (own := numbered(groups[others])).any():
            raise too_few
        labels = [rows[index].label for index in others.tolist()]
        parts = hold_out(own, labels, [HELD_OUT_SHARE], random)
        folds.append({"train": others[parts == 1], "dev": others[parts == 0], "test": test})
    return folds
