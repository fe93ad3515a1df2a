"""Penalised linear models, by preconditioned L-BFGS."""

from collections.abc import Sequence

import torch
from torch import Tensor

from probes.solvers.fits import Fit, Split
from probes.solvers.lbfgs import Evaluation, minimise
from probes.solvers.objectives import Loss

# A free bias would give a class that training lacks no probability at all. So such a class counts
# as this much of an example, placed at the mean row.
ABSENT_WEIGHT = 0.5
# Up to about this many columns, a product costs little more than reading the rows.
COLUMNS = 16
MIN_CURVATURE = 1e-7


class Descent:
    """Minimises mean loss + penalty / 2 x |W|^2, with the bias free."""

    def __init__(self, train: Split, loss: Loss) -> None:
        self.train, self.loss = train, loss
        self.at_once = max(COLUMNS // loss.size, 1)

    def solve(self, penalties: Sequence[float], near: Fit | None = None) -> list[Fit]:
        mean = self.train.rows.mean
        start = mean.new_zeros(len(penalties), self.loss.size, len(mean) + 1)
        if near is not None:
            start[..., :-1], start[..., -1] = near.weights, near.outputs_at(mean)
        problems = _Objectives(self.train, self.loss, mean.new_tensor(penalties))
        points, values, converged = minimise(problems, start.flatten(1))
        return [
            Fit.through(mean, point[:, -1], point[:, :-1], float(value), bool(done))
            for point, value, done in zip(points.view_as(start), values, converged, strict=True)
        ]


class _Objectives:
    """One for each penalty. A point is [size, dim + 1], flattened: weights, and then the bias."""

    def __init__(self, train: Split, loss: Loss, penalties: Tensor) -> None:
        self.rows, self.labels, self.loss = train.rows, train.labels, loss
        self.penalties = penalties.view(-1, 1, 1)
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
            curvature += terms.curvature
        if len(self.absent):
            terms = self.loss.terms(bias.expand(-1, -1, len(self.absent)), self.absent)
            total += ABSENT_WEIGHT * terms.total
            by_bias += ABSENT_WEIGHT * terms.slopes.sum(2)
            curvature += ABSENT_WEIGHT * terms.curvature
        pull = self.penalties[which] * weights
        gradient = [pull.add(by_weights.view_as(pull), alpha=1 / count), by_bias[..., None] / count]
        return Evaluation(
            total / count + (pull * weights).sum((1, 2)) / 2,
            torch.cat(gradient, 2).flatten(1),
            curvature[..., None] / count + MIN_CURVATURE * self.loss.gain,
        )

    def precondition(self, vectors: Tensor, curvature: Tensor, which: Tensor) -> Tensor:
        """As if all rows had the mean curvature, and no output had a bearing on another."""
        weights, bias = self._parts(vectors)
        weights = self.rows.spectrum.solve(weights, curvature, self.penalties[which])
        scaled = torch.cat([weights, bias / curvature], 2)
        if self.loss.ignores_shifts:  # The best outputs sum to 0, and the way back there is slow.
            scaled -= scaled.mean(1, keepdim=True)
        return scaled.flatten(1)

    def _parts(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Weights [fits, size, dim] and bias [fits, size, 1]."""
        points = points.view(len(points), self.loss.size, -1)
        return points[..., :-1], points[..., -1:]
