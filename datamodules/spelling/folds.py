"""Cross-validation over a word list."""

from collections.abc import Sequence

import numpy as np

from datamodules.splitting import HELD_OUT_SHARE
from datamodules.stratifying import numbered
from lightprobe.core.errors import UserError

Fold = dict[str, np.ndarray]
"""The indices of `train`, `dev` and `test`."""


def make_folds(
    surfaces: Sequence[str], folds: int = 10, *, grouped: bool = True, seed: int = 0
) -> list[Fold]:
    """Test on each fold in turn, with a dev share cut from the others.

    `grouped` keeps spellings that differ only in case, such as `cat`, `Cat` and `##cat`, together.
    """
    keys = [surface.casefold() for surface in surfaces] if grouped else range(len(surfaces))
    groups = numbered(keys)
    if (count := int(groups.max(initial=-1)) + 1) < max(folds, 4):
        raise UserError(
            f"data.folds: {folds} folds need at least {max(folds, 4)} distinct words, and there "
            f"are {count}."
        )
    random = np.random.default_rng([seed, folds])
    group_of = random.permutation(count)[groups]
    result = []
    for fold in range(folds):
        test = group_of % folds == fold
        others = random.permutation(np.unique(group_of[~test]))
        dev = np.isin(group_of, others[: max(round(len(others) * HELD_OUT_SHARE), 1)])
        parts = {"train": ~test & ~dev, "dev": dev, "test": test}
        result.append({split: np.flatnonzero(chosen) for split, chosen in parts.items()})
    return result
