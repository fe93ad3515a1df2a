"""Thresholds under cross-validation, from the scores that other fits gave to held-out negatives.

Fits with different penalties or lengths of training give log-odds on different scales. So scores
pass from one fit to another in standard deviations from the mean of each fit's own training scores.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torchmetrics import MetricCollection

from probes.metrics.ranking import Threshold, threshold_at
from probes.metrics.summed import Ratio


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
