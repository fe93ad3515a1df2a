"""A Hessian for each output: a preconditioner that is dear to make, and saves most passes.

Near the optimum, a class's curvature comes from the few rows where it is in doubt. The covariance
of all rows describes those badly.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from probes.solvers.linear.objectives import Loss
from probes.solvers.linear.rows import DenseRows

SAMPLES_PER_FEATURE = 4
MIN_ROWS = 4096
MAX_CELLS = 50_000_000
# Added to the diagonal, as a share of it, to outweigh float32's rounding.
JITTER = 1e-4


def hessians_pay(rows: DenseRows, loss: Loss) -> bool:
    """Whether they fit in memory, and cost less than the passes that they save."""
    cells = len(rows.mean) ** 2
    return rows.count >= max(cells / 20, MIN_ROWS) and loss.size * cells <= MAX_CELLS


def hessian_factors(
    rows: DenseRows, labels: Tensor, loss: Loss, point: Tensor, penalty: float
) -> Tensor:
    """Cholesky factors [size, dim + 1, dim + 1] at `point`: weights and bias, [size, dim + 1].

    Each is estimated from a seeded sample of rows, drawn in proportion to their curvature.
    """

    def curvatures() -> Iterator[tuple[Tensor, Tensor]]:
        for block, own in rows.labelled(labels):
            outputs = block.outputs(point[:, :-1]) + point[:, -1:]
            yield block.matrix, loss.terms(outputs[None], own).curvature[0]

    totals = torch.stack([curvature.sum(1) for _, curvature in curvatures()]).sum(0)
    # A row with this much curvature is sure to be drawn, and any that is drawn counts for as much.
    sure = totals[:, None] / (SAMPLES_PER_FEATURE * max(point.shape[1], 256))
    generator, samples = torch.Generator().manual_seed(0), []
    for matrix, curvature in curvatures():
        drawn = torch.rand(curvature.shape, generator=generator).to(curvature) * sure < curvature
        weights = curvature.maximum(sure)[drawn] / rows.count
        sample = functional.pad(matrix[drawn.nonzero()[:, 1]], (0, 1), value=1)
        samples.append(sample.mul_(weights.sqrt()[:, None]).split(drawn.sum(1).tolist()))

    shifts = torch.full_like(point[0], penalty)
    shifts[-1] = loss.gain / rows.count  # The bias has no penalty, but may have no rows either.
    factors = point.new_empty(*point.shape, point.shape[1])
    for factor, parts in zip(factors, zip(*samples, strict=True), strict=True):
        sample = torch.cat(parts)
        hessian = (sample.T @ sample).double()
        hessian.diagonal().mul_(1 + JITTER).add_(shifts)
        factor.copy_(torch.linalg.cholesky(hessian))
    return factors
