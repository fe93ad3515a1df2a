"""The structural probes of Hewitt and Manning (2019).

Networks map [words, dim] to [words, rank]. Labels are each word's depth, the root's being 0.
A batch also holds `punctuation` [words] and, for the distance probe, `distances`: gold tree
distances as blocks [sentences, n, n] that cover the sentences in order. Each block is padded only
to its own longest sentence.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchmetrics import MetricCollection

from probes.batches import Batch, Code, Losses, Output
from probes.codes import (
    Integers,
    TreeBlock,
    calibrated_integer_bits,
    calibrated_tree_bits,
    level_code,
    level_prior_bits,
    tree_log_probabilities,
    uniform_tree_bits,
    with_uniform,
)
from probes.metrics.summed import Ratio, SpearmanByLength, correct_edges, rank_correlations
from probes.modules.bank import ProbeBank
from probes.modules.distance_loss import distance_errors, suits_closed_form
from probes.networks.trees import spanning_trees, squared_distances


class Padding(NamedTuple):
    """How to lay the words of some sentences out as [sentences, n]."""

    words: Tensor
    """[sentences, n]: positions among the batch's words. A pad repeats its sentence's last."""
    real: Tensor
    """[sentences, n], boolean."""
    lengths: Tensor
    ids: Tensor
    """Both [sentences], on the CPU."""


def padding(lengths: Tensor, ids: Tensor, device: torch.device, first_word: int = 0) -> Padding:
    column = lengths.numpy()[:, None]  # On arrays this small, numpy is the quicker.
    positions = np.arange(column.max())
    places = first_word + column.cumsum(0) - column + np.minimum(positions, column - 1)
    words, real = (
        torch.from_numpy(part).to(device, non_blocking=True)
        for part in (places, positions < column)
    )
    return Padding(words, real, lengths, ids)


def blocks(batch: Batch) -> Iterator[tuple[Tensor, Padding]]:
    """Each block of gold distances, with the padding of its sentences."""
    first_word = 0
    sizes = [len(gold) for gold in batch["distances"]]
    parts = (batch["distances"], batch["lengths"].split(sizes), batch["ids"].split(sizes))
    for gold, lengths, ids in zip(*parts, strict=True):
        yield gold, padding(lengths, ids, gold.device, first_word)
        first_word += int(lengths.sum())


def _per_sentence(total: Tensor, batch: Batch) -> Losses:
    return Losses(total, total.new_full(total.shape, len(batch["lengths"])))


def distance_losses(outputs: Tensor, batch: Batch) -> Losses:
    """outputs: [members, words, rank]."""
    if suits_closed_form(outputs, batch["distances"]):
        total = distance_errors(outputs, batch["distances"], batch["lengths"])
        return _per_sentence(total, batch)
    total = outputs.new_zeros(len(outputs))
    for gold, pad in blocks(batch):
        points = outputs.index_select(1, pad.words.flatten()).unflatten(1, pad.words.shape)
        real = pad.real.to(outputs.dtype)
        share = real / real.sum(-1, keepdim=True)
        weights = share.unsqueeze(-1) * share.unsqueeze(-2)
        total = total + ((squared_distances(points) - gold).abs() * weights).sum((1, 2, 3))
    return _per_sentence(total, batch)


def tree_blocks(outputs: Tensor, batch: Batch) -> Iterator[TreeBlock]:
    for gold, pad in blocks(batch):
        yield TreeBlock(squared_distances(outputs[pad.words]), gold == 1, pad.real)


def calibrated_trees(
    dev: Sequence[Output], test: Sequence[Output], rank: int | None = None
) -> float:
    """The test's bits, from the first `rank` of each word's outputs."""
    return calibrated_tree_bits(
        *(
            [block for own in split for block in tree_blocks(own.values[:, :rank], own.batch)]
            for split in (dev, test)
        )
    )


def tree_code(outputs: Tensor, batch: Batch) -> Code:
    """A tree is sent whole, with its punctuation and without its root or directions."""
    parts = [tree_log_probabilities(*block) for block in tree_blocks(outputs, batch)]
    uniform = uniform_tree_bits(batch["lengths"].to(outputs.device))
    return Code(with_uniform(torch.cat(parts, 1), uniform).sum(-1), uniform.sum())


class DistanceProbe(ProbeBank):
    """Squared distances between projected words should match their distances in the tree.

    A sentence's loss is its summed absolute error over n squared.
    """

    def losses(self, outputs: Tensor, labels: Tensor, batch: Batch) -> Losses:
        return distance_losses(outputs, batch)

    def code(self, outputs: Tensor, labels: Tensor, batch: Batch) -> Code:
        return tree_code(outputs, batch)

    def calibrated_bits(self, dev: Sequence[Output], test: Sequence[Output]) -> float:
        return calibrated_trees(dev, test)

    def prior(self, labels: Tensor, lengths: Tensor, size: int) -> Tensor:
        return uniform_tree_bits(lengths).sum()

    def make_metrics(self) -> MetricCollection:
        return distance_metrics()

    def predict(
        self, outputs: Tensor, labels: Tensor, batch: Batch, metrics: MetricCollection
    ) -> dict[str, Tensor]:
        parts = [
            score_distances(squared_distances(outputs[pad.words]), gold, pad, batch, metrics)
            for gold, pad in blocks(batch)
        ]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


class DepthProbe(ProbeBank):
    """The squared norm of a projected word should match its depth in the tree.

    A sentence's loss is its summed absolute error over n.
    """

    def losses(self, outputs: Tensor, labels: Tensor, batch: Batch) -> Losses:
        sentence_length = batch["lengths"].repeat_interleave(batch["lengths"])
        sentence_length = sentence_length.to(outputs.device, non_blocking=True)
        errors = (outputs.square().sum(-1) - labels).abs()
        return _per_sentence((errors / sentence_length).sum(-1), batch)

    def code(self, outputs: Tensor, labels: Tensor, batch: Batch) -> Code:
        """Each word's depth is sent alone, as one of the n that its sentence allows."""
        return level_code(*_depths(Output(outputs, labels, batch)))

    def calibrated_bits(self, dev: Sequence[Output], test: Sequence[Output]) -> float:
        return calibrated_integer_bits(*(Integers.joined([*map(_depths, x)]) for x in (dev, test)))

    def prior(self, labels: Tensor, lengths: Tensor, size: int) -> Tensor:
        return level_prior_bits(labels, lengths.repeat_interleave(lengths))

    def make_metrics(self) -> MetricCollection:
        return depth_metrics()

    def predict(
        self, outputs: Tensor, labels: Tensor, batch: Batch, metrics: MetricCollection
    ) -> dict[str, Tensor]:
        depths = outputs.square().sum(-1)
        score_depths(depths, labels, batch, metrics)
        return {"depth": depths}


def _depths(own: Output) -> Integers:
    n = own.batch["lengths"].repeat_interleave(own.batch["lengths"]).to(own.values.device)
    return Integers(own.values.square().sum(-1), own.labels, n)


def distance_metrics() -> MetricCollection:
    metrics = {"uuas": Ratio(), "uuas_per_sentence": Ratio(), "spearman": SpearmanByLength()}
    return MetricCollection(dict(metrics), compute_groups=False)


def depth_metrics() -> MetricCollection:
    metrics = {"spearman": SpearmanByLength(), "root_accuracy": Ratio()}
    return MetricCollection(dict(metrics), compute_groups=False)


def score_distances(
    predicted: Tensor, gold: Tensor, pad: Padding, batch: Batch, metrics: MetricCollection
) -> dict[str, Tensor]:
    """Update `distance_metrics` with one block, [sentences, n, n]. Returns both trees' links."""
    content = pad.real & ~batch["punctuation"][pad.words]
    links = spanning_trees(predicted, content)
    gold_edges = (gold == 1) & content.unsqueeze(-1) & content.unsqueeze(-2)
    correct = correct_edges(links, gold).sum(-1)
    metrics["uuas"].update(pad.ids, correct, gold_edges.sum((1, 2)) // 2)

    all_links = spanning_trees(predicted, pad.real)
    edges = pad.real.sum(-1).double() - 1
    shares = torch.where(edges > 0, correct_edges(all_links, gold).sum(-1) / edges, 1)
    metrics["uuas_per_sentence"].update(pad.ids, shares, torch.ones_like(shares))

    correlations = rank_correlations(predicted, gold, pad.lengths)
    metrics["spearman"].update(pad.ids, correlations, pad.lengths)
    return {"link": links[pad.real], "link_with_punctuation": all_links[pad.real]}


def score_depths(predicted: Tensor, gold: Tensor, batch: Batch, metrics: MetricCollection) -> None:
    """Update `depth_metrics`. predicted, gold: [words]."""
    pad = padding(batch["lengths"], batch["ids"], predicted.device)
    predicted, gold = predicted[pad.words], gold[pad.words]
    content = pad.real & ~batch["punctuation"][pad.words]
    shallowest = predicted.masked_fill(~content, torch.inf).argmin(-1, keepdim=True)
    scored = content.any(-1)
    is_root = gold.gather(-1, shallowest).squeeze(-1) == 0
    metrics["root_accuracy"].update(pad.ids, is_root & scored, scored)
    correlations = rank_correlations(predicted, gold, pad.lengths)
    metrics["spearman"].update(pad.ids, correlations, pad.lengths)
