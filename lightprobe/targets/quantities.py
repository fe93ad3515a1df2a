"""A number."""

from collections.abc import Sequence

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


class Quantities(Target[ProbeDataModule]):
    """If `scaled`, the network works on a unit scale, and learns years as fast as grades."""

    loss_unit = "squared error"

    def __init__(self, headline: str = "mse", scaled: bool = False) -> None:
        self.headline, self.scaled = headline, scaled

    def outputs(self, data: ProbeDataModule) -> int:
        return 1

    def readout(self, data: ProbeDataModule, source: int) -> nn.Linear | None:
        if not self.scaled:
            return None
        train = torch.from_numpy(data.real_labels("train"))
        return fixed_readout(train.std(correction=0).view(1, 1), train.mean().view(1))

    def probe(self, members: Sequence[Member], data: ProbeDataModule) -> RegressionProbe:
        train = torch.from_numpy(data.real_labels("train")).float()
        unit = float(train.std(correction=0)) if self.scaled else 1
        return RegressionProbe(members, Levels.spanning(train), _is_whole(data), unit or 1)

    def baselines(self, data: ProbeDataModule, head: int, split: str) -> list[Baseline]:
        return constant_numbers(data.real_labels("train"), data.real_labels(split), _is_whole(data))

    def trivial_loss(self, data: ProbeDataModule, head: int) -> float:
        return self.baselines(data, head, "test")[0].value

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
    return not any((data.real_labels(split) % 1).any() for split in data.splits)
