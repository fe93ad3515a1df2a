"""How much a test score owes to the choice of test examples."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats
from torchmetrics import MetricCollection

from probes.metrics.summed import SummedMetric

RESAMPLES = 1000
RESAMPLES_AT_ONCE = 50


def resample(
    members: Sequence[MetricCollection], groups: int, fold: int = 0
) -> list[dict[str, np.ndarray]]:
    """Each member's scores on test sets of `groups` drawn with replacement: [RESAMPLES].

    The draws depend on `groups` and `fold` alone, so any two probes of one test set are paired.
    A draw with nothing to score, as can happen to a rare target, takes the whole set's score.
    """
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


def interval(resampled: np.ndarray) -> list[float]:
    """The central 95%."""
    return np.percentile(resampled, [2.5, 97.5]).tolist()


class Difference(NamedTuple):
    value: float
    interval: list[float]
    p: float
    """Two-sided, from the normal distribution with the bootstrap's standard error."""


def paired_difference(value: float, first: np.ndarray, second: np.ndarray) -> Difference:
    """Judge the difference `value` of two scores by their resamples of one test set."""
    error = float(np.std(first - second, ddof=1))
    p = 2 * stats.norm.sf(abs(value) / error) if error else value == 0
    return Difference(value, interval(first - second), float(p))


def holm(p_values: Sequence[float]) -> list[float]:
    """Correct p-values for their number, bounding the chance of any false alarm (Holm 1979)."""
    order = np.argsort(p_values)
    scaled = np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    return np.minimum(np.maximum.accumulate(scaled), 1)[order.argsort()].tolist()
