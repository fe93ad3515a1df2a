"""Several folds' tests as one, for cross-validation."""

from collections.abc import Sequence
from copy import deepcopy

import numpy as np
import torch
from torchmetrics import MetricCollection

from probes.metrics.ranking import Auroc
from probes.metrics.summed import Scores, SummedMetric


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
            [np.asarray(own.score(sums[:, columns])) for own, columns, _ in self._folds]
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
