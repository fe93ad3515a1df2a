"""A matrix that stays on disk, and is read a few rows at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from backbones.ranges import Integers

ROWS_AT_ONCE = 4096


@dataclass(frozen=True, eq=False)
class MappedMatrix:
    """[rows, dim], indexed like a tensor in float32. It may be larger than memory."""

    files: Sequence[Tensor]
    """Each is [any, dim], mapped read-only, in the dtype that it was stored in."""
    file_of: Integers
    """[rows]: which of `files` holds each."""
    places: Integers
    """[rows]: where it lies there."""

    device = torch.device("cpu")
    dtype = torch.float32

    def __len__(self) -> int:
        return len(self.places)

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self), self.files[0].shape[1]])

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    def __getitem__(self, rows: Any) -> Tensor:
        chosen = rows.numpy() if isinstance(rows, Tensor) else rows
        shape = self.places[chosen].shape
        return self.read(chosen, torch.empty(np.prod(shape, dtype=int), self.shape[1])).view(
            *shape, self.shape[1]
        )

    def read(self, rows: Any, out: Tensor) -> Tensor:
        """Copy these rows into `out` [n, dim]."""
        places = self.places[rows].reshape(-1)
        if len(self.files) == 1 and self.files[0].dtype == self.dtype:
            return torch.index_select(self.files[0], 0, torch.tensor(places), out=out)
        file_of = self.file_of[rows].reshape(-1)
        for number in np.unique(file_of):
            held = np.flatnonzero(file_of == number)
            found = self.files[number].index_select(0, torch.from_numpy(places[held]))
            out.index_copy_(0, torch.from_numpy(held), found.float())
        return out

    def to(self, device: torch.device) -> Self | Tensor:
        if device.type == "cpu":
            return self
        whole = torch.empty(self.shape, device=device)
        for start in range(0, len(self), ROWS_AT_ONCE):
            whole[start : start + ROWS_AT_ONCE] = self[start : start + ROWS_AT_ONCE].to(device)
        return whole


Matrix = Tensor | MappedMatrix


def columns_of(matrix: Matrix, columns: slice | Tensor) -> Matrix:
    if isinstance(matrix, Tensor):
        return matrix[:, columns]
    return replace(matrix, files=[file[:, columns] for file in matrix.files])
