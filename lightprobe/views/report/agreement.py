"""Whether DIBS ranks probes as the online code does."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from probes.metrics.bootstrap import RESAMPLES

MIN_PROBES = 5


class Agreement(NamedTuple):
    probes: int
    rho: float
    low: float
    high: float
    score: str
    """Which DIBS it is of."""


def dibs_of(means: pd.DataFrame) -> str:
    """`dibs_bits`, where every probe with a DIBS has it and the two differ, and else `dibs`."""
    both = means.reindex(columns=["dibs", "dibs_bits"]).dropna(subset="dibs")
    differs = both["dibs_bits"].notna().all() and both["dibs"].ne(both["dibs_bits"]).any()
    return "dibs_bits" if differs else "dibs"


def agreements(means: pd.DataFrame) -> dict[str, Agreement]:
    """For one question, by training settings: DIBS does not compare across those."""
    score = dibs_of(means)
    found = {str(training): agreement(own, score) for training, own in means.groupby("training")}
    return {training: own for training, own in found.items() if own}


def agreement(means: pd.DataFrame, score: str = "dibs") -> Agreement | None:
    """Spearman's rho over one question's probes, with a 95% interval from resampling them.

    Layers of one model are not independent, so the interval is if anything too narrow.
    """
    pairs = means.reindex(columns=[score, "online_bits"]).dropna().to_numpy()
    if len(pairs) < MIN_PROBES or not np.ptp(pairs, axis=0).all():
        return None
    draws = pairs[np.random.default_rng(0).integers(len(pairs), size=(RESAMPLES, len(pairs)))]
    draws = draws[np.ptp(draws, axis=1).all(-1)]
    ranks = stats.rankdata(draws, axis=1)
    low, high = np.percentile(stats.pearsonr(*ranks.T, axis=0).statistic, [2.5, 97.5])
    rho = float(stats.spearmanr(pairs).statistic)
    return Agreement(len(pairs), rho, float(low), float(high), score)
