"""Tags of words that together may mark spans, such as named entities."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torchmetrics import MetricCollection

from datamodules.treebanks.annotations import UNLABELLED, marks_spans, spans_of
from datamodules.treebanks.sentences import TaggingDataModule
from lightprobe.outcome import Baseline
from lightprobe.targets.tags import Tags, looked_up
from probes.metrics.summed import Ratio


class SpanTags(Tags[TaggingDataModule]):
    """Where the classes are BIO tags, whole spans are scored too, and their F1 leads."""

    def best_headline(self, classes: Sequence[str]) -> str:
        return "span_f1" if marks_spans(classes) else super().best_headline(classes)

    def baselines(self, data: TaggingDataModule, head: int, split: str) -> list[Baseline]:
        found = super().baselines(data, head, split)
        if marks_spans(data.classes):
            right, answered, gold = _counts(data, split, looked_up(data, head, split)).sum(1)
            f1 = 2 * right / max(answered + gold, 1)
            found.append(Baseline("most_frequent_tag_f1", "span_f1", float(f1)))
        return found

    def breakdown(
        self, data: TaggingDataModule, split: str, predicted: Mapping[str, Tensor]
    ) -> MetricCollection | None:
        metrics = super().breakdown(data, split, predicted)
        if metrics is not None and marks_spans(data.classes):
            right, answered, gold = torch.from_numpy(
                _counts(data, split, predicted["label"].numpy())
            )
            for name, chances in {
                "span_f1": (answered + gold) / 2,
                "span_precision": answered,
                "span_recall": gold,
            }.items():
                (metric := Ratio()).update(torch.arange(len(right)), right, chances)
                metrics.add_metrics({name: metric})
        return metrics


def _counts(data: TaggingDataModule, split: str, labels: np.ndarray) -> np.ndarray:
    """[3, sentences] from [words]: the spans that are right, answered and gold.

    Gold spans come from the tags' names, so that one of a type which training lacks is a miss.
    """
    names, answers, counts = data.names[split], labels.tolist(), []
    for start, stop in data.splits[split].ranges.tolist():
        scored = [word for word in range(start, stop) if names[word] != UNLABELLED]
        gold = spans_of([names[word] for word in scored])
        answered = spans_of([data.classes[answers[word]] for word in scored])
        counts.append((len(gold & answered), len(answered), len(gold)))
    return np.array(counts).T
