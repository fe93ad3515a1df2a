"""Cross-validation: several folds' tests as one, and thresholds from other folds' negatives.

Fits with different penalties or lengths of training give log-odds on different scales. So scores
pass from one fit to another in standard deviations from the mean of each fit's training scores.
"""

from collections.abc import Sequence
from copy import deepcopy
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torchmetrics import MetricCollection

from probes.metrics.ranking import Auroc
from probes.metrics.summed import Ratio, Scores, SummedMetric
from probes.metrics.thresholds import Threshold, threshold_at


class FoldAuroc(SummedMetric):
    """The mean of the folds' own AUROCs, weighted by their groups, over those that have one.

    Each fold's probe leans towards the classes that its test lacks, so ranking rows across folds
    would put noise far under chance.
    """

    def __init__(self) -> None:
        super().__init__("columns", "values")
        self._folds: list[tuple[Auroc, slice, int]] = []

    def add_fold(self, metric: Auroc, first_group: int, group_count: int) -> None:
        table, first = metric.table(group_count).tocoo(), self._width
        self._folds.append((metric, slice(first, first + table.shape[1]), group_count))
        self.update(
            *map(torch.from_numpy, (table.row + first_group, table.col + first, table.data))
        )

    @property
    def _width(self) -> int:
        return self._folds[-1][1].stop if self._folds else 0

    def units(self, group_count: int) -> int:
        return sum(metric.units(count) for metric, _, count in self._folds)

    def terms(self, *fields: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        return fields[0], fields[1], self._width

    def score(self, sums: np.ndarray) -> Scores:
        scores = np.stack(
            [np.asarray(metric.score(sums[:, columns])) for metric, columns, _ in self._folds]
        )
        weights = np.isfinite(scores) * [[count] for _, _, count in self._folds]
        return (np.nan_to_num(scores) * weights).sum(0) / weights.sum(0)


def pool(folds: Sequence[tuple[MetricCollection, int]]) -> tuple[MetricCollection, int]:
    """Join one member's metrics over folds, each given with its count of groups.

    Returns the same pair for the whole, in which no two folds share a group. A metric covers the
    folds that have it, and only a `SummedMetric` is kept. The folds must number classes alike.
    """
    pooled: dict[str, SummedMetric] = {}
    ranked: dict[str, FoldAuroc] = {}
    first_group = 0
    for metrics, group_count in folds:
        for name, metric in metrics.items():
            if not isinstance(metric, SummedMetric):
                continue
            if isinstance(metric, Auroc):
                ranked.setdefault(name, FoldAuroc()).add_fold(metric, first_group, group_count)
                continue
            if name not in pooled:
                pooled[name] = deepcopy(metric)
                pooled[name].reset()
            states = (getattr(metric, field) for field in metric.fields)
            for groups, *fields in zip(*states, strict=True):
                pooled[name].update(groups + first_group, *fields)
        first_group += group_count
    return MetricCollection({**pooled, **ranked}, compute_groups=False), first_group


class Scale(NamedTuple):
    """Of the log-odds that one fit gives to its training rows."""

    mean: float
    deviation: float

    @classmethod
    def of(cls, log_odds: Tensor) -> Self:
        deviation, mean = torch.std_mean(log_odds.double(), correction=0)
        return cls(float(mean), float(deviation))


class HeldOut(NamedTuple):
    """One fold's test rows, as that fold's fit scored them. The tensors are [rows]."""

    log_odds: Tensor
    is_positive: Tensor
    groups: Tensor
    scale: Scale

    @property
    def negatives(self) -> Tensor:
        """[negatives]: their standard scores."""
        odds = self.log_odds[~self.is_positive].double()
        return (odds - self.scale.mean) / (self.scale.deviation or 1)

    def flagged_above(self, threshold: Threshold) -> MetricCollection:
        flagged = self.log_odds > threshold.log_odds
        rows_of = {"recall_at_fpr": self.is_positive, "false_positive_rate": ~self.is_positive}
        metrics = MetricCollection({name: Ratio() for name in rows_of}, compute_groups=False)
        for name, rows in rows_of.items():
            metrics[name].update(self.groups, flagged & rows, rows)
        return metrics


def threshold_from(folds: Sequence[HeldOut], scale: Scale, rate: float) -> Threshold | None:
    """`threshold_at` over the negatives of `folds`, for another fit, whose scores have `scale`."""
    found = threshold_at(torch.cat([fold.negatives for fold in folds]), rate)
    return found and found._replace(log_odds=scale.mean + found.log_odds * scale.deviation)


def negatives_in(folds: Sequence[HeldOut]) -> int:
    return sum(len(fold.negatives) for fold in folds)
