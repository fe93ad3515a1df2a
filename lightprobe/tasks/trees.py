"""The structural tasks: distances between the words of a tree, and their depths."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn

from datamodules.treebanks.sentences import TreeDataModule
from datamodules.vectors.batches import EvaluationBatches
from datamodules.vectors.sources import Source
from lightprobe.config.schema import Config
from lightprobe.outcome import Baseline
from lightprobe.saved_probe import SavedProbe
from lightprobe.tasks.base import Predictions, Preview
from lightprobe.tasks.treebank import TreebankTask
from probes import DepthProbe, DistanceProbe, Member, projection
from probes.modules import structural
from probes.modules.trees import spanning_trees, squared_distances


class TreeTask(TreebankTask):
    target: ClassVar[Literal["distance", "depth"]]

    def folds(self, sources: Sequence[Source], controls: Sequence[str]) -> Iterator[Any]:
        yield TreeDataModule(self.treebank, sources, self.target, **self.data_options(controls))

    def preview(self, sources: Sequence[Source]) -> Preview:
        data = next(self.folds(sources, ()))
        trees = data.trees["train"]
        labels = (
            [f"→{sentence.words[head]}" if head >= 0 else "root" for head in tree.heads]
            for sentence, tree in zip(self.treebank.splits["train"], trees, strict=True)
        )
        depths = Counter(f"depth {depth}" for tree in trees for depth in tree.depths.tolist())
        return Preview(data.texts(), labels, depths, data.counts)

    def outputs(self, data: Any) -> int:
        return self.config.probe.rank

    @classmethod
    def network(cls, config: Config, inputs: int, outputs: int) -> nn.Module:
        if config.probe.kind != "linear":
            return super().network(config, inputs, outputs)
        return projection(inputs, outputs, config.seed, dropout=config.probe.dropout)

    def trivial_loss(self, data: Any, head: int) -> float:
        """Of the one number that fits the dev sentences best."""
        dev, test = (
            [getattr(tree, f"{self.target}s") for tree in data.trees[split]]
            for split in ("dev", "test")
        )
        weights = np.concatenate([np.full(gold.size, 1 / gold.size) for gold in dev])
        values = np.concatenate([gold.ravel() for gold in dev])
        guess = np.quantile(values, 0.5, weights=weights, method="inverted_cdf")
        return float(np.mean([np.abs(gold - guess).mean() for gold in test]))


class DistanceTask(TreeTask):
    target = "distance"
    headline = "uuas"

    def probe(self, members: Sequence[Member], data: Any) -> DistanceProbe:
        return DistanceProbe(members)

    def baselines(self, data: Any, head: int, split: str) -> list[Baseline]:
        """The chain, in which each word is joined to its neighbours."""
        metrics = structural.distance_metrics()
        for batch in EvaluationBatches(data.splits[split], keep=False):
            for gold, pad in structural.blocks(batch):
                places = torch.arange(gold.shape[-1]).float()
                apart = (places - places[:, None]).abs().expand_as(gold)
                structural.score_distances(apart, gold, pad, batch, metrics)
        names = {"uuas": "chain", "uuas_per_sentence": "chain_per_sentence"}
        return [
            Baseline(names.get(metric, f"chain_{metric}"), metric, float(value))
            for metric, value in metrics.compute().items()
            if not value.isnan()
        ]

    def records(self, data: Any, predictions: Predictions) -> Iterator[dict[str, Any]]:
        links = torch.stack([predictions[""][key] for key in ("link", "link_with_punctuation")], 1)
        for (sentence, both), tree in zip(self.by_sentence(links), data.trees["test"], strict=True):
            gold = _edges(tree.heads)
            content = [e for e in gold if all(sentence.upos[word] != "PUNCT" for word in e)]
            found, found_with_punctuation = map(_edges, zip(*both, strict=True))
            yield {
                "id": sentence.id,
                "words": sentence.words,
                "gold": gold,
                "predicted": found,
                "predicted_with_punctuation": found_with_punctuation,
                "uuas": len({*found} & {*content}) / len(content) if content else None,
                "uuas_with_punctuation": (
                    len({*found_with_punctuation} & {*gold}) / len(gold) if gold else 1.0
                ),
            }

    @classmethod
    def read(cls, saved: SavedProbe, vectors: Tensor) -> list[tuple[int, int]]:
        distances = squared_distances(saved(vectors)[None])
        return _edges(spanning_trees(distances, torch.ones(1, len(vectors)).bool())[0].tolist())


class DepthTask(TreeTask):
    target = "depth"
    headline = "root_accuracy"

    def probe(self, members: Sequence[Member], data: Any) -> DepthProbe:
        return DepthProbe(members)

    def baselines(self, data: Any, head: int, split: str) -> list[Baseline]:
        """The chain that hangs from the first word."""
        metrics = structural.depth_metrics()
        for batch in EvaluationBatches(data.splits[split], keep=False):
            places = torch.arange(len(batch["punctuation"])).float()
            structural.score_depths(places, batch["labels"][0], batch, metrics)
        return [
            Baseline(f"chain_{metric}", metric, float(value))
            for metric, value in metrics.compute().items()
            if not value.isnan()
        ]

    def records(self, data: Any, predictions: Predictions) -> Iterator[dict[str, Any]]:
        predicted = self.by_sentence(predictions[""]["depth"])
        for (sentence, depths), tree in zip(predicted, data.trees["test"], strict=True):
            content = [word for word, tag in enumerate(sentence.upos) if tag != "PUNCT"]
            yield {
                "id": sentence.id,
                "words": sentence.words,
                "gold": tree.depths.tolist(),
                "predicted": [round(depth, 4) for depth in depths],
                "root_accuracy": (
                    float(tree.heads[min(content, key=depths.__getitem__)] < 0) if content else None
                ),
            }

    @classmethod
    def read(cls, saved: SavedProbe, vectors: Tensor) -> list[float]:
        return saved(vectors).square().sum(-1).tolist()


def _edges(links: Sequence[int]) -> list[tuple[int, int]]:
    """Each word's link to another, or -1, as sorted pairs of positions."""
    return sorted((min(a, b), max(a, b)) for a, b in enumerate(links) if b >= 0)
