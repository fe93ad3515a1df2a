"""Directed, labelled trees from a distance probe and a relation probe: DepProbe, of
Müller-Eberstein, van der Goot and Plank (2022).

Networks map [words, dim] to [words, rank + relations]: a point, then a logit for each relation.
Labels are each word's relation. A batch is that of a `DistanceProbe`, with `heads` [words]: each
word's head, counted from 0 in its sentence, and -1 for the root.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchmetrics import MetricCollection

from probes.batches import Batch, Code, Losses, Member, Output, groups_of_words
from probes.codes import BITS_PER_NAT, class_prior_bits
from probes.metrics.summed import Ratio, collect
from probes.modules.bank import Predictions, ProbeBank
from probes.modules.classifier import class_bits
from probes.modules.structural import calibrated_trees, distance_losses, paddings, tree_code
from probes.networks.trees import best_trees, padded_odds, root_odds, without_column

PARSE_METRICS = ("las", "relation_accuracy", "root_accuracy", "uas")


class ParseProbe(ProbeBank):
    """Directed, labelled trees. The likeliest root starts a minimum spanning tree, and each word
    names its own relation.

    Networks map [words, dim] to [words, rank + relations]. `root` is the number of the root's
    relation. A sentence's loss is that of a `DistanceProbe`, plus its relations' bits over
    `mean_length`, so that every word's relation weighs the same.
    """

    def __init__(
        self, members: nn.Module | Sequence[Member], rank: int, root: int, mean_length: float
    ) -> None:
        super().__init__(members)
        self.rank, self.root, self.mean_length = rank, root, mean_length

    def losses(self, outputs: Tensor, labels: Tensor, batch: Batch) -> Losses:
        errors, sentences = distance_losses(outputs[..., : self.rank].contiguous(), batch)
        bits = class_bits(outputs[..., self.rank :], labels).sum(-1)
        return Losses(errors + bits / self.mean_length, sentences)

    def code(self, outputs: Tensor, labels: Tensor, batch: Batch) -> Code:
        """The undirected tree is sent, then its root, then the relation of each other word.

        The last two follow the relation probe, given that exactly one word is the root.
        """
        tree, rest = tree_code(outputs[:, : self.rank], batch), self._rest(outputs, labels, batch)
        return Code(tree.bits + rest.bits, tree.uniform_bits + float(rest.uniform_bits))

    def calibrated_bits(self, dev: Sequence[Output], test: Sequence[Output]) -> float:
        rest = sum(float(self._rest(*output).bits) for output in test)
        return calibrated_trees(dev, test, self.rank) + rest

    def _rest(self, outputs: Tensor, labels: Tensor, batch: Batch) -> Code:
        """Of the root and the relations."""
        logits, is_root = outputs[:, self.rank :].double(), labels == self.root
        odds = root_odds(logits, self.root)
        totals = [padded_odds(odds, pad).logsumexp(-1).sum() for pad in paddings(batch)]
        root_bits = (torch.stack(totals).sum() - odds[is_root].sum()) * BITS_PER_NAT
        others, gold = without_column(logits, self.root), labels - (labels > self.root).long()
        relation_bits = class_bits(others[None], gold[None])[0, ~is_root].sum()
        n = batch["lengths"].double()
        uniform = (n.log2() + (n - 1) * math.log2(others.shape[-1])).sum()
        return Code(root_bits + relation_bits, uniform)

    def prior(self, labels: Tensor, lengths: Tensor, size: int) -> Tensor:
        """n words have n to the power n - 1 rooted trees. Relations go by their frequencies."""
        n, counts = lengths.double(), labels.bincount(minlength=size - self.rank)
        return ((n - 1) * n.log2()).sum() + class_prior_bits(without_column(counts, self.root))

    def make_metrics(self) -> MetricCollection:
        return collect({name: Ratio() for name in PARSE_METRICS})

    def predict(self, outputs: Tensor, batch: Batch) -> Predictions:
        parts = [best_trees(outputs, pad, self.rank, self.root) for pad in paddings(batch)]
        heads, relations = (torch.cat(column) for column in zip(*parts, strict=True))
        return {"head": heads, "relation": relations}

    def score(self, member: int, output: Output, metrics: MetricCollection) -> Predictions:
        outputs, labels, batch = output
        answers = self.predict(outputs, batch)
        heads = answers["head"]
        attached, named = heads == batch["heads"], answers["relation"] == labels
        groups, every = groups_of_words(batch), torch.ones_like(named)
        metrics["las"].update(groups, attached & named, every)
        metrics["uas"].update(groups, attached, every)
        metrics["relation_accuracy"].update(groups, named, every)
        metrics["root_accuracy"].update(groups, attached & (heads < 0), heads < 0)
        return answers
