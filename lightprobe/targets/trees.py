"""The distances between the words of a tree, and their depths."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import MetricCollection

from datamodules import TreeDataModule
from datamodules.vectors.examples import EvaluationBatches
from lightprobe.config.schema import Config
from lightprobe.outcome import Baseline
from lightprobe.targets.base import Target
from probes import DepthProbe, DistanceProbe, Member, projection
from probes.metrics.summed import scores_of
from probes.modules import structural
from probes.networks.trees import spanning_trees, squared_distances


@dataclass
class Trees(Target[TreeDataModule]):
    measure: ClassVar[Literal["distance", "depth"]]
    loss_unit = "absolute error"
    rank: int = 64

    def outputs(self, data: TreeDataModule) -> int:
        return self.rank

    def build_network(self, config: Config, inputs: int, outputs: int, hidden: int) -> nn.Module:
        if config.probe.kind != "linear":
            return super().build_network(config, inputs, outputs, hidden)
        return projection(inputs, outputs, config.seed, dropout=config.probe.dropout)

    def trivial_loss(self, data: TreeDataModule, head: int) -> float:
        return constant_loss(data, self.measure)


class Distances(Trees):
    measure = "distance"
    headline = "uuas"

    def probe(self, members: Sequence[Member], data: TreeDataModule) -> DistanceProbe:
        return DistanceProbe(members)

    def baselines(self, data: TreeDataModule, head: int, split: str) -> list[Baseline]:
        """The chain, in which each word is joined to its neighbours."""
        metrics = structural.distance_metrics()
        for batch in EvaluationBatches(data.splits[split], keep=False):
            for gold, pad in structural.blocks(batch):
                places = torch.arange(gold.shape[-1]).float()
                apart = (places - places[:, None]).abs().expand_as(gold)
                structural.score_distances(apart, gold, pad, batch, metrics)
        return _of_chain(metrics, {"uuas": "chain", "uuas_per_sentence": "chain_per_sentence"})

    def decode(self, outputs: Tensor, classes: Sequence[str]) -> list[tuple[int, int]]:
        distances = squared_distances(outputs[None])
        return edges_of(spanning_trees(distances, torch.ones(1, len(outputs)).bool())[0].tolist())


class Depths(Trees):
    measure = "depth"
    headline = "root_accuracy"

    def probe(self, members: Sequence[Member], data: TreeDataModule) -> DepthProbe:
        return DepthProbe(members)

    def baselines(self, data: TreeDataModule, head: int, split: str) -> list[Baseline]:
        """The chain that hangs from the first word."""
        metrics = structural.depth_metrics()
        for batch in EvaluationBatches(data.splits[split], keep=False):
            places = torch.arange(len(batch["punctuation"])).float()
            structural.score_depths(places, batch["labels"][0], batch, metrics)
        return _of_chain(metrics, {})

    def decode(self, outputs: Tensor, classes: Sequence[str]) -> list[float]:
        return outputs.square().sum(-1).tolist()


def constant_loss(data: TreeDataModule, measure: Literal["distance", "depth"]) -> float:
    """The test loss of the one number that fits the dev sentences best."""
    dev, test = (
        [getattr(tree, f"{measure}s") for tree in data.trees[split]] for split in ("dev", "test")
    )
    weights = np.concatenate([np.full(gold.size, 1 / gold.size) for gold in dev])
    values = np.concatenate([gold.ravel() for gold in dev])
    guess = np.quantile(values, 0.5, weights=weights, method="inverted_cdf")
    return float(np.mean([np.abs(gold - guess).mean() for gold in test]))


def edges_of(links: Sequence[int]) -> list[tuple[int, int]]:
    """Each word's link to another, or -1, as sorted pairs of positions."""
    return sorted((min(a, b), max(a, b)) for a, b in enumerate(links) if b >= 0)


def _of_chain(metrics: MetricCollection, names: Mapping[str, str]) -> list[Baseline]:
    return [
        Baseline(names.get(metric, f"chain_{metric}"), metric, value)
        for metric, value in scores_of(metrics).items()
    ]
