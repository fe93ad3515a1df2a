"""Distances between vectors, and the trees that they imply. Sentences come padded to n words."""

import torch
from torch import Tensor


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
