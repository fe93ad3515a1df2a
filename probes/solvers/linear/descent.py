"""Penalised linear models, by preconditioned L-BFGS."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from probes.solvers.linear.fits import Fit, Split
from probes.solvers.linear.hessians import hessian_factors, hessians_pay
from probes.solvers.linear.lbfgs import Evaluation, minimise
from probes.solvers.linear.objectives import Loss
from probes.solvers.linear.rows import DenseRows

# A free bias would give a class that training lacks no probability at all. So such a class counts
# as this much of an example, placed at the mean row.
ABSENT_WEIGHT = 0.5
# This many columns cost little more than one. More would be solved before they prove hopeless.
COLUMNS = 3
# How far a start may be extrapolated, in multiples of the gap between the two penalties before.
MAX_AHEAD = 3
MIN_CURVATURE = 1e-7


class Descent:
    """Minimises mean loss + penalty / 2 x |W|^2, with the bias free."""

    def __init__(self, train: Split, loss: Loss) -> None:
        self.train, self.loss = train, loss
        rows = train.rows
        self._tall = rows if isinstance(rows, DenseRows) and hessians_pay(rows, loss) else None
        self.at_once = 1 if self._tall else max(COLUMNS // loss.size, 1)

    def solve(
        self, penalties: Sequence[float], earlier: Sequence[tuple[float, Fit]] = ()
    ) -> list[Fit]:
        mean, factors = self.train.rows.mean, None
        start = torch.stack([self._start(penalty, earlier) for penalty in penalties])
        if self._tall and earlier:
            factors = hessian_factors(
                self._tall, self.train.labels, self.loss, start[0], penalties[0]
            )
        problems = _Objectives(self.train, self.loss, mean.new_tensor(penalties), factors)
        points, values, converged = minimise(problems, start.flatten(1))
        return [
            Fit.through(mean, point[:, -1], point[:, :-1], float(value), bool(done))
            for point, value, done in zip(points.view_as(start), values, converged, strict=True)
        ]

    def _start(self, penalty: float, earlier: Sequence[tuple[float, Fit]]) -> Tensor:
        """[size, dim + 1]. Weights grow about evenly with the log of the penalty."""
        mean = self.train.rows.mean
        points = [torch.column_stack([fit.weights, fit.outputs_at(mean)]) for _, fit in earlier]
        if len(points) < 2:
            return points[0] if points else mean.new_zeros(self.loss.size, len(mean) + 1)
        (before, _), (last, _) = earlier
        ahead = math.log(last / penalty) / math.log(before / last)
        return points[0].lerp(points[1], 1 + min(ahead, MAX_AHEAD))


class _Objectives:
    """One for each penalty. A point is [size, dim + 1], flattened: weights, and then the bias."""

    def __init__(self, train: Split, loss: Loss, penalties: Tensor, factors: Tensor | None) -> None:
        self.rows, self.labels, self.loss = train.rows, train.labels, loss
        self.penalties, self.factors = penalties.view(-1, 1, 1), factors
        self.absent = loss.absent(train.labels)

    def evaluate(self, points: Tensor, which: Tensor) -> Evaluation:
        weights, bias = self._parts(points)
        flat, count = weights.flatten(0, 1).contiguous(), max(self.rows.count, 1)
        total = torch.zeros_like(which, dtype=torch.float64)
        by_weights, by_bias = torch.zeros_like(flat), torch.zeros_like(bias[..., 0])
        curvature = torch.zeros_like(by_bias)
        for block, labels in self.rows.labelled(self.labels):
            terms = self.loss.terms(block.outputs(flat).unflatten(0, bias.shape[:2]) + bias, labels)
            total += terms.total
            by_weights += block.weighted_sums(terms.slopes.flatten(0, 1))
            by_bias += terms.slopes.sum(2)
            curvature += terms.curvature.sum(2)
        if len(self.absent):
            terms = self.loss.terms(bias.expand(-1, -1, len(self.absent)), self.absent)
            total += ABSENT_WEIGHT * terms.total
            by_bias += ABSENT_WEIGHT * terms.slopes.sum(2)
            curvature += ABSENT_WEIGHT * terms.curvature.sum(2)
        pull = self.penalties[which] * weights
        gradient = [pull.add(by_weights.view_as(pull), alpha=1 / count), by_bias[..., None] / count]
        return Evaluation(
            total / count + (pull * weights).sum((1, 2)) / 2,
            torch.cat(gradient, 2).flatten(1),
            curvature[..., None] / count + MIN_CURVATURE * self.loss.gain,
        )

    def precondition(self, vectors: Tensor, curvature: Tensor, which: Tensor) -> Tensor:
        """As if no output had a bearing on another."""
        if self.factors is None:  # And as if all rows had the mean curvature.
            weights, bias = self._parts(vectors)
            curvature, penalties = curvature[:, None], self.penalties[which, None]
            weights = self.rows.spectrum.solve(weights.contiguous(), curvature, penalties)
            scaled = torch.cat([weights, bias / curvature], 3)
        else:
            columns = vectors.unflatten(2, (self.loss.size, -1)).permute(0, 2, 3, 1)
            half = torch.linalg.solve_triangular(self.factors, columns, upper=False)
            columns = torch.linalg.solve_triangular(self.factors.mT, half, upper=True)
            scaled = columns.permute(0, 3, 1, 2)
        if self.loss.ignores_shifts:  # The best outputs sum to 0, and the way back there is slow.
            scaled -= scaled.mean(2, keepdim=True)
        return scaled.flatten(2)

    def _parts(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Weights [..., size, dim] and bias [..., size, 1]."""
        points = points.unflatten(-1, (self.loss.size, -1))
        return points[..., :-1], points[..., -1:]
