"""Dependency trees: the distances between words, their depths, and whole labelled parses.

Distances and depths follow Hewitt and Manning (2019), and parses Müller-Eberstein et al. (2022).
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import nn
from torchmetrics import MetricCollection

from backbones.ranges import ranges_of
from datamodules.treebanks.sentences import ParseDataModule, TreeDataModule
from datamodules.vectors.examples import EvaluationBatches
from datamodules.vectors.sources import Source
from lightprobe.config.schema import Config
from lightprobe.inference.answers import attachments, edges_of
from lightprobe.outcome import Baseline, Record
from lightprobe.tasks.base import Predictions, Preview, TreebankTask
from lightprobe.tasks.targets import Target
from probes import DepthProbe, DistanceProbe, Member, ParseProbe, projection
from probes.metrics.summed import scores_of
from probes.modules import structural


@dataclass
class Trees(Target[TreeDataModule]):
    """The geometry of a tree, which a projection to `rank` dimensions is to match."""

    measure: ClassVar[Literal["distance", "depth"]]
    loss_unit = "absolute error"
    rank: int = 64

    def outputs(self, data: TreeDataModule) -> int:
        return self.rank

    def build_network(self, config: Config, inputs: int, outputs: int, hidden: int) -> nn.Module:
        if config.probe.kind != "linear":
            return super().build_network(config, inputs, outputs, hidden)
        return projection(inputs, outputs, config.seed, dropout=config.probe.dropout)

    def trivial_loss(self, data: TreeDataModule, subtask: int) -> float:
        return constant_loss(data, self.measure)


class TreeTask(TreebankTask[TreeDataModule]):
    """What the tasks `distance` and `depth` share."""

    probe_target: Trees
    expected_counts = ("unmarked_punctuation",)  # It has a warning of its own.

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.probe_target = replace(self.probe_target, rank=config.probe.rank)

    def folds(self, sources: Sequence[Source], controls: Sequence[str]) -> Iterator[TreeDataModule]:
        options = self.data_options(controls)
        yield TreeDataModule(self.treebank, sources, self.probe_target.measure, **options)

    def preview(self, sources: Sequence[Source]) -> Preview:
        data = next(self.folds(sources, ()))
        trees = data.trees["train"]
        labels = (
            [f"→{sentence.words[head]}" if head >= 0 else "root" for head in tree.heads]
            for sentence, tree in zip(self.treebank.splits["train"], trees, strict=True)
        )
        depths = Counter(f"depth {depth}" for tree in trees for depth in tree.depths.tolist())
        return Preview(data.texts(), labels, depths, data.counts)


class Distances(Trees):
    answer = "edges"
    measure = "distance"
    headline = "uuas"

    def probe(self, members: Sequence[Member], data: TreeDataModule) -> DistanceProbe:
        return DistanceProbe(members)

    def baselines(self, data: TreeDataModule, subtask: int, split: str) -> list[Baseline]:
        """The chain, in which each word is joined to its neighbours."""
        metrics = structural.distance_metrics()
        for batch in EvaluationBatches(data.splits[split], keep=False):
            for gold, pad in structural.blocks(batch):
                places = torch.arange(gold.shape[-1]).float()
                apart = (places - places[:, None]).abs().expand_as(gold)
                structural.score_distances(apart, gold, pad, batch, metrics)
        return _chain_baselines(
            metrics, {"uuas": "chain", "uuas_per_sentence": "chain_per_sentence"}
        )


class DistanceTask(TreeTask):
    probe_target = Distances()

    def records_of(
        self, data: TreeDataModule, split: str, predictions: Predictions
    ) -> Iterator[Record]:
        links = torch.stack([predictions[""][key] for key in ("link", "link_with_punctuation")], 1)
        parts = self.treebank.splits[split], data.trees[split], self.per_sentence(links, split)
        for sentence, tree, both in zip(*parts, strict=True):
            gold = edges_of(tree.heads)
            content = [
                (a, b) for a, b in gold if "PUNCT" not in (sentence.upos[a], sentence.upos[b])
            ]
            found, found_with_punctuation = map(edges_of, zip(*both.tolist(), strict=True))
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


class Depths(Trees):
    answer = "depth"
    measure = "depth"
    headline = "root_accuracy"

    def probe(self, members: Sequence[Member], data: TreeDataModule) -> DepthProbe:
        return DepthProbe(members)

    def baselines(self, data: TreeDataModule, subtask: int, split: str) -> list[Baseline]:
        """The chain that hangs from the first word."""
        metrics = structural.depth_metrics()
        for batch in EvaluationBatches(data.splits[split], keep=False):
            places = torch.arange(len(batch["punctuation"])).float()
            structural.score_depths(places, batch["labels"][0], batch, metrics)
        return _chain_baselines(metrics, {})


class DepthTask(TreeTask):
    probe_target = Depths()

    def records_of(
        self, data: TreeDataModule, split: str, predictions: Predictions
    ) -> Iterator[Record]:
        predicted = (part.tolist() for part in self.per_sentence(predictions[""]["depth"], split))
        parts = self.treebank.splits[split], data.trees[split], predicted
        for sentence, tree, depths in zip(*parts, strict=True):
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


@dataclass
class Parses(Target[ParseDataModule]):
    """Directed trees, with a relation on each edge."""

    answer = "parse"
    headline = "las"
    loss_unit = "absolute error + bits"
    rank: int = 64

    def outputs(self, data: ParseDataModule) -> int:
        return self.rank + len(data.classes)

    def build_network(self, config: Config, inputs: int, outputs: int, hidden: int) -> nn.Module:
        """A linear probe is one matrix, whose first rows start as those of a distance probe."""
        network = super().build_network(config, inputs, outputs, hidden)
        if config.probe.kind == "linear":
            rank = config.probe.rank
            weight, bias = (parameter.detach() for parameter in network.parameters())
            [weight[:rank]] = projection(inputs, rank, config.seed).state_dict().values()
            bias[:rank] = 0
        return network

    def probe(self, members: Sequence[Member], data: ParseDataModule) -> ParseProbe:
        return ParseProbe(members, self.rank, data.root, data.mean_length)

    def baselines(self, data: ParseDataModule, subtask: int, split: str) -> list[Baseline]:
        """The chain, and what a look-up of the word's form says of its relation.

        In the chain, each word's head is its next or its previous word, as suits training best.
        """
        train, gold = data.gold_heads("train"), data.gold_heads(split)
        side = max((1, -1), key=lambda step: (_chain_heads(data, "train", step) == train).sum())
        chain, shares = _chain_heads(data, split, side), _relation_shares(data, split)
        ranges = ranges_of(data.splits[split].lengths)
        roots = [start + shares[start:stop, data.root].argmax() for start, stop in ranges]
        named = shares.argmax(1) == data.labels[split]
        shares[:, data.root] = chain < 0
        labelled = (chain == gold) & (shares.argmax(1) == data.labels[split])
        return [
            Baseline("chain_las", "las", float(labelled.mean())),
            Baseline("chain_uas", "uas", float((chain == gold).mean())),
            Baseline("most_frequent_relation", "relation_accuracy", float(named.mean())),
            Baseline("most_frequent_root", "root_accuracy", float((gold[roots] < 0).mean())),
        ]

    def trivial_loss(self, data: ParseDataModule, subtask: int) -> float:
        """Of one distance for all pairs, and the uniform code for relations."""
        bits = data.splits["test"].lengths.mean() * math.log2(len(data.classes))
        return constant_loss(data, "distance") + float(bits) / data.mean_length


class ParseTask(TreebankTask[ParseDataModule]):
    """Each word's head, and its relation to it."""

    probe_target = Parses()

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.probe_target = Parses(config.probe.rank)

    def folds(
        self, sources: Sequence[Source], controls: Sequence[str]
    ) -> Iterator[ParseDataModule]:
        yield ParseDataModule(self.treebank, sources, **self.data_options(controls))

    def preview(self, sources: Sequence[Source]) -> Preview:
        data = next(self.folds(sources, ()))
        train = self.treebank.splits["train"], data.trees["train"], data.relations["train"]
        labels = (
            [
                f"{name}→{sentence.words[head]}" if head >= 0 else name
                for head, name in zip(tree.heads, names, strict=True)
            ]
            for sentence, tree, names in zip(*train, strict=True)
        )
        frequencies = Counter(name for names in data.relations["train"] for name in names)
        return Preview(data.texts(), labels, frequencies, data.counts)

    def records_of(
        self, data: ParseDataModule, split: str, predictions: Predictions
    ) -> Iterator[Record]:
        answers = torch.stack([predictions[""][key] for key in ("head", "relation")], 1)
        parts = self.treebank.splits[split], data.trees[split], data.relations[split]
        for sentence, tree, names, both in zip(
            *parts, self.per_sentence(answers, split), strict=True
        ):
            gold = [(head + 1, name) for head, name in zip(tree.heads, names, strict=True)]
            predicted = attachments(both[:, 0], both[:, 1], data.classes)
            yield {
                "id": sentence.id,
                "words": sentence.words,
                "gold": gold,
                "predicted": predicted,
                "uas": fmean(a[0] == b[0] for a, b in zip(gold, predicted, strict=True)),
                "las": fmean(a == b for a, b in zip(gold, predicted, strict=True)),
            }


def constant_loss(data: TreeDataModule, measure: Literal["distance", "depth"]) -> float:
    """The test loss of the one number that fits the dev sentences best."""
    dev, test = (
        [getattr(tree, f"{measure}s") for tree in data.trees[split]] for split in ("dev", "test")
    )
    weights = np.concatenate([np.full(gold.size, 1 / gold.size) for gold in dev])
    values = np.concatenate([gold.ravel() for gold in dev])
    guess = np.quantile(values, 0.5, weights=weights, method="inverted_cdf")
    return float(np.mean([np.abs(gold - guess).mean() for gold in test]))


def _chain_baselines(metrics: MetricCollection, names: Mapping[str, str]) -> list[Baseline]:
    return [
        Baseline(names.get(metric, f"chain_{metric}"), metric, value)
        for metric, value in scores_of(metrics).items()
    ]


def _chain_heads(data: ParseDataModule, split: str, side: int) -> np.ndarray:
    """[words]: the neighbour on one side. The word that has none is the root, and has -1."""
    lengths = data.splits[split].lengths
    heads = np.concatenate([np.arange(n) for n in lengths]) + side
    return np.where(heads < lengths.repeat(lengths), heads, -1)


def _relation_shares(data: ParseDataModule, split: str) -> np.ndarray:
    """[words, relations]: each form's in training. The shares of all words count as one more."""
    rows = {form: row for row, form in enumerate(dict.fromkeys(data.forms("train")))}
    counts = np.zeros((len(rows) + 1, len(data.classes)))
    seen = np.array([rows[form] for form in data.forms("train")])
    np.add.at(counts, (seen, data.labels["train"]), 1)
    counts += counts.sum(0) / counts.sum()
    by_word = counts[[rows.get(form, -1) for form in data.forms(split)]]
    return by_word / by_word.sum(1, keepdims=True)
