"""The user's own labels, classes or numbers, for texts in a table or for ready vectors."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import MetricCollection

from datamodules.tables.labelled_texts import TableDataModule
from datamodules.tables.loading import load_table
from datamodules.vectors.sources import Source
from lightprobe import registry
from lightprobe.config.schema import Config
from lightprobe.core.errors import UserError
from lightprobe.outcome import Baseline
from lightprobe.saved_probe import SavedProbe
from lightprobe.tasks.base import Predictions, Preview, TrainedTask
from lightprobe.tasks.baselines import (
    constant_numbers,
    majority,
    most_frequent_tag,
    seen_and_unseen,
)
from probes import ClassifierProbe, Levels, Member, ProbeBank, RegressionProbe
from probes.networks.layers import fixed_readout


class LabelTask(TrainedTask):
    """On an `ItemDataModule`, which has no classes when its labels are numbers."""

    def use_numbers(self) -> None:
        self.headline = "mse"
        for score in set(self.config.scores) - set(registry.ANY_LOSS):
            raise UserError(f"scores: {score} needs classes, and the labels are numbers.")

    def outputs(self, data: Any) -> int:
        return len(data.classes) or 1

    def readout(self, data: Any, source: int) -> nn.Linear | None:
        if data.classes:
            return None
        # The network works on a unit scale, so that years or prices are learned as fast as grades.
        train = torch.from_numpy(data.labels["train"])
        return fixed_readout(train.std(correction=0).view(1, 1), train.mean().view(1))

    def probe(self, members: Sequence[Member], data: Any) -> ProbeBank:
        if data.classes:
            return ClassifierProbe(members)
        train = torch.from_numpy(data.labels["train"])
        unit = float(train.std(correction=0)) or 1
        return RegressionProbe(members, Levels.spanning(train), _is_whole(data), unit)

    def baselines(self, data: Any, head: int, split: str) -> list[Baseline]:
        if data.classes:
            return [majority(data, split)]
        return constant_numbers(data.labels["train"], data.labels[split], _is_whole(data))

    def trivial_loss(self, data: Any, head: int) -> float:
        if data.classes:
            return math.log2(len(data.classes))
        return self.baselines(data, head, "test")[0].value

    def records(self, data: Any, predictions: Predictions) -> Iterator[dict[str, Any]]:
        [values] = predictions[""].values()
        for gold, value in zip(data.names["test"], values.tolist(), strict=True):
            yield {"gold": gold, "predicted": data.classes[value] if data.classes else value}

    @classmethod
    def read(cls, saved: SavedProbe, vectors: Tensor) -> str | float:
        pooled = {"first": vectors[0], "last": vectors[-1]}
        outputs = saved(pooled.get(saved.config.backbone.pooling, vectors.mean(0))[None])[0]
        return saved.classes[outputs.argmax()] if saved.classes else float(outputs)


class TableTask(LabelTask):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        data = config.data
        self.table = load_table(
            str(data.train),
            data.dev,
            data.test,
            transfer=data.transfer,
            text_column=data.text_column,
            label_column=data.label_column,
            span_column=data.span_column,
            label_type=data.label_type,
            limit=data.limit,
            seed=data.seed,
            encoding=data.encoding,
        )
        self.files, self.notes = self.table.files, self.table.notes
        self.marks_spans = any(row.marked != row.text for row in self.table.splits["train"])
        if self.marks_spans:
            first = next(row for row in self.table.splits["train"] if row.marked != row.text)
            self.notes.append(
                f"Each label is about a marked part of its text, such as {first.marked[:60]!r} at "
                f"{first.where}."
            )
        else:
            self.notes.append("Each label is about a whole text. data.span_column marks a part.")
        if isinstance(self.table.splits["train"][0].label, float):
            self.use_numbers()

    def folds(self, sources: Sequence[Source], controls: Sequence[str]) -> Iterator[Any]:
        yield TableDataModule(
            self.table,
            sources,
            pooling=self.config.backbone.pooling,
            max_unknown=self.config.data.max_unknown,
            **self.data_options(controls),
        )

    def preview(self, sources: Sequence[Source]) -> Preview:
        data = next(self.folds(sources, ()))
        located, names = data.located["train"], [str(name) for name in data.names["train"]]
        ends = np.cumsum([len(text.words) for text in located.texts])
        labels = np.full(ends[-1], "", object)
        for (start, stop), name in zip(located.words, names, strict=True):
            labels[start:stop] = name if self.marks_spans else "…"
            labels[start] = name
        by_text = (part.tolist() for part in np.split(labels, ends[:-1]))
        return Preview(data.texts(), by_text, Counter(names), data.counts)

    def baselines(self, data: Any, head: int, split: str) -> list[Baseline]:
        by_form = [most_frequent_tag(data, split)] if data.classes and self.marks_spans else []
        return super().baselines(data, head, split) + by_form

    def breakdown(
        self, data: Any, split: str, predicted: Mapping[str, Tensor]
    ) -> MetricCollection | None:
        if data.classes and self.marks_spans:
            return seen_and_unseen(data, split, predicted["label"])
        return None

    def repeated(self, data: Any) -> float:
        known = {row.text for row in self.table.splits["train"]}
        test = self.table.splits["test"]
        return sum(row.text in known for row in test) / len(test)

    def records(self, data: Any, predictions: Predictions) -> Iterator[dict[str, Any]]:
        answers = super().records(data, predictions)
        for row, answer in zip(self.table.splits["test"], answers, strict=True):
            yield {"text": row.text, "span": row.span, **answer}


def _is_whole(data: Any) -> bool:
    return not any((labels % 1).any() for labels in data.labels.values())
