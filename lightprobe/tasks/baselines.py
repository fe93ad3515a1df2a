"""Guesses that need no vectors, and what they score."""

from collections import Counter, defaultdict

import numpy as np
import torch
from torchmetrics import MetricCollection

from datamodules.base import ProbeDataModule
from datamodules.vectors.examples import NO_TARGET
from lightprobe.outcome import Baseline
from lightprobe.tasks.base import real_labels
from probes.metrics.summed import Ratio, WeightedF1


def commonest(labels: np.ndarray) -> int:
    """Classes are numbered in sorted order, so a tie goes to the first in the alphabet."""
    values, counts = np.unique(labels, return_counts=True)
    return int(values[counts.argmax()])


def majority(data: ProbeDataModule, split: str, head: int = 0) -> Baseline:
    train, test = (real_labels(data, name, head) for name in ("train", split))
    guess = commonest(train[(train != NO_TARGET) & (train < len(data.classes))])
    return Baseline("majority", "accuracy", float((test[test != NO_TARGET] == guess).mean()))


def most_frequent_tag(data: ProbeDataModule, split: str) -> Baseline:
    """Each form's commonest training label, and the commonest of all for an unseen form."""
    train, test = real_labels(data, "train"), real_labels(data, split)
    seen: dict[str, Counter[int]] = defaultdict(Counter)
    for form, label in zip(data.forms("train"), train.tolist(), strict=True):
        if label != NO_TARGET:
            seen[form][label] += 1
    best = {form: max(sorted(counts), key=counts.__getitem__) for form, counts in seen.items()}
    fallback = commonest(train[train != NO_TARGET])
    guesses = np.array([best.get(form, fallback) for form in data.forms(split)])
    return Baseline(
        "most_frequent_tag", "accuracy", float((guesses == test)[test != NO_TARGET].mean())
    )


def constant_numbers(train: np.ndarray, test: np.ndarray, whole: bool = True) -> list[Baseline]:
    """Always the mean, for the squared error, and always the commonest number, for F1."""
    mean = Baseline("mean", "mse", float(np.square(test - train.mean(dtype=float)).mean()))
    if not whole:
        return [mean]
    f1, gold = MetricCollection({"f1": WeightedF1()}), torch.from_numpy(test).long()
    f1.update(torch.zeros_like(gold), torch.full_like(gold, commonest(train)), gold)
    return [mean, Baseline("constant", "f1_weighted", float(f1.compute()["f1"]))]


def constant_answers(positive_share: float) -> list[Baseline]:
    """For a yes-or-no question whose answer is yes in this share of the test."""
    yes, no = positive_share, 1 - positive_share
    return [
        Baseline("always_yes", "f1_positive", 2 * yes / (1 + yes)),
        Baseline("chance", "average_precision", yes),
        Baseline("always_no", "f1_weighted", no * 2 * no / (1 + no)),
        Baseline("coin", "f1_macro", yes / (2 * yes + 1) + no / (2 * no + 1)),
        Baseline("majority", "accuracy", max(yes, no)),
    ]


def seen_and_unseen(data: ProbeDataModule, split: str, predicted: torch.Tensor) -> MetricCollection:
    """Accuracy on the test forms that training held, and on the others."""
    known, test = set(data.forms("train")), data.splits[split]
    seen = torch.tensor([form in known for form in data.forms(split)])
    gold = torch.from_numpy(real_labels(data, split))
    of_examples = np.arange(len(test)) if test.groups is None else test.groups
    groups = torch.from_numpy(of_examples.repeat(test.lengths))
    metrics = {"accuracy_seen": Ratio(), "accuracy_unseen": Ratio()}
    for metric, chosen in zip(metrics.values(), (seen, ~seen), strict=True):
        metric.update(groups, (predicted == gold) & chosen, (gold != NO_TARGET) & chosen)
    return MetricCollection(dict(metrics), compute_groups=False)
