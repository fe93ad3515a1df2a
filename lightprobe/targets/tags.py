"""Classes of words or phrases in context, which a look-up of the form alone can guess at."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torchmetrics import MetricCollection

from datamodules.base import ProbeDataModule
from datamodules.vectors.examples import NO_TARGET
from lightprobe.outcome import Baseline
from lightprobe.targets.base import Data
from lightprobe.targets.classes import Classes, commonest
from probes.metrics.summed import Ratio


class Tags(Classes[Data]):
    def baselines(self, data: Data, head: int, split: str) -> list[Baseline]:
        test, guesses = data.real_labels(split, head), looked_up(data, head, split)
        right = float((guesses == test)[test != NO_TARGET].mean())
        return [
            *super().baselines(data, head, split),
            Baseline("most_frequent_tag", "accuracy", right),
        ]

    def breakdown(
        self, data: Data, split: str, predicted: Mapping[str, Tensor]
    ) -> MetricCollection | None:
        """Accuracy on the test forms that training held, and on the others."""
        known, test = set(data.forms("train")), data.splits[split]
        seen = torch.tensor([form in known for form in data.forms(split)])
        gold = torch.from_numpy(data.real_labels(split))
        of_examples = np.arange(len(test)) if test.groups is None else test.groups
        groups, right = (
            torch.from_numpy(of_examples.repeat(test.lengths)),
            predicted["label"] == gold,
        )
        metrics = {"accuracy_seen": Ratio(), "accuracy_unseen": Ratio()}
        for metric, chosen in zip(metrics.values(), (seen, ~seen), strict=True):
            metric.update(groups, right & chosen, (gold != NO_TARGET) & chosen)
        return MetricCollection(dict(metrics), compute_groups=False)


def looked_up(data: ProbeDataModule, head: int, split: str) -> np.ndarray:
    """[items]: each form's commonest training label, or the commonest of all for an unseen form."""
    train = data.real_labels("train", head)
    seen: dict[str, Counter[int]] = defaultdict(Counter)
    for form, label in zip(data.forms("train"), train.tolist(), strict=True):
        if label != NO_TARGET:
            seen[form][label] += 1
    best = {form: max(sorted(counts), key=counts.__getitem__) for form, counts in seen.items()}
    fallback = commonest(train[train != NO_TARGET])
    return np.array([best.get(form, fallback) for form in data.forms(split)])
