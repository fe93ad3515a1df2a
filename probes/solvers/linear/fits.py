"""What a solver finds, and what it keeps of that."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from probes.solvers.linear.objectives import Loss
from probes.solvers.linear.rows import Rows


@dataclass(frozen=True)
class Solution:
    """How one member's weights were found."""

    penalty: float | None
    dev_loss: float
    """In the probe's own unit: bits, or squared error."""
    objective: float
    """Mean training loss + penalty / 2 x |W|^2. The loss is in nats, or half the squared error.

    It includes the half example that stands in for each class that training lacks.
    """
    converged: bool
    path: tuple[tuple[float, float], ...] = ()
    """Each penalty that was solved, from the largest, with its dev loss."""


class Fit(NamedTuple):
    """The linear map that is best at one penalty."""

    weights: Tensor
    """[size, dim]."""
    bias: Tensor
    """[size], for rows that are not centred. In float64, since a large mean cancels in it."""
    objective: float
    converged: bool

    def outputs_at(self, row: Tensor) -> Tensor:
        """[dim] to [size]."""
        return (self.bias + self.weights.double() @ row.double()).to(row.dtype)

    @classmethod
    def through(
        cls, row: Tensor, outputs: Tensor, weights: Tensor, objective: float, converged: bool = True
    ) -> "Fit":
        """The fit with these weights that maps `row` [dim] to `outputs` [size]."""
        return cls(weights, outputs - weights.double() @ row.double(), objective, converged)


class Request(NamedTuple):
    """One fit that is asked of a solver."""

    source: int
    """Which of the solver's sets of rows it is for."""
    penalty: float
    earlier: Sequence[tuple[float, Fit]] = ()
    """Up to two fits to start from, with their penalties, from the stronger."""


class Split(NamedTuple):
    rows: Rows
    labels: Tensor
    """[rows]. Each row has a target."""

    def mean_losses(self, fits: Sequence[Fit], loss: Loss) -> list[float]:
        """As a probe reports them."""
        weights = torch.cat([fit.weights for fit in fits])
        bias = torch.stack([fit.outputs_at(self.rows.mean) for fit in fits])[..., None]
        totals = [
            loss.reported(block.outputs(weights).unflatten(0, bias.shape[:2]) + bias, labels)
            for block, labels in self.rows.labelled(self.labels)
        ]
        return (torch.stack(totals).sum(0) / max(self.rows.count, 1)).tolist()
