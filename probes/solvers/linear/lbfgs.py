"""L-BFGS on several convex problems at once, so that they share each pass over the data."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

HISTORY, MIN_HISTORY = 10, 3
# A history that would be larger holds fewer steps.
HISTORY_BYTES = 1_000_000_000
MAX_PASSES = 1000
# A smaller gain than this is lost in float32.
RESOLUTION = 1e-9


class Evaluation(NamedTuple):
    """Each is [problems, ...]."""

    value: Tensor
    gradient: Tensor
    curvature: Tensor
    """Whatever `precondition` needs to know of the point."""


class Problems(Protocol):
    """`which` [problems] says which problems the rows of the other arguments belong to."""

    def evaluate(self, points: Tensor, which: Tensor) -> Evaluation: ...

    def precondition(self, vectors: Tensor, curvature: Tensor, which: Tensor) -> Tensor:
        """A guess at the inverse Hessian, times `vectors` [problems, count, size]."""


class Minima(NamedTuple):
    points: Tensor
    values: Tensor
    converged: Tensor


def minimise(
    problems: Problems, start: Tensor, tolerance: float, on_pass: Callable[[], object]
) -> Minima:
    """start: [problems, size].

    A problem is solved, and costs nothing more, once it expects to gain less than `tolerance` times
    its objective.
    """
    which = torch.arange(len(start), device=start.device)
    points, here = start, problems.evaluate(start, which)
    minima = Minima(start.clone(), here.value.clone(), torch.zeros_like(which, dtype=torch.bool))
    history, reach = _History(start), torch.ones_like(start[:, 0])

    def precondition(vectors: Tensor) -> Tensor:
        return problems.precondition(vectors, here.curvature, which)

    for _ in range(MAX_PASSES):
        direction = -history.inverse_hessian(here.gradient, precondition)
        slope = torch.linalg.vecdot(direction, here.gradient)
        solved = slope.abs() / 2 < tolerance * here.value + RESOLUTION
        if solved.any():
            # However little there is to gain, zeros would not rank as the optimum does.
            reached = torch.where(points.any(1, keepdim=True), points, direction)
            for column, found in zip(minima, (reached, here.value, solved), strict=True):
                column[which[solved]] = found[solved]
            if solved.all():
                return minima
            left = (~solved).nonzero()[:, 0]
            which, points, direction, slope, reach = (
                part[left] for part in (which, points, direction, slope, reach)
            )
            here = Evaluation(*(part[left] for part in here))
            history.keep(left)

        step = direction * reach[:, None]
        trial = points + step
        there = problems.evaluate(trial, which)
        on_pass()
        history.add(step, there.gradient - here.gradient)  # A step too far still shows curvature.
        # Ground that still falls proves a gain, even one that rounding hides in the value.
        better = (there.value <= here.value + 1e-4 * reach * slope) | (
            torch.linalg.vecdot(step, there.gradient) < 0
        )
        if not better.all():
            for new, old in zip((trial, *there), (points, *here), strict=True):
                new[~better] = old[~better]
        points, here, reach = trial, there, torch.where(better, 1, reach / 2)
    minima.points[which], minima.values[which] = points, here.value
    return minima


class _History:
    """The latest steps and their changes of gradient, in a ring: [problems, length, size]."""

    def __init__(self, points: Tensor) -> None:
        self.length = max(min(HISTORY, HISTORY_BYTES // (2 * points[0].nbytes)), MIN_HISTORY)
        self.steps = points.new_empty(len(points), self.length, points.shape[1])
        self.changes = torch.empty_like(self.steps)
        self.products = points.new_zeros(len(points), self.length, self.length)
        """Each step times each change that is no older. The rest are zero."""
        self.added = 0

    def keep(self, which: Tensor) -> None:
        self.steps, self.changes = self.steps[which], self.changes[which]
        self.products = self.products[which]

    def add(self, step: Tensor, change: Tensor) -> None:
        slot = self.added % self.length
        self.added += 1
        steps, changes, products = self._filled()
        curved = torch.linalg.vecdot(step, change)[:, None] > 0  # Only rounding makes it false.
        torch.mul(step, curved, out=steps[:, slot])
        torch.mul(change, curved, out=changes[:, slot])
        products[:, slot] = 0
        products[:, :, slot] = (changes[:, slot, None] @ steps.mT)[:, 0]

    def inverse_hessian(self, gradient: Tensor, guess: Callable[[Tensor], Tensor]) -> Tensor:
        """Times `gradient` [problems, size]: the two-loop recursion, each loop as a product."""
        row = gradient[:, None]
        if not self.added:
            return guess(row)[:, 0]
        steps, changes, products = self._filled()
        diagonal = products.diagonal(dim1=1, dim2=2)[:, None]
        # Oldest first, the products are triangular. A slot of zeros gets a 1, and so adds nothing.
        triangle = products + torch.diag_embed(diagonal[:, 0] == 0)
        inverse = torch.linalg.inv_ex(triangle.double()).inverse.to(row.dtype)
        first = row @ steps.mT @ inverse.mT
        latest = (self.added - 1) % self.length
        change = changes[:, latest, None]
        row, guessed = guess(torch.cat([row - first @ changes, change], 1)).chunk(2, 1)
        # The guess is scaled to match the curvature that the latest step met.
        row = row * (diagonal[..., latest, None] / (guessed @ change.mT)).nan_to_num(1)
        second = (first * diagonal - row @ changes.mT) @ inverse
        return torch.baddbmm(row, second, steps)[:, 0]

    def _filled(self) -> tuple[Tensor, Tensor, Tensor]:
        """Slots that were never written take neither time nor memory."""
        used = slice(self.added)
        return self.steps[:, used], self.changes[:, used], self.products[:, used, used]
