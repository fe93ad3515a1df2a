"""Scores for predicted trees and depths. Sentences come padded to n words."""

import numpy as np
import torch
from scipy.stats import rankdata
from torch import Tensor

from probes.metrics.summed import Scores, SummedMetric

SPEARMAN_LENGTHS = range(5, 51)


def correct_edges(links: Tensor, gold_distances: Tensor) -> Tensor:
    """Which links, as `spanning_trees` gives them, are gold edges: [sentences, n], boolean."""
    distance = gold_distances.gather(-1, links.clamp(min=0).unsqueeze(-1)).squeeze(-1)
    return (links >= 0) & (distance == 1)


def rank_correlations(predicted: Tensor, gold: Tensor, lengths: Tensor) -> Tensor:
    """[sentences]: Spearman's rho with ties averaged, or 0 for a length that is not scored.

    predicted, gold: depths [sentences, n], or distances [sentences, n, n], whose rows are averaged.
    """
    both = torch.stack([predicted, gold]).cpu().numpy()
    correlations, sizes = np.zeros(len(lengths)), lengths.numpy()
    for length in set(sizes.tolist()).intersection(SPEARMAN_LENGTHS):
        words = (slice(length),) * (predicted.ndim - 1)
        values = both[:, sizes == length, *words]
        x, y = rankdata(values, axis=-1).astype(float) - (length + 1) / 2
        scale = np.sqrt((x * x).sum(-1) * (y * y).sum(-1))
        rho = (x * y).sum(-1) / np.where(scale, scale, 1)
        correlations[sizes == length] = rho.reshape(len(rho), -1).mean(1)
    return torch.from_numpy(correlations)


class SpearmanByLength(SummedMetric):
    """Sentences' correlations averaged within each length, then over lengths 5 to 50."""

    def __init__(self) -> None:
        super().__init__("correlations", "lengths")

    def terms(self, *fields: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        correlations, lengths = fields
        scored = np.isin(lengths, SPEARMAN_LENGTHS)
        columns = 2 * lengths * scored + np.array([[0], [1]])
        return columns, np.stack([correlations * scored, scored]), 2 * SPEARMAN_LENGTHS.stop

    def score(self, sums: np.ndarray) -> Scores:
        totals, counts = sums[:, 0::2], sums[:, 1::2]
        return np.nan_to_num(totals / counts).sum(1) / (counts > 0).sum(1)
