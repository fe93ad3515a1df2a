"""Directed trees, with a relation on each edge."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from backbones.ranges import ranges_of
from datamodules.treebanks.sentences import ROOT, ParseDataModule
from lightprobe.config.schema import Config
from lightprobe.outcome import Baseline
from lightprobe.targets.base import Target
from lightprobe.targets.trees import constant_loss
from probes import Member, ParseProbe, projection
from probes.modules.parser import best_trees
from probes.modules.structural import padding

Attachment = tuple[int, str]
"""A word's head and relation. As in CoNLL-U, words count from 1, and the root's head is 0."""


@dataclass
class Parses(Target[ParseDataModule]):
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
            weight, bias = (own.detach() for own in network.parameters())
            [weight[:rank]] = projection(inputs, rank, config.seed).state_dict().values()
            bias[:rank] = 0
        return network

    def probe(self, members: Sequence[Member], data: ParseDataModule) -> ParseProbe:
        return ParseProbe(members, self.rank, data.root, data.mean_length)

    def baselines(self, data: ParseDataModule, head: int, split: str) -> list[Baseline]:
        """The chain, and what a look-up of the word's form says of its relation.

        In the chain, each word's head is its next or its previous word, as suits training best.
        """
        train, gold = data.gold_heads("train"), data.gold_heads(split)
        side = max((1, -1), key=lambda own: (_chain(data, "train", own) == train).sum())
        chain, shares = _chain(data, split, side), _relation_shares(data, split)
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

    def trivial_loss(self, data: ParseDataModule, head: int) -> float:
        """Of one distance for all pairs, and the uniform code for relations."""
        bits = data.splits["test"].lengths.mean() * math.log2(len(data.classes))
        return constant_loss(data, "distance") + float(bits) / data.mean_length

    def decode(self, outputs: Tensor, classes: Sequence[str]) -> list[Attachment]:
        pad = padding(torch.tensor([len(outputs)]), torch.tensor([0]), outputs.device)
        rank = outputs.shape[-1] - len(classes)
        return attachments(*best_trees(outputs, pad, rank, classes.index(ROOT)), classes)


def attachments(heads: Tensor, relations: Tensor, classes: Sequence[str]) -> list[Attachment]:
    """From a probe's answers for one sentence, both [words]."""
    pairs = zip(heads.tolist(), relations.tolist(), strict=True)
    return [(head + 1, classes[relation]) for head, relation in pairs]


def _chain(data: ParseDataModule, split: str, side: int) -> np.ndarray:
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
    own = counts[[rows.get(form, -1) for form in data.forms(split)]]
    return own / own.sum(1, keepdims=True)
