"""What a target is."""

from abc import ABC, abstractmethod
from collections.abc import Container, Mapping, Sequence
from typing import Generic, TypeVar

from torch import Tensor, nn
from torchmetrics import MetricCollection

from datamodules.base import ProbeDataModule
from lightprobe.config.schema import Config
from lightprobe.inference.networks import make_network
from lightprobe.outcome import Baseline, Point
from probes import Member, ProbeBank

Data = TypeVar("Data", bound=ProbeDataModule, contravariant=True)


class Target(ABC, Generic[Data]):
    """A kind of label, on the DataModules of type `Data` that hold it."""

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
    def baselines(self, data: Data, head: int, split: str) -> list[Baseline]:
        """What guesses that need no vectors score."""

    @abstractmethod
    def trivial_loss(self, data: Data, head: int) -> float:
        """The test loss of such a guess."""

    @abstractmethod
    def decode(self, outputs: Tensor, classes: Sequence[str]) -> Sequence[object]:
        """The answers that the outputs [words, size] for one text stand for."""

    def build_network(self, config: Config, inputs: int, outputs: int, hidden: int) -> nn.Module:
        """`hidden` is an MLP's width, unless the config sets one."""
        return make_network(config.probe, inputs, outputs, config.seed, hidden)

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

    def of_head(self, head: int) -> "Target[Data]":
        """Heads whose targets differ are trained in different banks."""
        return self

    def loss_scale(self, data: Data) -> float:
        """Divides the dev loss, so that each head has an equal say in the choice of a layer."""
        return 1

    def head_groups(self, heads: Sequence[str]) -> dict[str, list[str]]:
        """Sets of heads whose mean headline is reported too."""
        return {}
