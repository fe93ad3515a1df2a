"""From the rows of a table to one vector each."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from backbones.corpus import word_spans
from backbones.ranges import members_of
from backbones.text import Text
from datamodules.formats.conllu import MAX_SENTENCE_WORDS
from datamodules.tables.rows import Row
from datamodules.vectors.sources import Source, extract_sources
from lightprobe.core.errors import UserError


class Located(NamedTuple):
    """The distinct texts of some rows, and where each row's span lies in them."""

    texts: list[Text]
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
    words, total = [], 0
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
        words.append(first_words[text] + np.searchsorted([start for start, _ in spans], row.span))
    return Located(list(first_words), np.array(words))


@dataclass
class Pooler:
    """Extracts and pools once, for all the folds that share it."""

    located: dict[str, Located]
    """By part. Each part is one entry of the cache."""
    sources: Sequence[Source]
    pooling: str
    max_unknown: float
    counts: list[Counter[str]] = field(default_factory=list, init=False)
    """For each source, what it replaced or cut."""
    _matrices: dict[str, list[Tensor]] = field(default_factory=dict, init=False)

    def texts(self) -> dict[str, list[Text]]:
        return {part: located.texts for part, located in self.located.items()}

    def matrices(self, device: torch.device) -> dict[str, list[Tensor]]:
        """By part, one [rows, dim] for each source."""
        if not self._matrices:
            found = extract_sources(self.sources, self.texts(), device, self.max_unknown)
            self.counts = [source.counts for source in found]
            self._matrices = {
                part: [located.pool(source.matrices[part], self.pooling) for source in found]
                for part, located in self.located.items()
            }
        return self._matrices
