"""Probes that choose among classes."""

import math

import torch
from torch import Tensor
from torch.nn import functional
from torchmetrics import MetricCollection

from probes.codes import BITS_PER_NAT
from probes.metrics.summed import BinaryScores, Ratio
from probes.modules.bank import ProbeBank
from probes.parts import Batch, Code, Losses, groups_of_words


class ClassifierProbe(ProbeBank):
    """Softmax classifiers. The loss is cross-entropy in bits per word.

    Networks map [words, dim] to [words, classes]. A negative label means no target. A label past
    the last class is one that training never saw: it is an error, and costs log2(classes) bits.
    """

    skips_negative_labels = True

    def losses(self, outputs: Tensor, labels: Tensor, batch: Batch) -> Losses:
        classes = outputs.shape[-1]
        nats = functional.cross_entropy(outputs.mT, labels.clamp(0, classes - 1), reduction="none")
        bits = torch.where(labels < classes, nats * BITS_PER_NAT, math.log2(classes))
        scored = labels >= 0
        return Losses((bits * scored).sum(-1), scored.sum(-1))

    def code(self, outputs: Tensor, labels: Tensor, batch: Batch) -> Code:
        total, count = self.losses(outputs[None].double(), labels[None], batch)
        return Code(total, count[0].double() * math.log2(outputs.shape[-1]))

    def make_metrics(self) -> MetricCollection:
        return MetricCollection({"accuracy": Ratio()})

    def predict(
        self, outputs: Tensor, labels: Tensor, batch: Batch, metrics: MetricCollection
    ) -> dict[str, Tensor]:
        predicted = outputs.argmax(-1)
        metrics.update(groups_of_words(batch), predicted == labels, labels >= 0)
        return {"label": predicted}


class BinaryProbe(ProbeBank):
    """Yes-or-no classifiers. The loss is cross-entropy in bits per example.

    Networks map [words, dim] to one logit, [words, 1]. Labels are 1, 0, or negative for no target.
    Where a test's negatives are a sample, its batches' `weights` say how many each stands for.
    """

    skips_negative_labels = True

    def losses(self, outputs: Tensor, labels: Tensor, batch: Batch) -> Losses:
        scored = labels >= 0
        nats = functional.binary_cross_entropy_with_logits(
            outputs.squeeze(-1), (labels == 1).to(outputs.dtype), reduction="none"
        )
        return Losses((nats * scored).sum(-1) * BITS_PER_NAT, scored.sum(-1))

    def code(self, outputs: Tensor, labels: Tensor, batch: Batch) -> Code:
        total, count = self.losses(outputs[None].double(), labels[None], batch)
        return Code(total, count[0].double())

    def make_metrics(self) -> MetricCollection:
        return MetricCollection([BinaryScores()])

    def predict(
        self, outputs: Tensor, labels: Tensor, batch: Batch, metrics: MetricCollection
    ) -> dict[str, Tensor]:
        logits, scored = outputs.squeeze(-1), labels >= 0
        weights = batch.get("weights", torch.ones_like(logits)).masked_fill(labels == 1, 1)
        fields = (logits[scored], labels[scored] == 1, weights[scored])
        metrics.update(groups_of_words(batch)[scored.cpu()], *fields)
        return {"logit": logits}
