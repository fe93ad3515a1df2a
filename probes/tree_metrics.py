"""Scores for predicted trees and depths. Sentences come padded to n words."""

import numpy as np
import torch
from scipy.stats import rankdata
from torch import Tensor
from torchmetrics import Metric

SPEARMAN_LENGTHS = range(5, 51)


def correct_edges(links: Tensor, gold_distances: Tensor) -> Tensor:
    """Which links, as `spanning_trees` gives them, are gold edges: [sentences, n], boolean."""
    distance = gold_distances.gather(-1, links.clamp(min=0).unsqueeze(-1)).squeeze(-1)
    return (links >= 0) & (distance == 1)


def rank_correlations(predicted: Tensor, gold: Tensor) -> Tensor:
    """Spearman's rho along the last axis, with ties averaged. It is 0 for a constant row."""
    ranks = [rankdata(values.cpu().numpy(), axis=-1) for values in (predicted, gold)]
    x, y = (rank - rank.mean(-1, keepdims=True) for rank in ranks)
    scale = np.sqrt((x * x).sum(-1) * (y * y).sum(-1))
    return torch.as_tensor((x * y).sum(-1) / np.where(scale, scale, 1), device=predicted.device)


class Share(Metric):
    """Hits over chances, pooled over the corpus: UUAS, root accuracy, or a mean of sentences."""

    full_state_update = False
    hits: Tensor
    chances: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("hits", "chances"):
            self.add_state(name, torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, hits: Tensor, chances: Tensor) -> None:
        """Both are [sentences]."""
        self.hits += hits.sum()
        self.chances += chances.sum()

    def compute(self) -> Tensor:
        return self.hits / self.chances


class SpearmanByLength(Metric):
    """Rank correlations averaged within each sentence length, then over lengths 5 to 50."""

    full_state_update = False
    totals: Tensor
    counts: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("totals", "counts"):
            zeros = torch.zeros(SPEARMAN_LENGTHS.stop, dtype=torch.float64)
            self.add_state(name, zeros, dist_reduce_fx="sum")

    def update(self, predicted: Tensor, gold: Tensor, lengths: Tensor) -> None:
        """predicted, gold: distances [sentences, n, n] or depths [sentences, n]."""
        for length in set(lengths.tolist()).intersection(SPEARMAN_LENGTHS):
            chosen = (lengths == length, *[slice(length)] * (predicted.ndim - 1))
            correlations = rank_correlations(predicted[chosen], gold[chosen])
            self.totals[length] += correlations.sum()
            self.counts[length] += correlations.numel()

    def compute(self) -> Tensor:
        return (self.totals / self.counts).nanmean()
