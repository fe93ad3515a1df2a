"""Test metrics that remember which example gave what, so that examples can be resampled."""

from abc import abstractmethod
from collections.abc import Mapping

import numpy as np
import torch
from scipy import sparse
from scipy.stats import rankdata
from torch import Tensor
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities import dim_zero_cat

Scores = np.ndarray | dict[str, np.ndarray]


class SummedMetric(Metric):
    """A score that depends on the test set only through sums over its groups.

    A group is what the bootstrap draws: a sentence, or a word of a word list.
    """

    full_state_update = False

    def __init__(self, *fields: str) -> None:
        # A probe runs in one process, also inside another model's distributed training.
        super().__init__(sync_on_compute=False)
        self.fields = ("groups", *fields)
        for name in self.fields:
            self.add_state(name, [], dist_reduce_fx="cat")

    def update(self, *values: Tensor) -> None:
        """The group of each item, then the metric's own fields. All are [items]."""
        for name, value in zip(self.fields, values, strict=True):
            getattr(self, name).append(value.cpu())

    @abstractmethod
    def terms(self, *fields: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        """Which sums each item adds to, and how much, both [k, items]; and how many sums exist."""

    @abstractmethod
    def score(self, sums: np.ndarray) -> Scores:
        """[samples, sums] to [samples], or to several by name. Sample 0 is the whole test set."""

    def joined(self, name: str) -> np.ndarray:
        """One field of all the updates, [items]."""
        return dim_zero_cat(getattr(self, name)).numpy()

    def units(self, group_count: int) -> int:
        """How many independent groups the score rests on, which bounds a small set's certainty."""
        return group_count

    def table(self, group_count: int | None = None) -> sparse.sparray:
        """[groups, sums]."""
        groups, *fields = map(self.joined, self.fields)
        columns, values, width = self.terms(*fields)
        rows, columns, values = (
            part.ravel() for part in np.broadcast_arrays(groups, columns, values)
        )
        shape = (group_count or groups.max(initial=0) + 1, width)
        return sparse.csr_array((values.astype(float), (rows, columns)), shape=shape)

    def compute(self) -> Tensor | dict[str, Tensor]:
        with np.errstate(all="ignore"):
            scores = self.score(self.table().sum(0)[np.newaxis])
        if isinstance(scores, dict):
            return {name: torch.tensor(score[0]) for name, score in scores.items()}
        return torch.tensor(scores[0])


def class_units(groups: np.ndarray, labels: np.ndarray) -> int:
    """The groups of a balanced test that is as sure of a mean over classes. Both are [items].

    However large the commonest class is, such a score is no surer than the others allow.
    With one class it is 0.
    """
    stride = int(groups.max(initial=0)) + 1
    pairs = np.unique(labels.astype(np.int64) * stride + groups)
    _, sizes = np.unique(pairs // stride, return_counts=True)
    if len(sizes) < 2:
        return 0
    return min(2 * int(sizes.sum() - sizes.max()), round(len(sizes) ** 2 / (1 / sizes).sum()))


class Ratio(SummedMetric):
    """One sum over another: accuracy, UUAS, or the mean of an error."""

    def __init__(self) -> None:
        super().__init__("amounts", "chances")

    def units(self, group_count: int) -> int:
        return int(np.count_nonzero(self.table(group_count).toarray()[:, 1]))

    def terms(self, *fields: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        return np.array([[0], [1]]), np.stack(fields), 2

    def score(self, sums: np.ndarray) -> Scores:
        return sums[:, 0] / sums[:, 1]


class RSquared(SummedMetric):
    """One less the squared error over that of the test's own mean. NaN for constant targets."""

    def __init__(self) -> None:
        super().__init__("predicted", "gold")

    def terms(self, *fields: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        predicted, gold = (field.astype(float) for field in fields)
        centred = gold - np.median(gold)  # Squares of years would drown their variance.
        values = np.stack([np.ones_like(gold), centred, centred**2, (predicted - gold) ** 2])
        return np.arange(4)[:, np.newaxis], values, 4

    def score(self, sums: np.ndarray) -> Scores:
        count, total, squares, errors = sums.T
        spread = squares - total**2 / count
        # A draw of equal targets leaves rounding error, not zero.
        return np.where(spread > 1e-10 * squares, 1 - errors / spread, np.nan)


class WeightedF1(SummedMetric):
    """Each class's F1, weighted by how often the class is the right answer."""

    def __init__(self) -> None:
        super().__init__("predicted", "gold")

    def terms(self, *fields: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        classes, (predicted, gold) = np.unique(np.stack(fields), return_inverse=True)
        columns = np.stack([3 * gold, 3 * predicted + 1, 3 * gold + 2])
        values = np.stack(np.broadcast_arrays(predicted == gold, True, True))
        return columns, values, 3 * len(classes)

    def score(self, sums: np.ndarray) -> Scores:
        f1, support = self.by_class(sums)
        return (f1 * support).sum(1) / support.sum(1)

    def by_class(self, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each class's F1, and how often it is the right answer. Both are [samples, classes]."""
        right, answered, support = sums[:, 0::3], sums[:, 1::3], sums[:, 2::3]
        return np.nan_to_num(2 * right / (answered + support)), support


class MacroF1(WeightedF1):
    """The plain mean of F1 over the classes that are ever the right answer."""

    def units(self, group_count: int) -> int:
        units = class_units(self.joined("groups"), self.joined("gold"))
        return min(group_count, units or group_count)

    def score(self, sums: np.ndarray) -> Scores:
        # A draw that misses a rare class, which tends to score low, must not gain by that.
        f1, support = self.by_class(sums)
        present = support[0] > 0
        return np.where(support > 0, f1, f1[0])[:, present].sum(1) / present.sum()


class BinaryScores(SummedMetric):
    """Accuracy, F1, average precision and both error rates. A positive logit answers yes."""

    def __init__(self) -> None:
        super().__init__("logits", "truths", "weights")

    def terms(self, *fields: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        logits, truths, weights = fields
        # Precision matters only at a positive's logit, so those and zero cut the logits into bins.
        above_zero = np.finfo(logits.dtype).tiny
        cuts = np.unique(np.append(logits[truths], above_zero))
        self._bins_answering_yes = len(cuts) - cuts.searchsorted(above_zero)
        from_highest = len(cuts) - cuts.searchsorted(logits, side="right")
        return 2 * from_highest + truths, weights, 2 * len(cuts) + 2

    def score(self, sums: np.ndarray) -> Scores:
        negatives, positives, yes = sums[:, 0::2], sums[:, 1::2], self._bins_answering_yes
        precision = np.nan_to_num(positives.cumsum(1) / (positives + negatives).cumsum(1))
        right = np.stack([negatives[:, yes:].sum(1), positives[:, :yes].sum(1)])
        support = np.stack([negatives.sum(1), positives.sum(1)])
        wrong = support.sum(0) - right.sum(0)
        f1 = np.nan_to_num(2 * right / (2 * right + wrong))
        return {
            "f1_positive": f1[1],
            "average_precision": (precision * positives).sum(1) / support[1],
            "f1_weighted": (f1 * support).sum(0) / support.sum(0),
            "f1_macro": f1.mean(0),
            "accuracy": right.sum(0) / support.sum(0),
            "recall": right[1] / support[1],
            "false_positive_rate": 1 - right[0] / support[0],
        }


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
        ours, theirs = rankdata(values, axis=-1).astype(float) - (length + 1) / 2
        scale = np.sqrt((ours * ours).sum(-1) * (theirs * theirs).sum(-1))
        rho = (ours * theirs).sum(-1) / np.where(scale, scale, 1)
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


def collect(metrics: Mapping[str, Metric]) -> MetricCollection:
    """In the order given, where `MetricCollection` would sort them. Each is updated by itself."""
    collection = MetricCollection({}, compute_groups=False)
    for name, metric in metrics.items():
        collection.add_metrics({name: metric})
    return collection


def scores_of(metrics: MetricCollection) -> dict[str, float]:
    """A metric with nothing to score, such as Spearman on short sentences, is left out."""
    return {name: float(value) for name, value in metrics.compute().items() if not value.isnan()}
