"""A matrix of features as the solvers see it: centred, and in blocks of rows.

The leading eigenvectors of its covariance are cheap to find, and enough to precondition a solver.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

SAMPLE_ROWS = 16_384
ROWS_PER_VECTOR = 8
MIN_RANK, MAX_RANK = 64, 1024
# Eigenvalues below this share of the largest are lost in float32.
FLOOR = 1e-6


class Spectrum(NamedTuple):
    vectors: Tensor
    """[rank, dim], orthonormal."""
    values: Tensor
    """[rank]."""
    rest: float
    """Stands for each eigenvalue that is left out."""

    def solve(self, rows: Tensor, scales: Tensor, shifts: Tensor) -> Tensor:
        """Divide rows [..., dim] by scale x covariance + shift. Both of those are [..., 1]."""
        elsewhere = 1 / (scales * self.rest + shifts)
        along = (rows @ self.vectors.T) * (1 / (scales * self.values + shifts) - elsewhere)
        return torch.addcmul(along @ self.vectors, rows, elsewhere)


def leading_spectrum(sample: Tensor, count: int) -> Spectrum:
    """From centred rows [rows, dim] that stand for `count`.

    More rows make each pass of a solver dearer, and so pay for more eigenvectors.
    """
    rank, (rows, dim) = min(max(count // ROWS_PER_VECTOR, MIN_RANK), MAX_RANK), sample.shape
    lengths = sample.norm(dim=1)
    if not lengths.any():
        return Spectrum(sample[:0], sample.new_zeros(0), 0)
    if rank >= dim:
        squares, columns = torch.linalg.eigh((sample.T @ sample).double())
        squares, vectors = squares.clamp(min=FLOOR * squares[-1]), columns.T
    else:
        if rank < rows:  # Nystrom's sketch: fewer rows, with nearly the same leading directions.
            luck = torch.rand(rows, generator=torch.Generator().manual_seed(0)).to(sample)
            drawn = (luck * lengths).topk(rank).indices  # Rows of zeros would show nothing.
            sample = torch.linalg.qr(sample @ sample[drawn].T).Q.T @ sample
        wide = sample.double()
        squares, rotation = torch.linalg.eigh(wide @ wide.T)
        squares = squares.clamp(min=FLOOR * squares[-1])
        vectors = (rotation / squares.sqrt()).T @ wide
    values = squares.to(sample) / rows
    return Spectrum(vectors.to(sample), values, float(values[0]))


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

    def norm_gradient(self, weights: Tensor) -> Tensor:
        """That of half the squared norm of `weights` [..., dim]: usually, themselves."""

    def precondition(self, gradients: Tensor, scales: Tensor, shifts: Tensor) -> Tensor:
        """A cheap guess at `gradients` [..., dim] over scale x covariance + shift, [..., 1]."""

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

    def norm_gradient(self, weights: Tensor) -> Tensor:
        return weights

    def precondition(self, gradients: Tensor, scales: Tensor, shifts: Tensor) -> Tensor:
        return self.spectrum.solve(gradients, scales, shifts)

    def labelled(self, labels: Tensor) -> Iterator[tuple[DenseBlock, Tensor]]:
        start = 0
        for matrix in self:
            yield DenseBlock(matrix), labels[..., start : start + len(matrix)]
            start += len(matrix)
