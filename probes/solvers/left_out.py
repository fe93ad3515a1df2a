"""How well ridge regression predicts each group of rows from all the others, in closed form.

It ranks layers by every row of a small table, where a dev split would use a tenth of them.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

PENALTIES = torch.logspace(1, -6, 15, dtype=torch.float64)
"""As multiples of the largest variance along any direction."""
# A direction with less than this share of that variance is rounding.
FLOOR = 1e-12


def left_out_loss(vectors: Tensor, targets: Tensor, groups: Tensor) -> float:
    """The mean squared error on left-out groups, at the best of `PENALTIES`.

    vectors: [rows, dim]. targets: [rows, outputs], one-hot for classes. groups: [rows], two or
    more. The loss is a share of the targets' variance, so a useless layer gets about 1. Predictions
    are clipped to the targets' range: to be very sure and right is no error.
    """
    targets = targets.double()
    predictions = _left_out_predictions(vectors.double(), targets, groups)
    errors = predictions.clamp(targets.amin(0), targets.amax(0)) - targets
    variance = float(targets.var(0, correction=0).mean())
    return float(errors.square().mean((1, 2)).min()) / (variance or 1)


def _left_out_predictions(vectors: Tensor, targets: Tensor, groups: Tensor) -> Tensor:
    """[penalties, rows, outputs].

    The fit to all rows predicts H y. If a group's residuals there are r, those of the fit without
    the group are (I - its block of H)^-1 r.
    """
    basis, shares = _hat_matrices(vectors)
    residuals = targets - basis @ (shares[..., None] * (basis.T @ targets))
    for rows in _groups_by_size(groups):
        if rows.shape[1] == 1:  # Each block is one number, so all penalties go at once.
            residuals[:, rows[:, 0]] /= 1 - (shares @ basis[rows[:, 0]].square().T)[..., None]
            continue
        block, identity = basis[rows], torch.eye(rows.shape[1]).to(basis)
        for residual, share in zip(residuals, shares, strict=True):
            hat = (block * share) @ block.mT
            residual[rows] = torch.linalg.solve(identity - hat, residual[rows])
    return targets - residuals


def _hat_matrices(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """An orthonormal basis [rows, rank], and the share of each column that each penalty keeps.

    The last column is the bias, which is kept whole.
    """
    centred = vectors - vectors.mean(0)
    is_wide = len(centred) < centred.shape[1]
    values, basis = torch.linalg.eigh(centred @ centred.T if is_wide else centred.T @ centred)
    largest = values[-1]
    real = values > FLOOR * largest
    values, basis = values[real], basis[:, real]
    if not is_wide:
        basis = centred @ (basis / values.sqrt())
    shares = values / (values + largest * PENALTIES.to(values)[:, None])
    pad = torch.nn.functional.pad
    return pad(basis, (0, 1), value=len(basis) ** -0.5), pad(shares, (0, 1), value=1)


def _groups_by_size(groups: Tensor) -> Iterator[Tensor]:
    """For each size, the rows of all the groups that have it: [groups, size]."""
    order = groups.argsort(stable=True)
    sizes = groups.bincount()[groups[order]]
    for size in sizes.unique().tolist():
        yield order[sizes == size].view(-1, size)
