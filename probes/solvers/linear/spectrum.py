"""The leading eigenvectors of a covariance: cheap to find, and enough to precondition a solver."""

from typing import NamedTuple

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
