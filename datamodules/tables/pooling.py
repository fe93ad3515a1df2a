"""From the vectors of words to one vector for each row of a table."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from backbones.ranges import members_of, ranges_of, sizes_of
from backbones.text import Text
from datamodules.vectors.sources import Source, extract_sources

ATTENTION = "attention"
"""In place of a pooling, it leaves a vector for each token, for the probe to weigh."""


class Located(NamedTuple):
    """The distinct texts of some rows, and where each row's span lies in them."""

    texts: list[Text]
    words: np.ndarray
    """[rows, 2]: a half-open range among the words of all the texts."""
    second_words: np.ndarray | None = None
    """The same, where the rows have second spans."""

    def pool(self, vectors: Tensor, pooling: str) -> Tensor:
        """[words, dim] to [rows, dim]. The vectors of two spans are joined."""
        if pooling == ATTENTION:
            return vectors
        if self.second_words is None:
            return self._pool(vectors, self.words, pooling)
        parts = [self._pool(vectors, own, pooling) for own in (self.words, self.second_words)]
        return torch.cat(parts, dim=1)

    def weights(self) -> np.ndarray:
        """[words]: each one's weight in a mean. A run of tokens counts as its tokens do."""
        return np.concatenate(
            [
                sizes_of(np.array(text.tokens.of_words)) if text.tokens else [1] * len(text.words)
                for text in self.texts
            ]
        )

    def _pool(self, vectors: Tensor, words: np.ndarray, pooling: str) -> Tensor:
        if pooling in ("first", "last"):
            return vectors[words[:, 0] if pooling == "first" else words[:, 1] - 1]
        members, starts = members_of(words), ranges_of(sizes_of(words))[:, 0].copy()
        bags = torch.from_numpy(members), vectors, torch.from_numpy(starts)
        if pooling == "max" or not any(text.tokens for text in self.texts):
            return embedding_bag(*bags, mode="max" if pooling == "max" else "mean")
        weights = self.weights()[members]
        shares = weights / np.add.reduceat(weights, starts).repeat(sizes_of(words))
        return embedding_bag(*bags, mode="sum", per_sample_weights=torch.from_numpy(shares).float())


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
        """By part, one [rows, dim] for each source, or the cache's [tokens, dim] for attention."""
        if not self._matrices:
            found = extract_sources(self.sources, self.texts(), device, self.max_unknown)
            self.counts = [source.counts for source in found]
            self._matrices = {
                part: [located.pool(source.matrices[part], self.pooling) for source in found]
                for part, located in self.located.items()
            }
        return self._matrices
