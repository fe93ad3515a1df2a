"""How well scores rank the positives above the negatives."""

import numpy as np
from scipy import sparse
from torch import Tensor

from probes.metrics.summed import Scores, SummedMetric, class_units


def best_f1_threshold(logits: Tensor, truths: Tensor, weights: Tensor) -> float:
    """The finite logit from which on yes gives the positives' best F1. All are [items]."""
    from sklearn.metrics import precision_recall_curve  # Slow to import.

    precision, recall, cuts = precision_recall_curve(truths, logits, sample_weight=weights)
    f1 = 2 * precision * recall / np.maximum(precision + recall, np.finfo(float).tiny)
    return float(cuts[f1[:-1].argmax()])


class Auroc(SummedMetric):
    """The chance that a positive outscores a negative, a tie counting half.

    `scores` are [items, classes], and an item is a positive of the class that its label names, if
    any. The mean is over the classes that have both positives and negatives.
    """

    def __init__(self) -> None:
        super().__init__("scores", "labels", "weights")

    def units(self, group_count: int) -> int:
        return min(group_count, class_units(self.joined("groups"), self.joined("labels")))

    def terms(self, *fields: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        scores, labels, weights = fields
        columns, width = np.empty(scores.T.shape, np.int32), 0
        self._classes: list[tuple[slice, np.ndarray]] = []
        for label, class_scores in enumerate(scores.T):
            truths = labels == label
            steps, tied = _steps(class_scores, truths)
            columns[label] = width + 2 * steps + truths
            self._classes.append((slice(width, width := width + 2 * len(tied)), tied))
        return columns, np.where(np.isnan(scores.T), np.nan, weights), width

    def table(self, group_count: int | None = None) -> sparse.csc_array:
        # The sums far outnumber the groups, so a product is quicker one sum at a time.
        return super().table(group_count).tocsc()

    def score(self, sums: np.ndarray) -> Scores:
        total, classes = np.zeros((2, len(sums)))
        for columns, tied in self._classes:
            negatives, positives = sums[:, columns][:, 0::2], sums[:, columns][:, 1::2]
            ties = (positives[:, tied] * negatives[:, tied]).sum(1)
            wins = np.einsum("ij,ij->i", positives, negatives.cumsum(1)) - ties / 2
            pairs = positives.sum(1) * negatives.sum(1)
            total += np.where(pairs > 0, wins / pairs, 0)
            classes += pairs > 0
        return total / classes


def _steps(scores: np.ndarray, truths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each item's step of the ROC curve from the lowest score, [items], and which tie, [steps].

    A step is a run of negatives and the run of positives above it, or one score that both hold.
    The order within a run changes nothing, so a good probe has few steps.
    """
    # Only the positives are sorted. Each of their scores is a place, and so is each gap between.
    cuts = np.unique(scores[truths])
    below = cuts.searchsorted(scores)
    places = 2 * below + (np.append(cuts, np.nan)[below] == scores)
    taken = np.bincount(places) > 0
    ranks = (taken.cumsum() - 1)[places]
    negative, positive = np.zeros((2, taken.sum()), bool)
    negative[ranks[~truths]] = positive[ranks[truths]] = True
    tied, starts = negative & positive, np.ones_like(positive)
    starts[1:] = (positive[:-1] & negative[1:]) | tied[:-1] | tied[1:]
    return (starts.cumsum() - 1)[ranks], tied[starts]
