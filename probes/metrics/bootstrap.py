"""How much a test score owes to the choice of test examples."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import special, stats

if TYPE_CHECKING:
    from torchmetrics import MetricCollection

RESAMPLES = 1000
RESAMPLES_AT_ONCE = 50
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
    for counts in _draws(groups, fold):
        with_whole = np.vstack([np.ones(groups), counts])
        for index, name, metric, table in tables:
            with np.errstate(all="ignore"):
                scores = metric.score(with_whole @ table)
            for key, x in (scores if isinstance(scores, dict) else {name: scores}).items():
                parts[index].setdefault(key, []).append(np.where(np.isnan(x[1:]), x[0], x[1:]))
    return [{key: np.concatenate(values) for key, values in part.items()} for part in parts]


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
