"""Ridge regression in closed form."""

from collections.abc import Sequence

import torch
from torch import Tensor

from probes.solvers.linear.fits import Fit, Request
from probes.solvers.linear.rows import DenseRows

# Eigenvalues below this share of the largest are rounding.
FLOOR = 1e-14


def eigenbasis(rows: DenseRows) -> tuple[Tensor, Tensor]:
    """The covariance's eigenvalues [rank] that are not 0, and their vectors [dim, rank].

    From the smaller of X'X and XX', in float64.
    """
    wide = rows.count < len(rows.mean)
    if wide:
        matrix = torch.cat(list(rows)).double()
        gram = matrix @ matrix.T
    else:
        gram = rows.mean.new_zeros(len(rows.mean), len(rows.mean), dtype=torch.float64)
        for block in map(Tensor.double, rows):
            gram.addmm_(block.T, block)
    values, vectors = torch.linalg.eigh(gram)
    real = values > FLOOR * values[-1]
    values, vectors = values[real], vectors[:, real]
    return values / rows.count, matrix.T @ (vectors / values.sqrt()) if wide else vectors


class Ridge:
    """Minimises half of (mean squared error + penalty x |W|^2), with the bias free.

    targets: [rows]. One `eigenbasis` of the rows serves all targets and all penalties.
    """

    at_once = 100

    def __init__(self, rows: DenseRows, targets: Tensor, basis: tuple[Tensor, Tensor]) -> None:
        self.mean, (self.values, self.vectors) = rows.mean, basis
        self.variance, self.centre = torch.var_mean(targets.double(), correction=0)
        parts = rows.labelled(targets.double() - self.centre)
        moments = torch.stack([own @ block.matrix.double() for block, own in parts]).sum(0)
        self.covariances = moments @ self.vectors / rows.count

    def solve(self, requests: Sequence[Request], *, rough: bool = False) -> list[Fit]:
        penalties = self.values.new_tensor([request.penalty for request in requests])
        along = self.covariances / (self.values + penalties[:, None])
        objectives = (self.variance - along @ self.covariances) / 2
        weights = (along @ self.vectors.T).to(self.mean.dtype)
        return [
            Fit.through(self.mean, self.centre[None], own[None], float(objective))
            for own, objective in zip(weights, objectives, strict=True)
        ]
