"""95% intervals that hold on small tests and for scores near 1, where the bootstrap alone fails.

A probe that makes no mistake on 30 rows makes none in any resample of them. So the bootstrap's
interval is joined with a score interval, which asks what true values could have given the result.
"""

import math
import re
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
from scipy import optimize

from probes.metrics.bootstrap import Difference, interval, paired_difference

Z = 1.96
SHARES = re.compile(
    r"(accuracy|auroc|average_precision|f1|false_positive_rate|las|recall|span|uas|uuas)(_.+)?"
    r"|.+_accuracy"
)
"""The names of metrics that run from 0 to 1."""
FOLD_STRETCH = 1.3
"""Folds train on each other's test rows, which the bootstrap cannot see. That can double the
variance, on noise, and adds nothing where the probe is stable. This holds 92% in either case."""


def score_interval(
    metric: str,
    value: float,
    resampled: np.ndarray,
    units: Mapping[str, int],
    *,
    cross_validated: bool = False,
    of_words: bool = False,
) -> list[float]:
    """The interval of a test score, from its bootstrap resamples, [resamples].

    `units` are those of a result: by metric, the independent groups that it rests on. Those of
    folds add up. The interval is never narrower than Wilson's for a share or Newcombe's for an
    AUROC, with each group as one observation. If the score is `of_words`, a group is a sentence
    and is worth more than one, as far as the resamples show.
    """
    if metric == "selectivity":  # One accuracy less another.
        return score_difference(
            "accuracy",
            value,
            resampled,
            np.zeros(1),
            units[metric],
            cross_validated=cross_validated,
        ).interval
    low, high = interval(_stretched(resampled, value, cross_validated), units[metric])
    if not SHARES.fullmatch(metric):
        return [low, high]
    variance = partial(_share_variance, count=max(units[metric], 1))
    if metric == "auroc":
        rare = max(units[metric] / 2, 1)
        common = max(units.get("accuracy", 0) - rare, rare)
        variance = partial(_auroc_variance, rare=rare, common=common)
    excess = max(variance(value) - float(np.var(resampled)), 0) if of_words else 0
    lowest, highest = _plausible(value, lambda truth: variance(truth) - excess)
    return [max(min(low, lowest), 0), min(max(high, highest), 1)]


def score_difference(
    metric: str,
    value: float,
    first: np.ndarray,
    second: np.ndarray,
    units: int,
    *,
    cross_validated: bool = False,
) -> Difference:
    """Judge the difference `value` of two probes' scores by their resamples of one test set."""
    differences = _stretched(first - second, value, cross_validated)
    found = paired_difference(value, differences, np.zeros(1), units, least_error(metric, units))
    if SHARES.fullmatch(metric):
        return found._replace(interval=np.clip(found.interval, -1, 1).tolist())
    return found


def least_error(metric: str, units: float) -> float:
    """The lowest standard error of a paired difference.

    Two probes that agree on every group may still differ on others. So a difference of shares is
    no surer than if each probe had won one group (Bonett and Price 2012).
    """
    return math.sqrt(2) / max(units, 1) if SHARES.fullmatch(metric) else 0


def _stretched(resampled: np.ndarray, value: float, cross_validated: bool) -> np.ndarray:
    return value + FOLD_STRETCH * (resampled - value) if cross_validated else resampled


def _share_variance(truth: float, count: float) -> float:
    """Wilson (1927)."""
    return truth * (1 - truth) / count


def _auroc_variance(truth: float, rare: float, common: float) -> float:
    """From the sizes of the two classes alone (Newcombe 2006, method 5)."""
    others = (rare + common) / 2 - 1
    spread = 1 + others * ((1 - truth) / (2 - truth) + truth / (1 + truth))
    return truth * (1 - truth) * spread / (rare * common)


def _plausible(value: float, variance: Callable[[float], float]) -> tuple[float, float]:
    """The lowest and highest true values from which `value` is within Z standard errors."""

    def beyond(truth: float) -> float:
        return (value - truth) ** 2 - Z**2 * variance(truth)

    def end(limit: float) -> float:
        # At 0 and 1 the value is itself a root, so the search starts a little off it.
        start = value + math.copysign(1e-12, limit - value)
        if beyond(start) < 0 < beyond(limit):
            return float(optimize.brentq(beyond, start, limit))
        return value

    return end(0), end(1)
