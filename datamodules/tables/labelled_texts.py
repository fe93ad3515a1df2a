"""The DataModule over a table: one pooled vector for each labelled text or span."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Unpack

import numpy as np
import torch
from torch import Tensor

from backbones.ranges import members_of
from backbones.text import Text
from datamodules.base import BatchOptions
from datamodules.splitting import SPLITS
from datamodules.tables.groups import group_numbers
from datamodules.tables.locating import Locator
from datamodules.tables.pooling import ATTENTION, Pooler
from datamodules.tables.table import WHOLE, Table
from datamodules.tables.tensors import ItemDataModule
from datamodules.vectors.examples import Bags, Examples
from datamodules.vectors.sources import Source, Sources, resolve_sources
from lightprobe.core.errors import UserError


class TableOptions(BatchOptions, total=False):
    pooling: str
    tokens: str | None
    generation_prompt: bool
    max_unknown: float


class TableDataModule(ItemDataModule):
    """`pooling` joins the vectors of a span's words: `mean`, `max`, `first` or `last`.

    With `attention`, batches hold every token. `tokens` is `all` or a role, and has the backbone's
    tokens pooled in place of words. `generation_prompt` ends each chat as the model's turn begins.
    Of a cross-validated table it serves one fold: `table_folds` makes them all, with one `pooler`.
    The other options are those of `ProbeDataModule`.
    """

    def __init__(
        self,
        table: Table,
        sources: Sources,
        *,
        pooling: str = "mean",
        tokens: str | None = None,
        generation_prompt: bool = False,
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
        self.locator = Locator(self.sources[0].backbone, pooling, tokens, generation_prompt)
        if pooler is None:
            located = {part: self.locator.locate(rows) for part, rows in table.parts.items()}
            pooler = Pooler(located, self.sources, pooling, max_unknown)
            self.counts.update({f"{k}_words": int(x.weights().sum()) for k, x in located.items()})
            _check_tokenizers(self.sources, pooler)
        self.pooler, self.located = pooler, pooler.located

    def texts(self) -> dict[str, list[Text]]:
        return self.pooler.texts()

    def forms(self, split: str) -> list[str]:
        return [
            row.marked + (f"\t{row.text[slice(*row.second_span)]}" if row.second_span else "")
            for row in self.table.splits[split]
        ]

    def gold(self, split: str) -> object:
        """With the groups, if any were linked: paired intervals need the same draws of them."""
        rows = self.table.splits[split]
        groups = group_numbers(rows)
        if rows[0].related is None or groups.max() + 1 == len(rows):
            return self.names[split]
        return [self.names[split], groups.tolist()]

    def exported(self, part: str) -> dict[str, Tensor]:
        """Also each row's `words` [rows, 2], and its `pooled` vector from the first source."""
        self.setup()
        located, labels = self.located[part], self.labels
        found = {"words": located.words}
        if part == WHOLE:
            order = np.concatenate([self.table.fold[split] for split in SPLITS]).argsort()
            found["labels"] = np.concatenate([labels[own] for own in SPLITS], axis=-1)[..., order]
        else:
            found["labels"] = labels[part]
        tensors = {name: torch.from_numpy(own) for name, own in found.items()}
        if self.pooling != ATTENTION:
            tensors["pooled"] = self.pooler.matrices(self.device)[part][0]
        return tensors

    def words_of(self, split: str) -> tuple[str, np.ndarray]:
        """The part that holds a split's texts, and each row's range of words there: [rows, 2]."""
        if split in self.table.fold:
            return WHOLE, self.located[WHOLE].words[self.table.fold[split]]
        return split, self.located[split].words

    def build(self) -> dict[str, Examples]:
        pooled = self.pooler.matrices(self.device)
        self.source_counts = self.pooler.counts
        groups = {split: group_numbers(rows) for split, rows in self.table.splits.items()}
        if self.pooling == ATTENTION:
            return self._bags(pooled, groups)
        matrices = pooled | {
            split: [matrix[indices] for matrix in pooled[WHOLE]]
            for split, indices in self.table.fold.items()
        }
        return self.examples_of(matrices, groups)

    def _bags(
        self, matrices: Mapping[str, Sequence[Tensor]], groups: Mapping[str, np.ndarray]
    ) -> dict[str, Examples]:
        part, words = self.words_of("train")
        self.fit_statistics(matrices[part], members_of(words))
        vectors = {part: self.vectors_of(own) for part, own in matrices.items()}
        return {
            split: Bags(
                vectors[part],
                np.arange(len(words)),
                np.atleast_2d(labels),
                np.ones(len(words), np.int64),
                words,
                groups=groups[split],
            )
            for split, labels in self.labels.items()
            for part, words in [self.words_of(split)]
        }


def _check_tokenizers(sources: Sequence[Source], pooler: Pooler) -> None:
    has_ids = any(text.tokens for texts in pooler.texts().values() for text in texts)
    if has_ids and len({source.backbone.name for source in sources}) > 1:
        raise UserError("Texts that are read token by token need sources of one model.")


def table_folds(
    table: Table, sources: Sources, **options: Unpack[TableOptions]
) -> Iterator[TableDataModule]:
    """A DataModule for each fold, or just one without cross-validation. Texts are read once."""
    pooler = None
    for fold in [table, *table.later_folds()]:
        data = TableDataModule(fold, sources, pooler=pooler, **options)
        pooler = data.pooler
        yield data
