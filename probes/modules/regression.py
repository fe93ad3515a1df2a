"""Probes that predict a number, such as a length."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torchmetrics import MetricCollection

from probes.batches import Batch, Code, Losses, Member, Output, groups_of_words
from probes.codes import LevelTargets, calibrated_level_bits, level_code, level_prior_bits
from probes.metrics.summed import Ratio, RSquared, WeightedF1, collect
from probes.modules.bank import Predictions, ProbeBank

MAX_LEVELS = 128


class Levels(NamedTuple):
    """The evenly spaced values that a code can send. A target counts as the nearest."""

    lowest: float
    step: float
    size: int

    @classmethod
    def spanning(cls, targets: Tensor) -> Self:
        """Every whole number in the range of whole targets, if they are few; else `MAX_LEVELS`."""
        lowest, extent = float(targets.min()), float(targets.max() - targets.min())
        if not extent or (extent < MAX_LEVELS and (targets == targets.round()).all()):
            return cls(lowest, 1, max(int(extent) + 1, 2))
        return cls(lowest, extent / (MAX_LEVELS - 1), MAX_LEVELS)


def _nearest_level(targets: Tensor, levels: Levels) -> Tensor:
    return ((targets - levels.lowest) / levels.step).round().clamp(0, levels.size - 1)


def _level_targets(outputs: Tensor, labels: Tensor, levels: Levels) -> LevelTargets:
    gold, predicted = _nearest_level(labels, levels), outputs.squeeze(-1)
    return LevelTargets(
        (predicted - levels.lowest) / levels.step, gold, torch.full_like(gold, levels.size)
    )


class RegressionProbe(ProbeBank):
    """Predicts a number. Networks map [words, dim] to [words, 1], and the loss is the squared
    error.

    The online code needs `levels`. Targets that are `whole` also get the F1 of the rounded value.
    Training measures errors in `unit`s, so that Adam and weight decay act alike on any scale.
    """

    def __init__(
        self,
        members: nn.Module | Sequence[Member],
        levels: Levels | None = None,
        whole: bool = True,
        unit: float = 1,
    ) -> None:
        super().__init__(members)
        self.levels = levels
        self.whole = whole
        self.unit = unit

    def _loss_to_minimise(self, losses: Losses) -> Tensor:
        return super()._loss_to_minimise(losses) / self.unit**2

    def losses(self, outputs: Tensor, labels: Tensor, batch: Batch) -> Losses:
        errors = (outputs.squeeze(-1) - labels).square()
        return Losses(errors.sum(-1), errors.new_full(errors.shape[:1], errors.shape[1]))

    def code(self, outputs: Tensor, labels: Tensor, batch: Batch) -> Code | None:
        return level_code(*_level_targets(outputs, labels, self.levels)) if self.levels else None

    def calibrated_bits(self, dev: Sequence[Output], test: Sequence[Output]) -> float | None:
        if self.levels is None:
            return None
        splits = (
            [_level_targets(part.values, part.labels, self.levels) for part in split]
            for split in (dev, test)
        )
        return calibrated_level_bits(*map(LevelTargets.joined, splits))

    def prior(self, labels: Tensor, lengths: Tensor, size: int) -> Tensor | None:
        if self.levels is None:
            return None
        gold = _nearest_level(labels, self.levels)
        return level_prior_bits(gold, torch.full_like(gold, self.levels.size))

    def make_metrics(self) -> MetricCollection:
        return collect({"mse": Ratio(), "f1_weighted": WeightedF1(), "r2": RSquared()})

    def predict(self, outputs: Tensor, batch: Batch) -> Predictions:
        return {"value": outputs.squeeze(-1)}

    def score(self, member: int, output: Output, metrics: MetricCollection) -> Predictions:
        outputs, labels, batch = output
        answers, groups = self.predict(outputs, batch), groups_of_words(batch)
        values = answers["value"]
        metrics["mse"].update(groups, (values - labels).square(), torch.ones_like(values))
        metrics["r2"].update(groups, values, labels)
        if self.whole:
            metrics["f1_weighted"].update(groups, values.round().long(), labels.long())
        return answers
