"""A target is a kind of label. It gives the probe's LightningModule, and the baselines to beat.

Those here serve several families of tasks. Any other lies in the file of its family.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import MetricCollection

from datamodules.base import ProbeDataModule
from datamodules.splitting import THRESHOLD
from datamodules.vectors.examples import NO_TARGET
from lightprobe.config.schema import Config
from lightprobe.inference.answers import Answer
from lightprobe.inference.from_config import has_positive
from lightprobe.inference.networks import Network
from lightprobe.outcome import Baseline, Point
from probes import ClassifierProbe, Levels, Member, ProbeBank, RegressionProbe
from probes.metrics.summed import Ratio, WeightedF1
from probes.modules.classifier import MAX_RANKED_CLASSES
from probes.networks.layers import fixed_readout

Data = TypeVar("Data", bound=ProbeDataModule, contravariant=True)


class Target(ABC, Generic[Data]):
    """A kind of label, on the DataModules of type `Data` that hold it."""

    answer: Answer
    """What the outputs of a saved probe stand for."""
    headline = "accuracy"
    """The metric that leads the results, and that warnings and controls are judged by."""
    loss_unit = "bits"

    @abstractmethod
    def outputs(self, data: Data) -> int:
        """The size of the probe's output."""

    @abstractmethod
    def probe(self, members: Sequence[Member], data: Data) -> ProbeBank:
        """The LightningModule, which owns the loss and the test's metrics."""

    @abstractmethod
    def baselines(self, data: Data, subtask: int, split: str) -> list[Baseline]:
        """What guesses that need no vectors score."""

    @abstractmethod
    def trivial_loss(self, data: Data, subtask: int) -> float:
        """The test loss of such a guess."""

    def build_network(self, config: Config, inputs: int, outputs: int, hidden: int) -> nn.Module:
        """`hidden` is an MLP's width, unless the config sets one."""
        return Network.of(config.probe, inputs, outputs, config.seed, hidden).build()

    def readout(self, data: Data, source: int) -> nn.Linear | None:
        """A fixed last layer, which the trained network feeds."""
        return None

    def breakdown(
        self, data: Data, split: str, predicted: Mapping[str, Tensor]
    ) -> MetricCollection | None:
        """Further scores, on one test split, of a probe on the real labels."""
        return None

    def headline_for(
        self, chosen: str | None, classes: Sequence[str], scored: Container[str]
    ) -> str:
        """The metric that leads a cell's results, where `chosen` is the config's `headline`."""
        if chosen != "auto":
            return chosen or self.headline
        best = self.best_headline(classes)
        return best if best in scored else self.headline  # A test of one class has no AUROC.

    def best_headline(self, classes: Sequence[str]) -> str:
        """What `headline: auto` stands for."""
        return self.headline

    def calibrate(self, bank: ProbeBank, data: Data, config: Config) -> dict[int, Point]:
        """Set what a test needs from the dev split. Returns that, by member."""
        return {}

    def misleading_on(self, split: str) -> Sequence[str]:
        """The metrics that a test gives, but that mean nothing on this split."""
        return ()

    def of_subtask(self, subtask: int) -> "Target[Data]":
        """Subtasks whose targets differ are trained in different banks."""
        return self

    def loss_scale(self, data: Data) -> float:
        """Divides the dev loss, so that subtasks have an equal say in the choice of a layer."""
        return 1

    def subtask_groups(self, subtasks: Sequence[str]) -> dict[str, list[str]]:
        """Sets of subtasks whose mean headline is reported too."""
        return {}


class Classes(Target[Data]):
    """One of several classes."""

    answer = "class"

    def outputs(self, data: Data) -> int:
        return len(data.classes)

    def probe(self, members: Sequence[Member], data: Data) -> ProbeBank:
        return ClassifierProbe(members)

    def baselines(self, data: Data, subtask: int, split: str) -> list[Baseline]:
        train, test = (data.real_labels(name, subtask) for name in ("train", split))
        size, test = len(data.classes), test[test != NO_TARGET]
        counts = np.bincount(train[train != NO_TARGET], minlength=size)[:size]
        share = float((test == counts.argmax()).mean())
        # A label that training never saw costs a probe what the uniform code would.
        bits = -np.log2(np.append((counts + 0.5) / (counts + 0.5).sum(), 1 / size))
        baselines = [
            Baseline("majority", "accuracy", share),
            Baseline("majority_f1", "f1_macro", 2 * share / (1 + share) / len(np.unique(test))),
            Baseline("frequencies", "log_loss", float(bits[test].mean())),
        ]
        if size <= MAX_RANKED_CLASSES:
            baselines.append(Baseline("chance", "auroc", 0.5))
        return baselines

    def best_headline(self, classes: Sequence[str]) -> str:
        return "auroc" if len(classes) == 2 else self.headline

    def calibrate(self, bank: ProbeBank, data: Data, config: Config) -> dict[int, Point]:
        if not (isinstance(bank, ClassifierProbe) and has_positive(config, data.classes)):
            return {}
        rate, is_paper = config.data.false_positive_rate, config.protocol == "paper"
        negatives = data.evaluation[THRESHOLD if THRESHOLD in data.splits else "dev"]
        counts = bank.set_thresholds(negatives, rate, in_sample=is_paper)
        found: dict[int, Point] = {
            member: {"threshold_negatives": count} for member, count in counts.items()
        }
        for member, threshold in bank.thresholds.items():
            found[member]["threshold"] = threshold.log_odds
        return found

    def trivial_loss(self, data: Data, subtask: int) -> float:
        return math.log2(len(data.classes))


class Tags(Classes[Data]):
    """Classes of words or phrases in context, which a look-up of the form alone can guess at."""

    def baselines(self, data: Data, subtask: int, split: str) -> list[Baseline]:
        test, guesses = data.real_labels(split, subtask), looked_up(data, subtask, split)
        right = float((guesses == test)[test != NO_TARGET].mean())
        return [
            *super().baselines(data, subtask, split),
            Baseline("most_frequent_tag", "accuracy", right),
        ]

    def breakdown(
        self, data: Data, split: str, predicted: Mapping[str, Tensor]
    ) -> MetricCollection | None:
        """Accuracy on the test forms that training held, and on the others."""
        known, test = set(data.forms("train")), data.splits[split]
        seen = torch.tensor([form in known for form in data.forms(split)])
        gold = torch.from_numpy(data.real_labels(split))
        example_groups = np.arange(len(test)) if test.groups is None else test.groups
        groups = torch.from_numpy(example_groups.repeat(test.lengths))
        right = predicted["label"] == gold
        metrics = {"accuracy_seen": Ratio(), "accuracy_unseen": Ratio()}
        for metric, chosen in zip(metrics.values(), (seen, ~seen), strict=True):
            metric.update(groups, right & chosen, (gold != NO_TARGET) & chosen)
        return MetricCollection(dict(metrics), compute_groups=False)


@dataclass(frozen=True)
class Quantities(Target[ProbeDataModule]):
    """A number. If `scaled`, the network works on a unit scale, so years train like grades."""

    answer = "quantity"
    headline: str = "mse"
    scaled: bool = False
    subtask: int = 0
    """Each of several quantities has its own scale and levels."""
    loss_unit = "squared error"

    def of_subtask(self, subtask: int) -> "Quantities":
        return replace(self, subtask=subtask)

    def best_headline(self, classes: Sequence[str]) -> str:
        return "r2"

    def outputs(self, data: ProbeDataModule) -> int:
        return 1

    def readout(self, data: ProbeDataModule, source: int) -> nn.Linear | None:
        if not self.scaled:
            return None
        train = self._training_labels(data)
        return fixed_readout(train.std(correction=0).view(1, 1), train.mean().view(1))

    def probe(self, members: Sequence[Member], data: ProbeDataModule) -> RegressionProbe:
        train = self._training_labels(data)
        unit = float(train.std(correction=0)) if self.scaled else 1
        return RegressionProbe(members, Levels.spanning(train), _is_whole(data), unit or 1)

    def baselines(self, data: ProbeDataModule, subtask: int, split: str) -> list[Baseline]:
        train, test = data.real_labels("train", subtask), data.real_labels(split, subtask)
        return [
            *constant_numbers(train, test, _is_whole(data)),
            Baseline("best_constant", "r2", 0.0),
        ]

    def trivial_loss(self, data: ProbeDataModule, subtask: int) -> float:
        return self.baselines(data, subtask, "test")[0].value

    def loss_scale(self, data: ProbeDataModule) -> float:
        variance = float(self._training_labels(data).var(correction=0))
        return variance if variance and len(data.subtasks) > 1 else 1

    def _training_labels(self, data: ProbeDataModule) -> Tensor:
        return torch.from_numpy(data.real_labels("train", self.subtask)).float()


def commonest(labels: np.ndarray) -> int:
    """A tie goes to the first class."""
    values, counts = np.unique(labels, return_counts=True)
    return int(values[counts.argmax()])


def looked_up(data: ProbeDataModule, subtask: int, split: str) -> np.ndarray:
    """[items]: each form's commonest training label, or the commonest of all for an unseen form."""
    train = data.real_labels("train", subtask)
    seen: dict[str, Counter[int]] = defaultdict(Counter)
    for form, label in zip(data.forms("train"), train.tolist(), strict=True):
        if label != NO_TARGET:
            seen[form][label] += 1
    best = {form: max(sorted(counts), key=counts.__getitem__) for form, counts in seen.items()}
    fallback = commonest(train[train != NO_TARGET])
    return np.array([best.get(form, fallback) for form in data.forms(split)])


def constant_numbers(train: np.ndarray, test: np.ndarray, whole: bool = True) -> list[Baseline]:
    """Always the mean, for the squared error, and always the commonest number, for F1."""
    mean = Baseline("mean", "mse", float(np.square(test - train.mean(dtype=float)).mean()))
    if not whole:
        return [mean]
    f1, gold = MetricCollection({"f1": WeightedF1()}), torch.from_numpy(test).long()
    f1.update(torch.zeros_like(gold), torch.full_like(gold, commonest(train)), gold)
    return [mean, Baseline("constant", "f1_weighted", float(f1.compute()["f1"]))]


def _is_whole(data: ProbeDataModule) -> bool:
    real_labels = (examples.labels[: len(data.subtasks)] for examples in data.splits.values())
    return not any((labels % 1).any() for labels in real_labels)
