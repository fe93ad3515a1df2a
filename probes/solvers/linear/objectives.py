"""The losses that a linear map's outputs can have, with their first two derivatives."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from probes.codes import BITS_PER_NAT


class Terms(NamedTuple):
    total: Tensor
    """[fits], in float64: the loss, summed over rows."""
    slopes: Tensor
    """[fits, size, rows]: its derivative by each output."""
    curvature: Tensor
    """[fits, size, rows]: its second derivative by each output."""


class Loss(ABC):
    size = 1
    """How many outputs a row has."""
    gain = 1.0
    """By how much the loss magnifies the outputs' squares."""
    ignores_shifts = False
    """Whether adding one number to all of a row's outputs changes nothing."""

    @abstractmethod
    def terms(self, outputs: Tensor, labels: Tensor) -> Terms:
        """outputs: [fits, size, rows]. labels: [rows]."""

    @abstractmethod
    def reported(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """[fits]: the summed loss as a probe reports it."""

    def absent(self, labels: Tensor) -> Tensor:
        """The classes that `labels` lack."""
        return labels[:0]


class SquaredError(Loss):
    """Half of it is minimised, and all of it is reported."""

    def terms(self, outputs: Tensor, labels: Tensor) -> Terms:
        errors = outputs - labels
        total = errors.square().sum((1, 2), dtype=torch.float64) / 2
        return Terms(total, errors, torch.ones_like(errors))

    def reported(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return 2 * self.terms(outputs, labels).total


class CrossEntropy(Loss):
    """Minimised in nats, and reported in bits. A label past the last class has the uniform cost."""

    classes = 2

    def reported(self, outputs: Tensor, labels: Tensor) -> Tensor:
        seen = labels < self.classes
        nats = self.terms(outputs[..., seen], labels[seen]).total
        return nats * BITS_PER_NAT + int((~seen).sum()) * math.log2(self.classes)

    def absent(self, labels: Tensor) -> Tensor:
        return (labels.bincount(minlength=self.classes) == 0).nonzero()[:, 0]


class Logistic(CrossEntropy):
    """Two classes. The one output is the log odds of the second."""

    def terms(self, outputs: Tensor, labels: Tensor) -> Terms:
        signs = 1 - 2 * labels.to(outputs.dtype)
        against = outputs * signs
        wrong = against.sigmoid()
        total = functional.softplus(against).sum((1, 2), dtype=torch.float64)
        return Terms(total, wrong * signs, _variance(wrong))


class Softmax(CrossEntropy):
    """The outputs are the logits."""

    ignores_shifts = True

    def __init__(self, classes: int) -> None:
        self.classes = self.size = classes

    def terms(self, outputs: Tensor, labels: Tensor) -> Terms:
        total, chances = _softmax(outputs, labels)
        curvature = _variance(chances)
        return Terms(total, _less_gold(chances, labels), curvature)


class ReadoutSoftmax(CrossEntropy):
    """The logits are `readout` [classes, size] times the outputs."""

    def __init__(self, readout: Tensor) -> None:
        self.readout = readout
        self.classes, self.size = readout.shape
        self.gain = float(readout.square().sum()) / self.classes

    def terms(self, outputs: Tensor, labels: Tensor) -> Terms:
        total, chances = _softmax(self.readout @ outputs, labels)
        expected = self.readout.T @ chances
        curvature = self.readout.T.square() @ chances - expected.square()
        return Terms(total, expected - self.readout[labels].T, curvature.clamp(min=0))


def cross_entropy(classes: int) -> CrossEntropy:
    return Logistic() if classes == 2 else Softmax(classes)


def _softmax(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The summed cross-entropy [fits], and the probabilities [fits, classes, rows]."""
    logs = logits.log_softmax(1)
    gold = logs.gather(1, labels.expand(len(logs), 1, -1))
    # Smaller probabilities would lead to subnormal numbers, which a CPU multiplies very slowly.
    return -gold.sum((1, 2), dtype=torch.float64), logs.clamp_(min=-30).exp_()


def _variance(chances: Tensor) -> Tensor:
    return torch.addcmul(chances, chances, chances, value=-1)


def _less_gold(chances: Tensor, labels: Tensor) -> Tensor:
    gold = labels.expand(len(chances), 1, -1)
    return chances.scatter_(1, gold, chances.gather(1, gold) - 1)
