"""How much a test score owes to the choice of test examples: 95% intervals, and paired tests.

They start from the bootstrap, which alone fails on small tests and for scores near 1: a probe that
makes no mistake on 30 rows makes none in any resample of them. So its interval is joined with a
score interval, which asks what true values could have given the result.

Stored resamples are judged here too, so this module imports no torch.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import optimize, special, stats

if TYPE_CHECKING:
    from torchmetrics import MetricCollection


RESAMPLES = 1000
RESAMPLES_AT_ONCE = 50
# Draws are scored all at once, and kept for the next probe, while they and their sums are this few.
SMALL_TEST = 2000
# How a unit of skew stretches the 97.5% point z of a t statistic: (2z^2 + 1) / 6z (Cornish-Fisher).
SKEW_REACH = 0.74


def resample(
    members: Sequence[MetricCollection], groups: int, fold: int = 0
) -> list[dict[str, np.ndarray]]:
    """Each member's scores on test sets of `groups` drawn with replacement: [RESAMPLES].

    The draws depend on `groups` and `fold` alone, so any two probes of one test set are paired.
    A draw with nothing to score, as can happen to a rare target, takes the whole set's score.
    """
    from probes.metrics.summed import SummedMetric  # Stored resamples are judged without torch.

    tables = [
        (index, name, metric, metric.table(groups))
        for index, metrics in enumerate(members)
        for name, metric in metrics.items()
        if isinstance(metric, SummedMetric)
    ]
    parts: list[dict[str, list[np.ndarray]]] = [{} for _ in members]
    is_small = max([groups, *(table.shape[1] for *_, table in tables)]) <= SMALL_TEST
    for counts in [_all_draws(groups, fold)] if is_small else _draws(groups, fold):
        with_whole = np.vstack([np.ones(groups), counts])
        for index, name, metric, table in tables:
            with np.errstate(all="ignore"):
                scores = metric.score(with_whole @ table)
            for key, values in (scores if isinstance(scores, dict) else {name: scores}).items():
                parts[index].setdefault(key, []).append(
                    np.where(np.isnan(values[1:]), values[0], values[1:])
                )
    return [{key: np.concatenate(values) for key, values in part.items()} for part in parts]


@lru_cache(maxsize=8)
def _all_draws(groups: int, fold: int) -> np.ndarray:
    """[RESAMPLES, groups]."""
    return np.concatenate(list(_draws(groups, fold))).astype(np.uint16)


def _draws(groups: int, fold: int) -> Iterator[np.ndarray]:
    """[RESAMPLES_AT_ONCE, groups]: how often each group was drawn."""
    # numpy promises that this generator's stream never changes, so stored resamples stay paired.
    random = np.random.RandomState(fold)
    for _ in range(RESAMPLES // RESAMPLES_AT_ONCE):
        drawn = random.randint(groups, size=(RESAMPLES_AT_ONCE, groups), dtype=np.int64)
        yield np.stack([np.bincount(row, minlength=groups) for row in drawn]).astype(float)


def interval(resampled: np.ndarray, groups: int | None = None) -> list[float]:
    """The central 95%, or with the test's count of `groups` the expanded percentile interval.

    That reaches further into the tails, since few groups understate their own spread.
    """
    tail = 2.5
    if groups is not None:
        freedom, stretch = _small_sample(groups)
        tail = 100 * special.ndtr(stretch * special.stdtrit(freedom, 0.025))
    return np.percentile(resampled, [tail, 100 - tail]).tolist()


def _small_sample(groups: int) -> tuple[int, float]:
    """The degrees of freedom, and the factor by which the bootstrap's error falls short."""
    freedom = max(groups - 1, 1)
    return freedom, math.sqrt(1 + 1 / freedom)


class Difference(NamedTuple):
    value: float
    interval: list[float]
    p: float
    """Two-sided, from the bootstrap's standard error."""


def paired_difference(
    value: float,
    first: np.ndarray,
    second: np.ndarray,
    groups: int | None = None,
    least_error: float = 0,
) -> Difference:
    """Judge the difference `value` of two scores by their resamples of one test set.

    With the test's count of `groups` this is a t-test that holds on small sets too, and the
    interval leaves out zero just when p is under 0.05. Without, the test set is taken as large.
    A score such as AUROC rests on its rarer class: count at most twice that class's groups.
    With `groups`, the standard error is taken to be at least `least_error`.
    """
    differences = first - second
    error = float(np.std(differences, ddof=1))
    if groups is None:
        p = 2 * stats.norm.sf(abs(value) / error) if error else value == 0
        return Difference(value, interval(differences), float(p))
    freedom, stretch = _small_sample(groups)
    # A small set sees too little of a long tail, as squared errors have, so that side reaches on.
    skew = np.mean(((differences - differences.mean()) / error) ** 3) if error else 0
    errors = stretch * error * (1 + SKEW_REACH * np.maximum([-skew, skew], 0))
    # A few groups can agree by luck and show no spread. So add what one of them would move the
    # score by changing sides: where all agree, p is then close to the exact sign test's.
    below, above = np.maximum(np.hypot(errors, 2 * value / groups), least_error).tolist()
    p = 2 * special.stdtr(freedom, -abs(value) / (below if value > 0 else above)) if value else 1
    reach = float(special.stdtrit(freedom, 0.975))
    return Difference(value, [value - reach * below, value + reach * above], float(p))


def holm(p_values: Sequence[float]) -> list[float]:
    """Correct p-values for their number, bounding the chance of any false alarm (Holm 1979)."""
    order = np.argsort(p_values)
    scaled = np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    return np.minimum(np.maximum.accumulate(scaled), 1)[order.argsort()].tolist()


Z = 1.96
SHARES = re.compile(
    r"(accuracy|auroc|average_precision|f1|false_positive_rate|las|recall|span|uas|uuas)(_.+)?"
    r"|.+_accuracy"
)
"""The names of metrics that run from 0 to 1."""
LIMITS = {
    "log_loss": (0.0, math.inf),
    "mse": (0.0, math.inf),
    "spearman": (-1.0, 1.0),
    "r2": (-math.inf, 1.0),
}
"""Of the others. `FOLD_STRETCH` could carry an interval past them."""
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
        least, most = LIMITS.get(metric, (-math.inf, math.inf))
        return [max(low, least), min(high, most)]
    variance = partial(_share_variance, count=max(units[metric], 1))
    if metric == "auroc":
        rare = max(units[metric] / 2, 1)
        common = max(units.get("accuracy", 0) - rare, rare)
        variance = partial(_auroc_variance, rare=rare, common=common)
    excess = max(variance(value) - float(np.var(resampled)), 0) if of_words else 0
    lowest, highest = _plausible(value, lambda truth: variance(truth) - excess)
    return [max(min(low, lowest), 0.0), min(max(high, highest), 1.0)]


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
