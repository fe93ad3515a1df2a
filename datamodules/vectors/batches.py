"""What Lightning iterates over. There is no DataLoader: a batch is one gather from a matrix."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from datamodules.vectors.examples import Examples
from datamodules.vectors.gathering import MAX_KEPT_BYTES

EVALUATION_WORDS = 2048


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
        self.groups = np.split(ids, np.flatnonzero(np.diff(batch_of)) + 1)
        size = examples.vectors_read * examples.vectors.bytes_per_row
        self._keep = keep and size <= MAX_KEPT_BYTES
        self._kept: list[dict[str, Any]] = []

    def __len__(self) -> int:
        return len(self.groups)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if self._keep and not self._kept:
            self._kept = [self.examples.batch(ids) for ids in self.groups]
        yield from self._kept or map(self.examples.batch, self.groups)
