"""Penalised linear models, by preconditioned L-BFGS.

The usual preconditioner is the covariance of all rows. But near the optimum, a class's curvature
comes from the few rows where it is in doubt. So on many rows each output gets a Hessian instead,
which is dear to make, and saves most passes.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional

from probes.solvers.linear.lbfgs import Evaluation, minimise
from probes.solvers.linear.objectives import CrossEntropy, Loss
from probes.solvers.linear.rows import DenseRows, Rows
from probes.solvers.linear.search import LinearFit, Request

SAMPLES_PER_FEATURE = 4
MIN_ROWS = 4096
MAX_CELLS = 50_000_000
# Added to the diagonal, as a share of it, to outweigh float32's rounding.
JITTER = 1e-4


# A free bias would give a class that training lacks no probability at all. So such a class counts
# as this much of an example, placed at the mean row.
ABSENT_WEIGHT = 0.5
# This many columns cost little more than one. More would be solved before they prove hopeless.
COLUMNS = 3
# How far a start may be extrapolated, in multiples of the gap between the two penalties before.
MAX_AHEAD = 3
# Hessians serve any penalty within this factor of their own.
NEAR = 4
MIN_CURVATURE = 1e-7
# The share of its objective that a fit may still expect to gain.
TOLERANCE, ROUGH_TOLERANCE = 1e-5, 1e-3
# In multiples of the features' summed variance. Past it the weights shrink, but no longer turn.
MAX_PENALTY = 1e4
# Logits that vary less than this are rounded to ties once float32 adds the bias.
MIN_SPREAD = 1e-4
# A smaller correlation of features and labels is rounding.
MIN_CORRELATION = 1e-7


class Descent:
    """Minimises mean loss + penalty / 2 x |W|^2, with the bias free.

    `sources` have one shape and the same `labels` [rows]. On small ones, most of a pass is the
    overhead of each operation, which they share.
    """

    def __init__(
        self,
        sources: Sequence[Rows],
        labels: Tensor,
        loss: Loss,
        on_pass: Callable[[], object] = lambda: None,
    ) -> None:
        self.sources, self.labels, self.loss, self.on_pass = sources, labels, loss, on_pass
        rows = sources[0]
        tall = rows if isinstance(rows, DenseRows) and hessians_pay(rows, loss) else None
        self._tall = tall if len(sources) == 1 else None
        self._kept: tuple[float, Tensor] | None = None
        self.at_once = 1 if self._tall else max(COLUMNS // loss.size, 1)

    @torch.inference_mode()
    def solve(self, requests: Sequence[Request], *, rough: bool = False) -> list[LinearFit]:
        start, factors = torch.stack([self._start(request) for request in requests]), None
        if self._tall and requests[0].earlier:
            factors = self._factors(self._tall, start[0], self._capped(requests[0]))
        sources = [self.sources[request.source] for request in requests]
        penalties = start.new_tensor([self._capped(request) for request in requests])
        problems = _Objectives(sources, self.labels, self.loss, penalties, factors)
        tolerance = ROUGH_TOLERANCE if rough else TOLERANCE
        points, values, converged = minimise(problems, start.flatten(1), tolerance, self.on_pass)
        if isinstance(self.loss, CrossEntropy) and not rough:
            for rows, point, penalty in zip(sources, points.view_as(start), penalties, strict=True):
                point[:, :-1] *= self._stretch(rows, point[:, :-1], float(penalty))
        return [
            LinearFit.through(rows.mean, point[:, -1], point[:, :-1], value, done)
            for rows, point, value, done in zip(
                sources, points.view_as(start), values.tolist(), converged.tolist(), strict=True
            )
        ]

    def _capped(self, request: Request) -> float:
        scale = self.loss.gain * self.sources[request.source].variance
        return min(request.penalty, MAX_PENALTY * (scale or 1))

    def _stretch(self, rows: Rows, weights: Tensor, penalty: float) -> float:
        """The factor that keeps the ranking by `weights` [size, dim] in float32.

        It is 1 unless the probabilities are all but constant, and 0 if there is nothing to rank by.
        """
        blocks = rows.labelled(self.labels)
        squares = sum(float(block.outputs(weights).double().square().sum()) for block, _ in blocks)
        spread = math.sqrt(self.loss.gain * squares / max(rows.count, 1))
        if not spread < MIN_SPREAD:
            return 1
        # At the optimum, the penalty's pull is the covariance of the features with the errors.
        pull = penalty * float((rows.norm_gradient(weights).double() * weights).sum().abs().sqrt())
        has_signal = pull > MIN_CORRELATION * math.sqrt(self.loss.gain * rows.variance)
        return MIN_SPREAD / spread if spread and has_signal else 0

    def _factors(self, rows: DenseRows, point: Tensor, penalty: float) -> Tensor:
        """The Hessians' factors at `point` [size, dim + 1], or the last ones if they are near."""
        if self._kept is None or not 1 / NEAR < self._kept[0] / penalty < NEAR:
            self._kept = penalty, hessian_factors(rows, self.labels, self.loss, point, penalty)
        return self._kept[1]

    def _start(self, request: Request) -> Tensor:
        """[size, dim + 1]. Weights grow about evenly with the log of the penalty."""
        source, penalty, earlier = request
        mean = self.sources[source].mean
        points = [torch.column_stack([fit.weights, fit.outputs_at(mean)]) for _, fit in earlier]
        if len(points) < 2:
            return points[0] if points else mean.new_zeros(self.loss.size, len(mean) + 1)
        (before, _), (last, _) = earlier
        ahead = math.log(last / penalty) / math.log(before / last)
        return points[0].lerp(points[1], 1 + min(ahead, MAX_AHEAD))


class _Objectives:
    """One for each source and penalty. A point is [size, dim + 1], flattened: weights, and bias."""

    def __init__(
        self,
        sources: Sequence[Rows],
        labels: Tensor,
        loss: Loss,
        penalties: Tensor,
        factors: Tensor | None,
    ) -> None:
        self.sources, self.labels, self.loss = sources, labels, loss
        self.penalties, self.factors = penalties.view(-1, 1, 1), factors
        self.absent = loss.absent(labels)

    def evaluate(self, points: Tensor, which: Tensor) -> Evaluation:
        weights, bias = self._parts(points)
        flat, count = weights.flatten(0, 1).contiguous(), max(len(self.labels), 1)
        sources, sizes = self._runs(which)
        columns = [size * self.loss.size for size in sizes]
        total = torch.zeros_like(which, dtype=torch.float64)
        by_weights, by_bias = torch.zeros_like(flat), torch.zeros_like(bias[..., 0])
        curvature = torch.zeros_like(by_bias)
        for parts in zip(*(rows.labelled(self.labels) for rows in sources), strict=True):
            blocks, (labels, *_) = zip(*parts, strict=True)
            pairs = zip(blocks, flat.split_with_sizes(columns), strict=True)
            outputs = _joined([block.outputs(part) for block, part in pairs])
            terms = self.loss.terms(outputs.unflatten(0, bias.shape[:2]) + bias, labels)
            total += terms.total
            pairs = zip(blocks, terms.slopes.flatten(0, 1).split_with_sizes(columns), strict=True)
            by_weights += _joined([block.weighted_sums(part) for block, part in pairs])
            by_bias += terms.slopes.sum(2)
            curvature += terms.curvature.sum(2)
        if len(self.absent):
            terms = self.loss.terms(bias.expand(-1, -1, len(self.absent)), self.absent)
            total += ABSENT_WEIGHT * terms.total
            by_bias += ABSENT_WEIGHT * terms.slopes.sum(2)
            curvature += ABSENT_WEIGHT * terms.curvature.sum(2)
        pull = self.penalties[which] * sources[0].norm_gradient(weights)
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
            sources, sizes = self._runs(which)
            given = (weights.contiguous(), curvature, penalties)
            runs = zip(sources, *(part.split_with_sizes(sizes) for part in given), strict=True)
            weights = _joined([rows.precondition(*parts) for rows, *parts in runs])
            scaled = torch.cat([weights, bias / curvature], 3)
        else:
            columns = vectors.unflatten(2, (self.loss.size, -1)).permute(0, 2, 3, 1)
            half = torch.linalg.solve_triangular(self.factors, columns, upper=False)
            columns = torch.linalg.solve_triangular(self.factors.mT, half, upper=True)
            scaled = columns.permute(0, 3, 1, 2)
        if self.loss.ignores_shifts:  # The best outputs sum to 0, and the way back there is slow.
            scaled -= scaled.mean(2, keepdim=True)
        return scaled.flatten(2)

    def _runs(self, which: Tensor) -> tuple[list[Rows], list[int]]:
        """The sources of these problems, and how many in a row each has."""
        sources = (self.sources[index] for index in which.tolist())
        runs = [(rows, len(list(run))) for rows, run in groupby(sources)]
        return [rows for rows, _ in runs], [size for _, size in runs]

    def _parts(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Weights [..., size, dim] and bias [..., size, 1]."""
        points = points.unflatten(-1, (self.loss.size, -1))
        return points[..., :-1], points[..., -1:]


def _joined(parts: list[Tensor]) -> Tensor:
    """`torch.cat`, which would copy a single part."""
    return parts[0] if len(parts) == 1 else torch.cat(parts)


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
        for block, gold in rows.labelled(labels):
            outputs = block.outputs(point[:, :-1]) + point[:, -1:]
            yield block.matrix, loss.terms(outputs[None], gold).curvature[0]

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
