"""Several folds' tests as one, for cross-validation."""

from collections.abc import Sequence
from copy import deepcopy

from torchmetrics import MetricCollection

from probes.metrics.summed import SummedMetric


def pool(folds: Sequence[tuple[MetricCollection, int]]) -> tuple[MetricCollection, int]:
    """Join one member's metrics over folds, each given with its count of groups.

    Returns the same pair for the whole, in which no two folds share a group. A metric covers the
    folds that have it, and only a `SummedMetric` is kept. The folds must number classes alike.
    """
    pooled: dict[str, SummedMetric] = {}
    first_group = 0
    for metrics, group_count in folds:
        for name, metric in metrics.items():
            if not isinstance(metric, SummedMetric):
                continue
            if name not in pooled:
                pooled[name] = deepcopy(metric)
                pooled[name].reset()
            states = (getattr(metric, field) for field in metric.fields)
            for groups, *fields in zip(*states, strict=True):
                pooled[name].update(groups + first_group, *fields)
        first_group += group_count
    return MetricCollection(dict(pooled), compute_groups=False), first_group
