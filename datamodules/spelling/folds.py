"""Cross-validation over a word list."""

from collections.abc import Sequence

import numpy as np

from lightprobe.core.errors import UserError

DEV_SHARE = 0.1

Fold = dict[str, np.ndarray]
"""The indices of `train`, `dev` and `test`."""


def make_folds(
    surfaces: Sequence[str], folds: int = 10, *, grouped: bool = True, seed: int = 0
) -> list[Fold]:
    """Test on each fold in turn, with a dev share cut from the others.

    `grouped` keeps spellings that differ only in case, such as `cat`, `Cat` and `##cat`, together.
    """
    keys = [surface.casefold() for surface in surfaces] if grouped else range(len(surfaces))
    groups = {key: index for index, key in enumerate(dict.fromkeys(keys))}
    if len(groups) < max(folds, 4):
        raise UserError(
            f"data.folds: {folds} folds need at least {max(folds, 4)} distinct words, and there "
            f"are {len(groups)}."
        )
    random = np.random.default_rng([seed, folds])
    group_of = random.permutation(len(groups))[[groups[key] for key in keys]]
    result = []
    for fold in range(folds):
        test = group_of % folds == fold
        others = random.permutation(np.unique(group_of[~test]))
        dev = np.isin(group_of, others[: max(round(len(others) * DEV_SHARE), 1)])
        parts = {"train": ~test & ~dev, "dev": dev, "test": test}
        result.append({split: np.flatnonzero(chosen) for split, chosen in parts.items()})
    return result
