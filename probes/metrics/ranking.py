"""How well scores rank the positives above the negatives."""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional

from probes.metrics.summed import Scores, SummedMetric, class_units


def log_odds(logits: Tensor) -> Tensor:
    """[words, classes]: each class against the rest, in nats and float64.

    These keep their order where probabilities would round to 0 or 1.
    """
    padded = functional.pad(logits.double(), (1, 1), value=-math.inf)
    before = padded.logcumsumexp(-1)[:, :-2]
    after = padded.flip(-1).logcumsumexp(-1).flip(-1)[:, 2:]
    return logits - torch.logaddexp(before, after)


class Threshold(NamedTuple):
    """A score strictly above `log_odds` answers yes."""

    log_odds: float
    negatives: int
    """How many negatives set it."""


def threshold_at(negatives: Tensor, rate: float, *, in_sample: bool = False) -> Threshold | None:
    """The lowest threshold that a new negative exceeds with a chance of at most `rate`.

    `negatives` are the scores, [n], of rows that the probe did not train on. A new one is as likely
    to fall in any of the n + 1 gaps between them, so this is the k-th highest, with
    k = floor(rate x (n + 1)). Where k is 0 there is none. With `in_sample`, the rate holds only
    for these very negatives, and there always is one.
    """
    count = len(negatives)
    # Not floor(rate * gaps), which rounding can put off by one.
    ranks = np.arange(1, count + 1)
    shares = (ranks - 1) / max(count, 1) if in_sample else ranks / (count + 1)
    rank = int(np.count_nonzero(shares <= rate))
    return Threshold(float(negatives.kthvalue(count + 1 - rank).values), count) if rank else None


def describe_shortfall(negatives: int, rate: float) -> str:
    """Why `threshold_at` gave none, and the rate that this many negatives do allow."""
    if not rate:
        reason = "No threshold can promise a false-positive rate of 0."
    else:
        needed = math.ceil(round(1 / rate, 9)) - 1
        reason = (
            f"A false-positive rate of {rate:g} takes {needed:,} negatives that the probe did not "
            f"train on, and there are {negatives:,}."
        )
    if not negatives:
        return reason
    # Rounded up to two digits, so that it can be typed back in.
    scale = 10 ** (len(str(negatives)) + 1)
    lowest = -(-scale // (negatives + 1)) / scale
    return f"{reason} The lowest rate that {negatives:,} allow is {lowest:g}."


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
