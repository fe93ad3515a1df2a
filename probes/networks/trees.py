"""From a structural probe's outputs to distances and trees. Sentences are padded to n words."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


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


def squared_distances(points: Tensor) -> Tensor:
    """[..., n, rank] to [..., n, n], from the Gram matrix: no [n, n, rank] tensor is built."""
    with torch.autocast(points.device.type, enabled=False):
        # Moving the origin to a word changes no distance, and keeps large norms from cancelling.
        points = points - points[..., :1, :].detach()
        gram = points @ points.mT
    norms = gram.diagonal(dim1=-2, dim2=-1)
    return torch.add(norms.unsqueeze(-1) + norms.unsqueeze(-2), gram, alpha=-2)


def spanning_trees(distances: Tensor, included: Tensor, first: Tensor | None = None) -> Tensor:
    """Minimum spanning trees over the included words, by Prim's algorithm on all sentences at once.

    distances: [sentences, n, n]. included: [sentences, n], boolean.
    Returns [sentences, n]: the neighbour that joined each word to the tree, and -1 for the first
    word and for those left out. That is `first` [sentences], or else the first included word.
    """
    sentences = torch.arange(len(distances), device=distances.device)
    links = torch.full_like(included, -1, dtype=torch.long)
    costs = torch.full_like(included, torch.inf, dtype=distances.dtype)
    outside = included.clone()
    newest = included.byte().argmax(-1) if first is None else first
    for _ in range(included.shape[1] - 1):
        outside[sentences, newest] = False
        offered = distances[sentences, newest]
        closer = outside & (offered < costs)
        costs = torch.where(closer, offered, costs)
        links = torch.where(closer, newest.unsqueeze(-1), links)
        newest = costs.masked_fill(~outside, torch.inf).argmin(-1)
    return links


def best_trees(outputs: Tensor, pad: Padding, rank: int, root: int) -> tuple[Tensor, Tensor]:
    """The head and the relation of each word of `pad`'s sentences, both [their words].

    outputs: [words, rank + relations]. Each sentence has one root, which alone has that relation.
    """
    logits = outputs[:, rank:]
    roots = padded_odds(root_odds(logits, root), pad).argmax(-1)
    distances = squared_distances(outputs[:, :rank][pad.words])
    heads = spanning_trees(distances, pad.real, roots)[pad.real]
    others = without_column(logits, root).argmax(-1)[pad.words][pad.real]
    return heads, torch.where(heads < 0, root, others + (others >= root))


def root_odds(logits: Tensor, root: int) -> Tensor:
    """[words, relations] to [words]. A bare logit would not compare between words."""
    return logits[:, root] - without_column(logits, root).logsumexp(-1)


def padded_odds(odds: Tensor, pad: Padding) -> Tensor:
    return odds[pad.words].masked_fill(~pad.real, -torch.inf)


def without_column(values: Tensor, column: int) -> Tensor:
    return torch.cat([values[..., :column], values[..., column + 1 :]], -1)
