"""A matrix of features as the solvers see it: centred, and in blocks of rows."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from probes.solvers.linear.spectrum import SAMPLE_ROWS, Spectrum, leading_spectrum


class Block(Protocol):
    """Some centred rows X, [rows, dim], known by their products."""

    def outputs(self, weights: Tensor) -> Tensor:
        """[columns, dim] to [columns, rows]."""

    def weighted_sums(self, shares: Tensor) -> Tensor:
        """[columns, rows] to [columns, dim]."""


class Rows(Protocol):
    count: int
    mean: Tensor
    """[dim]: what was taken from each row."""

    @property
    def variance(self) -> float:
        """Summed over the features."""

    @property
    def spectrum(self) -> Spectrum: ...

    def labelled(self, labels: Tensor) -> Iterator[tuple[Block, Tensor]]:
        """Each block with its part of `labels` [..., count]."""


class DenseBlock(NamedTuple):
    matrix: Tensor

    def outputs(self, weights: Tensor) -> Tensor:
        return weights @ self.matrix.T

    def weighted_sums(self, shares: Tensor) -> Tensor:
        return shares @ self.matrix


class DenseRows:
    """Made of one or more matrices [rows, dim], which may be empty.

    A list of them is kept, and centred in place. A function is called again for each pass.
    """

    def __init__(self, matrices: list[Tensor] | Callable[[], Iterable[Tensor]]) -> None:
        self._matrices = matrices
        self.count, total = 0, torch.zeros(())
        for matrix in matrices() if callable(matrices) else matrices:
            self.count += len(matrix)
            total = total + matrix.sum(0, dtype=torch.float64)
        if not total.isfinite().all():
            raise ValueError("The features hold NaN or infinity.")
        self.mean = (total / max(self.count, 1)).to(matrix.dtype)
        if not callable(matrices):
            for matrix in matrices:
                matrix -= self.mean

    def __iter__(self) -> Iterator[Tensor]:
        if callable(self._matrices):
            return (matrix - self.mean for matrix in self._matrices())
        return iter(self._matrices)

    @cached_property
    def variance(self) -> float:
        return float(sum(matrix.norm().double().square() for matrix in self)) / max(self.count, 1)

    @cached_property
    def spectrum(self) -> Spectrum:
        stride = self.count // SAMPLE_ROWS + 1
        sample = torch.cat([matrix[::stride].contiguous() for matrix in self])
        return leading_spectrum(sample, self.count)

    def labelled(self, labels: Tensor) -> Iterator[tuple[DenseBlock, Tensor]]:
        start = 0
        for matrix in self:
            yield DenseBlock(matrix), labels[..., start : start + len(matrix)]
            start += len(matrix)
