"""Probes that choose among classes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchmetrics import MeanMetric, MetricCollection

from probes.bank import Batch, Losses, Member, ProbeBank
from probes.binary_metrics import BinaryScores

BITS_PER_NAT = 1 / math.log(2)


class ClassifierProbe(ProbeBank):
    """Softmax classifiers. The loss is cross-entropy in bits per word.

    Networks map [words, dim] to [words, classes]. A negative label means no target. A label past
    the last class is one that training never saw: it is an error, and costs log2(classes) bits.
    """

    def losses(self, outputs: Tensor, labels: Tensor, batch: Batch) -> Losses:
        classes = outputs.shape[-1]
        nats = functional.cross_entropy(outputs.mT, labels.clamp(0, classes - 1), reduction="none")
        bits = torch.where(labels < classes, nats * BITS_PER_NAT, math.log2(classes))
        scored = labels >= 0
        return Losses((bits * scored).sum(-1), scored.sum(-1))

    def make_metrics(self) -> MetricCollection:
        return MetricCollection({"accuracy": MeanMetric().set_dtype(torch.float64)})

    def predict(
        self, outputs: Tensor, labels: Tensor, batch: Batch, metrics: MetricCollection
    ) -> dict[str, Tensor]:
        predicted = outputs.argmax(-1)
        metrics.update((predicted == labels)[labels >= 0].double())
        return {"label": predicted}


class BinaryProbe(ProbeBank):
    """Yes-or-no classifiers. The loss is cross-entropy in bits per example.

    Networks map [words, dim] to one logit, [words, 1]. Labels are 1, 0, or negative for no target.
    Where test negatives are a sample, `negative_weight` is how many each one stands for.
    """

    def __init__(self, members: nn.Module | Sequence[Member], negative_weight: float = 1) -> None:
        super().__init__(members)
        self.negative_weight = negative_weight

    def losses(self, outputs: Tensor, labels: Tensor, batch: Batch) -> Losses:
        scored = labels >= 0
        nats = functional.binary_cross_entropy_with_logits(
            outputs.squeeze(-1), (labels == 1).to(outputs.dtype), reduction="none"
        )
        return Losses((nats * scored).sum(-1) * BITS_PER_NAT, scored.sum(-1))

    def make_metrics(self) -> MetricCollection:
        return MetricCollection([BinaryScores(self.negative_weight)])

    def predict(
        self, outputs: Tensor, labels: Tensor, batch: Batch, metrics: MetricCollection
    ) -> dict[str, Tensor]:
        logits, scored = outputs.squeeze(-1), labels >= 0
        metrics.update(logits[scored], labels[scored] == 1)
        return {"logit": logits}
