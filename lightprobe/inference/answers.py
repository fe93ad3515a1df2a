"""What a probe's outputs stand for: classes, quantities, yes or no, or a tree."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from probes.networks.trees import best_trees, padding, spanning_trees, squared_distances

Answer = Literal["class", "quantity", "yes_or_no", "edges", "depth", "parse"]
Attachment = tuple[int, str]
"""A word's head and its relation. As in CoNLL-U, words count from 1 and the root's head is 0."""


def _parse(outputs: Tensor, classes: Sequence[str]) -> list[Attachment]:
    from datamodules.treebanks.sentences import ROOT

    pad = padding(torch.tensor([len(outputs)]), torch.tensor([0]), outputs.device)
    rank = outputs.shape[-1] - len(classes)
    return attachments(*best_trees(outputs, pad, rank, classes.index(ROOT)), classes)


def attachments(heads: Tensor, relations: Tensor, classes: Sequence[str]) -> list[Attachment]:
    """From a probe's answers for one sentence, both [words]."""
    pairs = zip(heads.tolist(), relations.tolist(), strict=True)
    return [(head + 1, classes[relation]) for head, relation in pairs]


def _edges(outputs: Tensor, _: Sequence[str]) -> list[tuple[int, int]]:
    distances = squared_distances(outputs[None])
    return edges_of(spanning_trees(distances, torch.ones(1, len(outputs)).bool())[0].tolist())


def edges_of(links: Sequence[int]) -> list[tuple[int, int]]:
    """Each word's link to another, or -1, as sorted pairs of positions."""
    return sorted((min(a, b), max(a, b)) for a, b in enumerate(links) if b >= 0)


DECODERS: dict[Answer, Callable[[Tensor, Sequence[str]], Sequence[object]]] = {
    "class": lambda outputs, classes: [classes[index] for index in outputs.argmax(-1)],
    "quantity": lambda outputs, _: outputs.squeeze(-1).tolist(),
    "yes_or_no": lambda outputs, _: (outputs.squeeze(-1) > 0).tolist(),
    "edges": _edges,
    "depth": lambda outputs, _: outputs.square().sum(-1).tolist(),
    "parse": _parse,
}
"""From the outputs [words, size] for one text, and the classes."""
