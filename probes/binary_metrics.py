"""Scores for yes-or-no answers. torchmetrics' own take no weights, which sampled negatives need."""

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat


class BinaryScores(Metric):
    """Accuracy, three kinds of F1 and average precision. A positive logit answers yes."""

    full_state_update = False
    logits: list[Tensor]
    truths: list[Tensor]

    def __init__(self, negative_weight: float = 1) -> None:
        super().__init__()
        self.negative_weight = negative_weight
        self.add_state("logits", [], dist_reduce_fx="cat")
        self.add_state("truths", [], dist_reduce_fx="cat")

    def update(self, logits: Tensor, truths: Tensor) -> None:
        """logits: [examples]. truths: [examples], boolean."""
        self.logits.append(logits)
        self.truths.append(truths)

    def compute(self) -> dict[str, Tensor]:
        logits, truths = dim_zero_cat(self.logits), dim_zero_cat(self.truths)
        thresholds, rank = logits.unique(return_inverse=True)
        # The weight of each class at each distinct logit, highest first.
        positives = rank[truths].bincount(minlength=len(thresholds)).flip(0).double()
        negatives = rank[~truths].bincount(minlength=len(thresholds)).flip(0).double()
        negatives *= self.negative_weight
        precision = positives.cumsum(0) / (positives + negatives).cumsum(0)

        yes = thresholds.flip(0) > 0
        right = torch.stack([negatives[~yes].sum(), positives[yes].sum()])
        support = torch.stack([negatives.sum(), positives.sum()])
        wrong = support.sum() - right.sum()
        f1 = (2 * right / (2 * right + wrong)).nan_to_num()
        return {
            "f1_positive": f1[1],
            "average_precision": (precision * positives).sum() / support[1],
            "f1_weighted": (f1 * support).sum() / support.sum(),
            "f1_macro": f1.mean(),
            "accuracy": right.sum() / support.sum(),
        }
