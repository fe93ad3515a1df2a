"""Choosing the penalty on dev data."""

import math
from collections.abc import Sequence
from typing import Protocol

from probes.solvers.linear.fits import Fit, Solution, Split
from probes.solvers.linear.objectives import Loss
from probes.solvers.linear.rows import Rows

# Automatic penalties, in half decades from the features' scale: the first ten, and each widening.
FIRST = range(2, -8, -1)
STRONGER = (range(5, 2, -1), range(8, 5, -1))
WEAKER = (range(-8, -11, -1), range(-11, -14, -1))
# Once dev loss is this many times the best, weaker penalties only overfit more, and cost the most.
HOPELESS = 1.05


class Solver(Protocol):
    at_once: int
    """How many penalties are best solved together."""

    def solve(
        self, penalties: Sequence[float], earlier: Sequence[tuple[float, Fit]] = ()
    ) -> list[Fit]:
        """`earlier`: up to two fits to start from, with their penalties, from the stronger."""


def checked(penalties: Sequence[float] | None) -> list[float] | None:
    """From the strongest, each once."""
    if penalties is None:
        return None
    if not (len(penalties) and all(0 < penalty < math.inf for penalty in penalties)):
        raise ValueError(f"Penalties must be one or more numbers above 0, not {list(penalties)}.")
    return sorted(set(map(float, penalties)), reverse=True)


def search(
    solver: Solver, train: Rows, dev: Split, loss: Loss, penalties: Sequence[float] | None
) -> tuple[Fit, Solution]:
    """The fit with the best dev loss, among `checked` penalties or else automatic ones."""
    path = _Path(solver, dev, loss)
    if penalties is not None:
        path.descend(penalties)
    else:
        # The mean eigenvalue that is not 0. For many rows of standardised features, it is 1.
        scale = loss.gain * train.variance / max(min(train.count, len(train.mean)), 1)
        middle = round(2 * math.log10(scale or 1))

        def at(steps: range) -> list[float]:
            return [10 ** ((middle + step) / 2) for step in steps]

        path.descend(at(FIRST))
        for end, widenings in ((max, STRONGER), (min, WEAKER)):
            for steps in widenings:
                if path.best == end(path.losses):
                    path.descend(at(steps))
    fit, pairs = path.best_fit, tuple(sorted(path.losses.items(), reverse=True))
    assert fit is not None
    return fit, Solution(path.best, path.losses[path.best], fit.objective, fit.converged, pairs)


class _Path:
    """The dev loss of each penalty solved so far. Only the best fit and the latest two are kept."""

    def __init__(self, solver: Solver, dev: Split, loss: Loss) -> None:
        self.solver, self.dev, self.loss = solver, dev, loss
        self.losses: dict[float, float] = {}
        self.best_fit: Fit | None = None
        self.latest: list[tuple[float, Fit]] = []

    @property
    def best(self) -> float:
        return min(self.losses, key=self.losses.__getitem__)

    def descend(self, penalties: Sequence[float]) -> None:
        """Solve from the strongest penalty on, until the rest are hopeless."""
        width = self.solver.at_once
        for start in range(0, len(penalties), width):
            some = penalties[start : start + width]
            fits = self.solver.solve(some, [own for own in self.latest if own[0] > some[0]])
            self.latest = [*self.latest, *zip(some, fits, strict=True)][-2:]
            self.losses.update(zip(some, self.dev.mean_losses(fits, self.loss), strict=True))
            if self.best in some:
                self.best_fit = fits[some.index(self.best)]
            if self.best >= some[-1] and self.losses[some[-1]] > HOPELESS * self.losses[self.best]:
                return
