"""Pairs (word, shorter string) from one list, and which of them are substrings."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

# A draw that hits a substring is repeated, up to this many times.
MAX_DRAWS = 100


def positive_pairs(surfaces: Sequence[str]) -> np.ndarray:
    """[pairs, 2]: each word with each shorter entry that it contains, found through an index."""
    index: dict[str, list[int]] = defaultdict(list)
    for position, surface in enumerate(surfaces):
        index[surface].append(position)
    sizes = sorted({len(surface) for surface in index})
    words: list[int] = []
    parts: list[int] = []
    for position, surface in enumerate(surfaces):
        length, found = len(surface), set[int]()
        for size in sizes:
            if size >= length:
                break
            for start in range(length - size + 1):
                found.update(index.get(surface[start : start + size], ()))
        words += [position] * len(found)
        parts += sorted(found)
    return np.array([words, parts], dtype=np.int64).T


class Pairs:
    """All pairs whose second entry is shorter than the first, numbered rather than stored."""

    def __init__(self, surfaces: Sequence[str]) -> None:
        self.positives = positive_pairs(surfaces)
        self._lengths = np.array([len(surface) for surface in surfaces])
        self._by_length = np.argsort(self._lengths, kind="stable")
        self._sorted_lengths = self._lengths[self._by_length]
        self._shorter = self._sorted_lengths.searchsorted(self._lengths)
        self._ends = self._shorter.cumsum()
        self._positive_keys = self._keys(self.positives)
        self.count = int(self._ends[-1])

    def numbered(self, numbers: np.ndarray) -> np.ndarray:
        """[n] numbers below `count` to [n, 2] pairs."""
        words = self._ends.searchsorted(numbers, side="right")
        rank = numbers - (self._ends - self._shorter)[words]
        return np.stack([words, self._by_length[rank]], axis=1)

    def is_positive(self, pairs: np.ndarray) -> np.ndarray:
        keys = self._keys(pairs)
        found = self._positive_keys.searchsorted(keys)
        return np.append(self._positive_keys, -1)[found] == keys

    def random_negatives(self, count: int, random: np.random.Generator) -> np.ndarray:
        """[count, 2], drawn uniformly and with replacement. At least one negative must exist."""
        share = 1 - len(self.positives) / self.count
        found = np.empty((0, 2), dtype=np.int64)
        while len(found) < count:
            draws = int((count - len(found)) / share) + 1
            pairs = self.numbered(random.integers(self.count, size=draws))
            found = np.concatenate([found, pairs[~self.is_positive(pairs)]])
        return found[:count]

    def matched_negatives(
        self, positives: np.ndarray, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each positive, the same word with another string of the same length.

        Returns the positives for which one was found, and their negatives.
        """
        sizes = self._lengths[positives[:, 1]]
        low = self._sorted_lengths.searchsorted(sizes)
        high = self._sorted_lengths.searchsorted(sizes, side="right")
        negatives = positives.copy()
        open_rows = np.arange(len(positives))
        for _ in range(MAX_DRAWS):
            negatives[open_rows, 1] = self._by_length[
                random.integers(low[open_rows], high[open_rows])
            ]
            open_rows = open_rows[self.is_positive(negatives[open_rows])]
        return np.delete(positives, open_rows, axis=0), np.delete(negatives, open_rows, axis=0)

    def _keys(self, pairs: np.ndarray) -> np.ndarray:
        return pairs[:, 0] * len(self._lengths) + pairs[:, 1]
