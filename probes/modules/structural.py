"""The structural probes of Hewitt and Manning (2019).

Networks map [words, dim] to [words, rank]. Labels are each word's depth, the root's being 0.
A batch also holds `punctuation` [words] and, for the distance probe, `distances`: gold tree
distances as blocks [sentences, n, n] that cover the sentences in order. Each block is padded only
to its own longest sentence.

The distance loss and the sum over trees are plain torch. Compiled loops make a fit of rank 64 only
about 1.3 times as fast, which does not pay for a compiler and a second copy of each.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torchmetrics import MetricCollection

from probes.batches import Batch, Code, Losses, Output
from probes.codes import (
    LevelTargets,
    TreeBlock,
    calibrated_level_bits,
    calibrated_tree_bits,
    level_code,
    level_prior_bits,
    tree_log_probabilities,
    uniform_tree_bits,
    with_uniform,
)
from probes.metrics.summed import Ratio, SpearmanByLength, collect, correct_edges, rank_correlations
from probes.modules.bank import Predictions, ProbeBank
from probes.networks.trees import Padding, padding, spanning_trees, squared_distances


class DistanceProbe(ProbeBank):
    """Squared distances between projected words should match their distances in the tree.

    Networks map [words, dim] to [words, rank], as `projection` does. A sentence's loss is its
    summed absolute error over n squared, for n words.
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

    def predict(self, outputs: Tensor, batch: Batch) -> Predictions:
        parts = []
        for pad in paddings(batch):
            distances = squared_distances(outputs[pad.words])
            trees = (spanning_trees(distances, words) for words in (_content(pad, batch), pad.real))
            parts.append(_named_links(pad, *trees))
        return _joined(parts)

    def score(self, member: int, output: Output, metrics: MetricCollection) -> Predictions:
        outputs, _, batch = output
        return _joined(
            [
                score_distances(squared_distances(outputs[pad.words]), gold, pad, batch, metrics)
                for gold, pad in blocks(batch)
            ]
        )


class DepthProbe(ProbeBank):
    """The squared norm of a projected word should match its depth in the tree.

    Networks map [words, dim] to [words, rank], as `projection` does. A sentence's loss is its
    summed absolute error over its n words.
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
        return calibrated_level_bits(
            *(LevelTargets.joined([*map(_depths, split)]) for split in (dev, test))
        )

    def prior(self, labels: Tensor, lengths: Tensor, size: int) -> Tensor:
        return level_prior_bits(labels, lengths.repeat_interleave(lengths))

    def make_metrics(self) -> MetricCollection:
        return depth_metrics()

    def predict(self, outputs: Tensor, batch: Batch) -> Predictions:
        return {"depth": outputs.square().sum(-1)}

    def score(self, member: int, output: Output, metrics: MetricCollection) -> Predictions:
        answers = self.predict(output.values, output.batch)
        score_depths(answers["depth"], output.labels, output.batch, metrics)
        return answers


def _depths(output: Output) -> LevelTargets:
    n = output.batch["lengths"].repeat_interleave(output.batch["lengths"]).to(output.values.device)
    return LevelTargets(output.values.square().sum(-1), output.labels, n)


def distance_metrics() -> MetricCollection:
    return collect({"spearman": SpearmanByLength(), "uuas": Ratio(), "uuas_per_sentence": Ratio()})


def depth_metrics() -> MetricCollection:
    return collect({"root_accuracy": Ratio(), "spearman": SpearmanByLength()})


def score_distances(
    predicted: Tensor, gold: Tensor, pad: Padding, batch: Batch, metrics: MetricCollection
) -> dict[str, Tensor]:
    """Update `distance_metrics` with one block, [sentences, n, n]. Returns both trees' links."""
    content = _content(pad, batch)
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
    return _named_links(pad, links, all_links)


def score_depths(predicted: Tensor, gold: Tensor, batch: Batch, metrics: MetricCollection) -> None:
    """Update `depth_metrics`. predicted, gold: [words]."""
    pad = padding(batch["lengths"], batch["ids"], predicted.device)
    predicted, gold = predicted[pad.words], gold[pad.words]
    content = _content(pad, batch)
    shallowest = predicted.masked_fill(~content, torch.inf).argmin(-1, keepdim=True)
    scored = content.any(-1)
    is_root = gold.gather(-1, shallowest).squeeze(-1) == 0
    metrics["root_accuracy"].update(pad.ids, is_root & scored, scored)
    correlations = rank_correlations(predicted, gold, pad.lengths)
    metrics["spearman"].update(pad.ids, correlations, pad.lengths)


def _content(pad: Padding, batch: Batch) -> Tensor:
    """[sentences, n]: which places hold a word that is not punctuation."""
    return pad.real & ~batch["punctuation"][pad.words]


def _named_links(pad: Padding, links: Tensor, all_links: Tensor) -> Predictions:
    return {"link": links[pad.real], "link_with_punctuation": all_links[pad.real]}


def _joined(parts: Sequence[Predictions]) -> Predictions:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def paddings(batch: Batch) -> Iterator[Padding]:
    """One for each block of gold distances or, in a batch without any, one for all sentences."""
    sizes = [len(gold) for gold in batch.get("distances", ())] or [len(batch["lengths"])]
    device = batch["distances"][0].device if "distances" in batch else batch["features"].device
    first_word = 0
    for lengths, ids in zip(batch["lengths"].split(sizes), batch["ids"].split(sizes), strict=True):
        yield padding(lengths, ids, device, first_word)
        first_word += int(lengths.sum())


def blocks(batch: Batch) -> Iterator[tuple[Tensor, Padding]]:
    """Each block of gold distances, with the padding of its sentences."""
    return zip(batch["distances"], paddings(batch), strict=True)


def _per_sentence(total: Tensor, batch: Batch) -> Losses:
    return Losses(total, total.new_full(total.shape, len(batch["lengths"])))


def distance_losses(outputs: Tensor, batch: Batch) -> Losses:
    """outputs: [members, words, rank]."""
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
            [block for part in split for block in tree_blocks(part.values[:, :rank], part.batch)]
            for split in (dev, test)
        )
    )


def tree_code(outputs: Tensor, batch: Batch) -> Code:
    """A tree is sent whole, with its punctuation and without its root or directions."""
    parts = [tree_log_probabilities(*block) for block in tree_blocks(outputs, batch)]
    uniform = uniform_tree_bits(batch["lengths"].to(outputs.device))
    return Code(with_uniform(torch.cat(parts, 1), uniform).sum(-1), uniform.sum())
