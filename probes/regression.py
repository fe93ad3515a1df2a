"""Probes that predict a whole number, such as a length."""

import torch
from torch import Tensor
from torchmetrics import MeanSquaredError, Metric, MetricCollection
from torchmetrics.functional.classification import multiclass_f1_score
from torchmetrics.utilities import dim_zero_cat

from probes.bank import Batch, Losses, ProbeBank


class RoundedF1(Metric):
    """The weighted F1 of predictions rounded to whole numbers, each number being a class."""

    full_state_update = False
    predicted: list[Tensor]
    gold: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("predicted", [], dist_reduce_fx="cat")
        self.add_state("gold", [], dist_reduce_fx="cat")

    def update(self, predicted: Tensor, gold: Tensor) -> None:
        """Both are [examples]."""
        self.predicted.append(predicted.round().long())
        self.gold.append(gold.long())

    def compute(self) -> Tensor:
        both = torch.stack([dim_zero_cat(self.predicted), dim_zero_cat(self.gold)])
        numbers, (predicted, gold) = both.unique(return_inverse=True)
        return multiclass_f1_score(predicted, gold, max(len(numbers), 2), average="weighted")


class RegressionProbe(ProbeBank):
    """Networks map [words, dim] to [words, 1]. The loss is the squared error per word."""

    def losses(self, outputs: Tensor, labels: Tensor, batch: Batch) -> Losses:
        errors = (outputs.squeeze(-1) - labels).square()
        return Losses(errors.sum(-1), errors.new_full(errors.shape[:1], errors.shape[1]))

    def make_metrics(self) -> MetricCollection:
        return MetricCollection(
            {"mse": MeanSquaredError(), "f1_weighted": RoundedF1()}, compute_groups=False
        )

    def predict(
        self, outputs: Tensor, labels: Tensor, batch: Batch, metrics: MetricCollection
    ) -> dict[str, Tensor]:
        values = outputs.squeeze(-1).contiguous()
        metrics.update(values, labels.to(values.dtype))
        return {"value": values}
