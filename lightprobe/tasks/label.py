"""The user's own labels, classes or numbers, for texts in a table or for ready vectors."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np
from torch import Tensor

from datamodules.tables.labelled_texts import TableDataModule
from datamodules.tables.loading import load_table
from datamodules.tables.tensors import ItemDataModule
from datamodules.vectors.sources import Source
from lightprobe import registry
from lightprobe.config.schema import Config
from lightprobe.core.errors import UserError
from lightprobe.saved_probe import SavedProbe
from lightprobe.targets.base import Target
from lightprobe.targets.classes import Classes
from lightprobe.targets.quantities import Quantities
from lightprobe.targets.tags import Tags
from lightprobe.tasks.base import Predictions, Preview, Record, TrainedTask

Items = TypeVar("Items", bound=ItemDataModule)


class LabelTask(TrainedTask[Items]):
    probe_target: Target[Items] = Classes()

    def use_numbers(self) -> None:
        self.probe_target = Quantities(scaled=True)
        for name, score in registry.scores_of(self.config.scores).items():
            if score.needs_classes:
                raise UserError(f"scores: {name} needs classes, and the labels are numbers.")

    def records(self, data: Items, predictions: Predictions) -> Iterator[Record]:
        [values] = predictions[""].values()
        for gold, value in zip(data.names["test"], values.tolist(), strict=True):
            yield {"gold": gold, "predicted": data.classes[value] if data.classes else value}

    @classmethod
    def read(cls, saved: SavedProbe, vectors: Tensor) -> object:
        pooled = {"first": vectors[0], "last": vectors[-1]}
        outputs = saved(pooled.get(saved.config.backbone.pooling, vectors.mean(0))[None])
        return (cls.probe_target if saved.classes else Quantities()).decode(outputs, saved.classes)[
            0
        ]


class TableTask(LabelTask[TableDataModule]):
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
            self.probe_target = Tags()
            first = next(row for row in self.table.splits["train"] if row.marked != row.text)
            self.notes.append(
                f"Each label is about a marked part of its text, such as {first.marked[:60]!r} at "
                f"{first.where}."
            )
        else:
            self.notes.append("Each label is about a whole text. data.span_column marks a part.")
        if isinstance(self.table.splits["train"][0].label, float):
            self.use_numbers()

    def folds(
        self, sources: Sequence[Source], controls: Sequence[str]
    ) -> Iterator[TableDataModule]:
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

    def repeated(self, data: TableDataModule) -> float:
        known = {row.text for row in self.table.splits["train"]}
        test = self.table.splits["test"]
        return sum(row.text in known for row in test) / len(test)

    def records(self, data: TableDataModule, predictions: Predictions) -> Iterator[Record]:
        answers = super().records(data, predictions)
        for row, answer in zip(self.table.splits["test"], answers, strict=True):
            yield {"text": row.text, "span": row.span, **answer}
