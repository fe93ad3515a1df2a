"""Gathering standardised batches straight from flat matrices."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from backbones.devices import free_bytes
from datamodules.vectors.matrix import Matrix

# The share of free GPU memory that one split may take. Larger ones stream from pinned memory.
RESIDENT_SHARE = 0.5
# What is read again and again is kept standardised, up to this size for a split.
MAX_KEPT_BYTES = 600_000_000
READS_TO_KEEP = 2


class Statistics(NamedTuple):
    """Each is [sources, dim]."""

    mean: Tensor
    deviation: Tensor


def statistics_of(matrices: Sequence[Matrix], rows: np.ndarray) -> Statistics:
    """The mean and deviation of some rows of each matrix. A constant feature's deviation is 1."""
    means, deviations = [], []
    for matrix in matrices:
        # Sums are taken about the first row, so that a large mean does not swamp the variance.
        origin = matrix[int(rows[0])]
        sums = torch.zeros(2, len(origin), dtype=torch.float64)
        for chunk in torch.from_numpy(rows).split(512):
            values = matrix[chunk].double().sub_(origin)
            sums[0] += values.sum(0)
            sums[1] += values.square_().sum(0)
        offset, squares = sums / len(rows)
        mean, deviation = origin + offset, (squares - offset.square()).clamp(min=0).sqrt()
        means.append(mean)
        # Anything smaller is float32 rounding, which must not be blown up into a feature.
        deviations.append(torch.where(deviation > 1e-6 * mean.abs() + 1e-30, deviation, 1))
    dtype = matrices[0].dtype
    return Statistics(torch.stack(means).to(dtype), torch.stack(deviations).to(dtype))


class Vectors:
    """One matrix [rows, dim] per source, kept on the device if it fits there.

    Small ones that are read again and again are standardised once, in a copy.
    """

    def __init__(
        self, matrices: Sequence[Matrix], statistics: Statistics | None, device: torch.device
    ) -> None:
        size = sum(matrix.nbytes for matrix in matrices)
        room = math.inf if device.type == "cpu" else RESIDENT_SHARE * free_bytes(device)
        fits = size < room
        self.matrices: list[Matrix] = [matrix.to(device) if fits else matrix for matrix in matrices]
        self.device = device
        self._streamed, self._in_main_memory = not fits, list(matrices)
        self._may_keep = statistics is not None and size <= min(MAX_KEPT_BYTES, room / 2)
        self._kept: Tensor | None = None
        self._rows_read = 0
        self._affine = None
        if statistics is not None:
            mean, deviation = (part.unsqueeze(1).to(device) for part in statistics)
            self._affine = (-mean / deviation, 1 / deviation)

    @property
    def bytes_per_row(self) -> int:
        return sum(matrix.shape[1] * matrix.dtype.itemsize for matrix in self.matrices)

    def leave_gpu(self) -> None:
        """From now on, send each batch from main memory, so that a model has room."""
        if self.device.type != "cpu":
            self.matrices, self._streamed = self._in_main_memory, True
            self._may_keep, self._kept = False, None

    def gather(self, rows: np.ndarray) -> Tensor:
        """rows [n] gives [sources, n, dim]; rows [n, k] joins k vectors: [sources, n, k * dim]."""
        sources, height = len(self.matrices), self.matrices[0].shape[0]
        self._rows_read += rows.size
        if self._kept is None and self._may_keep and self._rows_read > READS_TO_KEEP * height:
            self._kept = self._standardised(self._index(np.arange(height))).flatten(0, 1)
        if self._kept is None:
            batch = self._standardised(self._index(rows))
        else:
            places = rows if sources == 1 else np.add.outer(np.arange(sources) * height, rows)
            batch = self._kept.index_select(0, self._index(places))
        return batch.view(sources, len(rows), -1)

    def _index(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(rows.reshape(-1)).to(self.matrices[0].device, non_blocking=True)

    def _standardised(self, index: Tensor) -> Tensor:
        """[n] to [sources, n, dim]."""
        first = self.matrices[0]
        shape = (len(self.matrices), len(index), first.shape[1])
        batch = torch.empty(
            shape, dtype=first.dtype, device=first.device, pin_memory=self._streamed
        )
        for matrix, part in zip(self.matrices, batch, strict=True):
            if isinstance(matrix, Tensor):
                torch.index_select(matrix, 0, index, out=part)
            else:
                matrix.read(index.numpy(), out=part)
        batch = batch.to(self.device, non_blocking=True)
        if self._affine is not None:
            shift, scale = self._affine
            torch.addcmul(shift, batch, scale, out=batch)
        return batch
