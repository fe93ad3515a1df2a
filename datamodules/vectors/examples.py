"""One split's examples, and the batches made of them.

There is no DataLoader: a batch is one gather from a matrix.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from backbones.ranges import members_of, ranges_of, sizes_of
from datamodules.treebanks.annotations import Tree
from datamodules.vectors.gathering import MAX_KEPT_BYTES, Vectors
from lightprobe_core.process import releasing_memory

NO_TARGET = -1
# Gold distances are padded in blocks of at most this many cells, or one sentence.
MAX_BLOCK_CELLS = 16_384
EVALUATION_WORDS = 2048


@dataclass(frozen=True)
class Examples:
    """Each example is a run of items: a sentence of words, or a single word or pair."""

    vectors: Vectors
    rows: np.ndarray
    """[items], or [items, 2] for pairs: where each item's vectors are."""
    labels: np.ndarray
    """[label sets, items]."""
    lengths: np.ndarray
    """[examples]: how many items each has."""
    _: KW_ONLY
    groups: np.ndarray | None = None
    """[examples]: what the bootstrap draws, if that is not each example alone."""
    weights: np.ndarray | None = None
    """[examples]: how many each stands for if it is a negative, where those are a sample."""

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def group_count(self) -> int:
        return len(self) if self.groups is None else int(self.groups.max()) + 1

    @property
    def sizes(self) -> np.ndarray:
        """[examples]: how much of a batch each takes up."""
        return self.lengths

    @property
    def vectors_read(self) -> int:
        return self.rows.size

    @property
    def labelled_rows(self) -> np.ndarray:
        """[items]. A dependency relation is read from two words, and is the label of the second."""
        return self.rows.reshape(len(self.rows), -1)[:, -1]

    @cached_property
    def ranges(self) -> np.ndarray:
        """[examples, 2]: each one's items."""
        return ranges_of(self.lengths)

    def items(self, ids: np.ndarray) -> np.ndarray:
        """The items of these examples, end to end."""
        return members_of(self.ranges[ids])

    def batch(self, ids: np.ndarray) -> dict[str, Any]:
        return self._batch_of(ids, self.items(ids))

    def _batch_of(self, ids: np.ndarray, items: np.ndarray) -> dict[str, Any]:
        extras = {"groups": self.groups, "weights": self.weights}
        return {
            **self.features(self.rows[items]),
            **{
                key: torch.from_numpy(array[ids])
                for key, array in extras.items()
                if array is not None
            },
            "labels": torch.from_numpy(self.labels.take(items, axis=1)),
            "lengths": torch.from_numpy(self.lengths[ids]),
            "ids": torch.from_numpy(ids),
        }

    def features(self, rows: np.ndarray) -> dict[str, torch.Tensor]:
        return {"features": self.vectors.gather(rows)}


class SharedPairs(Examples):
    """Pairs in which the same few words recur. A batch holds each word's vector once."""

    def features(self, rows: np.ndarray) -> dict[str, torch.Tensor]:
        words, pairs = np.unique(rows, return_inverse=True)
        return {"features": self.vectors.gather(words), "pairs": torch.from_numpy(pairs)}


@dataclass(frozen=True)
class Bags(Examples):
    """Each example has one label and many vectors, which the probe pools."""

    bags: np.ndarray
    """[examples, 2]: each one's range of vectors."""

    @property
    def sizes(self) -> np.ndarray:
        return sizes_of(self.bags)

    @property
    def vectors_read(self) -> int:
        return int(self.sizes.sum())

    def features(self, rows: np.ndarray) -> dict[str, torch.Tensor]:
        features = self.vectors.gather(members_of(self.bags[rows]))
        return {"features": features, "bags": torch.from_numpy(sizes_of(self.bags[rows]))}


@dataclass(frozen=True)
class TreeExamples(Examples):
    """Sentences labelled with depths."""

    punctuation: np.ndarray
    """[items], boolean."""
    trees: Sequence[Tree] | None
    """Given when batches should hold gold distances."""

    def batch(self, ids: np.ndarray) -> dict[str, Any]:
        ids = ids[np.argsort(-self.lengths[ids], kind="stable")]
        items = self.items(ids)
        batch = self._batch_of(ids, items)
        batch["punctuation"] = torch.from_numpy(self.punctuation[items])
        if self.trees is not None:
            batch["distances"] = _blocks([self.trees[index].distances for index in ids])
        return batch


def _blocks(distances: list[np.ndarray]) -> list[torch.Tensor]:
    """Pad matrices, longest first, so that one long sentence does not inflate the others."""
    blocks = []
    while distances:
        longest = len(distances[0])
        count = max(MAX_BLOCK_CELLS // longest**2, 1)
        chosen, distances = distances[:count], distances[count:]
        block = np.zeros((len(chosen), longest, longest), dtype=np.float32)
        for padded, matrix in zip(block, chosen, strict=True):
            padded[: len(matrix), : len(matrix)] = matrix
        blocks.append(torch.from_numpy(block))
    return blocks


class TrainingBatches:
    """Newly shuffled in each epoch, and repeated in whole passes up to at least `min_steps`."""

    def __init__(
        self, examples: Examples, ids: np.ndarray, batch_size: int, min_steps: int, seed: int
    ) -> None:
        self.examples = examples
        self.ids = ids
        self.starts = range(0, len(ids), batch_size)
        self.passes = max(math.ceil(min_steps / len(self.starts)), 1)
        self.random = np.random.default_rng([seed, len(ids)])

    def __len__(self) -> int:
        return self.passes * len(self.starts)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        yield from map(self.examples.batch, self.epoch())

    def epoch(self) -> Iterator[np.ndarray]:
        """The ids of each batch of the next epoch."""
        for _ in range(self.passes):
            ids = self.random.permutation(self.ids)
            for start in self.starts:
                yield ids[start : start + self.starts.step]


class EvaluationBatches:
    """Large batches in order of length, the same at every pass."""

    def __init__(
        self, examples: Examples, ids: np.ndarray | None = None, keep: bool = True
    ) -> None:
        ids = np.arange(len(examples)) if ids is None else ids
        ids = ids[np.argsort(examples.sizes[ids], kind="stable")]
        batch_of = (examples.sizes[ids].cumsum() - 1) // EVALUATION_WORDS
        self.examples = examples
        self._ids = np.split(ids, np.flatnonzero(np.diff(batch_of)) + 1)
        size = examples.vectors_read * examples.vectors.bytes_per_row
        self._keep = keep and size <= MAX_KEPT_BYTES
        self._kept: list[dict[str, Any]] = []

    def __len__(self) -> int:
        return len(self._ids)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if self._keep and not self._kept:
            self._kept = [self.examples.batch(ids) for ids in self._ids]
        yield from releasing_memory(self._kept or map(self.examples.batch, self._ids))
