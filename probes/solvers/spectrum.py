"""The leading eigenvectors of a covariance: cheap to find, and enough to precondition a solver."""

from typing import NamedTuple

import torch
from torch import Tensor

SAMPLE_ROWS = 16_384
ROWS_PER_VECTOR = 8
MAX_RANK = 1024
POWER = 1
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
    """From centred rows [rows, dim] that stand for `count`, by one step of subspace iteration.

    More rows make each pass of a solver dearer, and so pay for more eigenvectors.
    """
    rank = min(max(count // ROWS_PER_VECTOR, 64), MAX_RANK, *sample.shape)
    draws = torch.randn(len(sample), rank, generator=torch.Generator().manual_seed(0))
    basis = torch.linalg.qr(sample.T @ draws.to(sample)).Q
    for _ in range(POWER):
        basis = torch.linalg.qr(sample.T @ (sample @ basis)).Q
    reduced = sample @ basis
    values, rotation = torch.linalg.eigh((reduced.T @ reduced).double() / max(len(sample), 1))
    values = values.maximum(FLOOR * values[-1:]).to(sample)
    return Spectrum(rotation.T.to(sample) @ basis.T, values, float(values[0]) if rank else 0)
