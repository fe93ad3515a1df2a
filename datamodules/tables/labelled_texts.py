"""The DataModule over a table: one pooled vector for each labelled text or span."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from backbones.corpus import word_spans
from backbones.ranges import members_of
from backbones.text import Text
from datamodules.formats.conllu import MAX_SENTENCE_WORDS
from datamodules.tables.loading import Row, Table
from datamodules.tables.tensors import ItemDataModule
from datamodules.vectors.examples import Examples
from datamodules.vectors.sources import Sources, extract_sources, resolve_sources
from lightprobe.core.errors import UserError


class Located(NamedTuple):
    """The distinct texts of some rows, and where each row's span lies in them."""

    texts: list[Text]
    text_of_row: np.ndarray
    """[rows]: rows about one string share a number, however their spans cut its words."""
    words: np.ndarray
    """[rows, 2]: a half-open range among the words of all the texts."""

    def pool(self, vectors: Tensor, pooling: str) -> Tensor:
        """[words, dim] to [rows, dim]."""
        starts, stops = torch.from_numpy(self.words).T
        if pooling in ("first", "last"):
            return vectors[starts if pooling == "first" else stops - 1]
        members = torch.from_numpy(members_of(self.words))
        sizes = stops - starts
        return embedding_bag(members, vectors, sizes.cumsum(0) - sizes, mode="mean")


def locate(rows: Sequence[Row]) -> Located:
    """Cut each text into words, and a word further where a span begins or ends inside it."""
    first_words: dict[Text, int] = {}
    strings: dict[str, int] = {}
    text_of_row, words, total = [], [], 0
    for row in rows:
        spans = [
            piece
            for start, end in word_spans(row.text)
            for piece in pairwise([start, *(at for at in row.span if start < at < end), end])
        ]
        if len(spans) > MAX_SENTENCE_WORDS:
            raise UserError(f"{row.where}: a text may have at most {MAX_SENTENCE_WORDS:,} words.")
        text = Text(tuple(row.text[start:end] for start, end in spans), row.text, tuple(spans))
        if text not in first_words:
            first_words[text] = total
            total += len(spans)
        text_of_row.append(strings.setdefault(row.text, len(strings)))
        words.append(first_words[text] + np.searchsorted([start for start, _ in spans], row.span))
    return Located(list(first_words), np.array(text_of_row), np.array(words))


class TableDataModule(ItemDataModule):
    """`pooling` joins the vectors of a span's words: `mean`, `first` or `last`.

    The other options are those of `ProbeDataModule`.
    """

    def __init__(
        self,
        table: Table,
        sources: Sources,
        *,
        pooling: str = "mean",
        max_unknown: float = 0.5,
        **options: Any,
    ) -> None:
        labels = {split: [row.label for row in rows] for split, rows in table.splits.items()}
        super().__init__(labels, table.splits["train"][0].where.rpartition(",")[0], **options)
        self.table = table
        self.sources = resolve_sources(sources)
        self.pooling = pooling
        self.max_unknown = max_unknown
        self.located = {split: locate(rows) for split, rows in table.splits.items()}
        self.counts += table.counts + Counter(
            {
                f"{split}_words": sum(len(text.words) for text in located.texts)
                for split, located in self.located.items()
            }
        )

    def texts(self) -> dict[str, list[Text]]:
        return {split: located.texts for split, located in self.located.items()}

    def forms(self, split: str) -> list[str]:
        return [row.marked for row in self.table.splits[split]]

    def build(self) -> dict[str, Examples]:
        found = extract_sources(self.sources, self.texts(), self.device, self.max_unknown)
        self.source_counts = [source.counts for source in found]
        matrices = {
            split: [located.pool(source.matrices[split], self.pooling) for source in found]
            for split, located in self.located.items()
        }
        groups = {split: located.text_of_row for split, located in self.located.items()}
        return self.examples_of(matrices, groups)
