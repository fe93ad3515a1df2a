"""A number."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import MetricCollection

from datamodules.base import ProbeDataModule
from lightprobe.outcome import Baseline
from lightprobe.targets.base import Target
from lightprobe.targets.classes import commonest
from probes import Levels, Member, RegressionProbe
from probes.metrics.summed import WeightedF1
from probes.networks.layers import fixed_readout


@dataclass(frozen=True)
class Quantities(Target[ProbeDataModule]):
    """If `scaled`, the network works on a unit scale, and learns years as fast as grades."""

    headline: str = "mse"
    scaled: bool = False
    head: int = 0
    """Each of several quantities has its own scale and levels."""
    loss_unit = "squared error"

    def of_head(self, head: int) -> "Quantities":
        return replace(self, head=head)

    def best_headline(self, classes: Sequence[str]) -> str:
        return "r2"

    def outputs(self, data: ProbeDataModule) -> int:
        return 1

    def readout(self, data: ProbeDataModule, source: int) -> nn.Linear | None:
        if not self.scaled:
            return None
        train = self._training(data)
        return fixed_readout(train.std(correction=0).view(1, 1), train.mean().view(1))

    def probe(self, members: Sequence[Member], data: ProbeDataModule) -> RegressionProbe:
        train = self._training(data)
        unit = float(train.std(correction=0)) if self.scaled else 1
        return RegressionProbe(members, Levels.spanning(train), _is_whole(data), unit or 1)

    def baselines(self, data: ProbeDataModule, head: int, split: str) -> list[Baseline]:
        train, test = data.real_labels("train", head), data.real_labels(split, head)
        return [
            *constant_numbers(train, test, _is_whole(data)),
            Baseline("best_constant", "r2", 0.0),
        ]

    def trivial_loss(self, data: ProbeDataModule, head: int) -> float:
        return self.baselines(data, head, "test")[0].value

    def loss_scale(self, data: ProbeDataModule) -> float:
        return (float(self._training(data).var(correction=0)) or 1) if len(data.heads) > 1 else 1

    def _training(self, data: ProbeDataModule) -> Tensor:
        return torch.from_numpy(data.real_labels("train", self.head)).float()

    def decode(self, outputs: Tensor, classes: Sequence[str]) -> list[float]:
        return outputs.squeeze(-1).tolist()


def constant_numbers(train: np.ndarray, test: np.ndarray, whole: bool = True) -> list[Baseline]:
    """Always the mean, for the squared error, and always the commonest number, for F1."""
    mean = Baseline("mean", "mse", float(np.square(test - train.mean(dtype=float)).mean()))
    if not whole:
        return [mean]
    f1, gold = MetricCollection({"f1": WeightedF1()}), torch.from_numpy(test).long()
    f1.update(torch.zeros_like(gold), torch.full_like(gold, commonest(train)), gold)
    return [mean, Baseline("constant", "f1_weighted", float(f1.compute()["f1"]))]


def _is_whole(data: ProbeDataModule) -> bool:
    return not any((own.labels[: len(data.heads)] % 1).any() for own in data.splits.values())
