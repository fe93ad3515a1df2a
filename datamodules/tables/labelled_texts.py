"""The DataModule over a table: one pooled vector for each labelled text or span."""

from collections.abc import Iterator
from typing import Unpack

from backbones.text import Text
from datamodules.base import BatchOptions
from datamodules.tables.groups import group_numbers
from datamodules.tables.pooling import Pooler, locate
from datamodules.tables.table import WHOLE, Table
from datamodules.tables.tensors import ItemDataModule
from datamodules.vectors.examples import Examples
from datamodules.vectors.sources import Sources, resolve_sources


class TableOptions(BatchOptions, total=False):
    pooling: str
    max_unknown: float


class TableDataModule(ItemDataModule):
    """`pooling` joins the vectors of a span's words: `mean`, `first` or `last`.

    Of a cross-validated table it serves one fold: `table_folds` makes them all, with one `pooler`.
    The other options are those of `ProbeDataModule`.
    """

    def __init__(
        self,
        table: Table,
        sources: Sources,
        *,
        pooling: str = "mean",
        max_unknown: float = 0.5,
        pooler: Pooler | None = None,
        **options: Unpack[BatchOptions],
    ) -> None:
        labels = {split: [row.label for row in rows] for split, rows in table.splits.items()}
        classes = [row.label for row in table.rows if isinstance(row.label, str)]
        origin = table.splits["train"][0].where.rpartition(",")[0]
        super().__init__(labels, origin, classes, **options)
        self.table, self.heads = table, table.heads
        self.sources = resolve_sources(sources)
        self.pooling, self.max_unknown = pooling, max_unknown
        self.counts += table.counts
        if pooler is None:
            located = {part: locate(rows) for part, rows in table.parts.items()}
            pooler = Pooler(located, self.sources, pooling, max_unknown)
            for part, texts in pooler.texts().items():
                self.counts[f"{part}_words"] = sum(len(text.words) for text in texts)
        self.pooler, self.located = pooler, pooler.located

    def texts(self) -> dict[str, list[Text]]:
        return self.pooler.texts()

    def forms(self, split: str) -> list[str]:
        return [row.marked for row in self.table.splits[split]]

    def build(self) -> dict[str, Examples]:
        pooled = self.pooler.matrices(self.device)
        self.source_counts = self.pooler.counts
        matrices = pooled | {
            split: [matrix[indices] for matrix in pooled[WHOLE]]
            for split, indices in self.table.fold.items()
        }
        groups = {split: group_numbers(rows) for split, rows in self.table.splits.items()}
        return self.examples_of(matrices, groups)


def table_folds(
    table: Table, sources: Sources, **options: Unpack[TableOptions]
) -> Iterator[TableDataModule]:
    """A DataModule for each fold, or just one without cross-validation. Texts are read once."""
    pooler = None
    for fold in [table, *table.later_folds()]:
        data = TableDataModule(fold, sources, pooler=pooler, **options)
        pooler = data.pooler
        yield data
