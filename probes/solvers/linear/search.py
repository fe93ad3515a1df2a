"""Choosing the penalty on dev data: what a solver is asked, what it answers, and the search.

`Ridge` is the solver with a closed form. `Descent`, in descent.py, is the other.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from probes.solvers.linear.objectives import Loss
from probes.solvers.linear.rows import DenseRows, Rows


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


class LinearFit(NamedTuple):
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
    ) -> "LinearFit":
        """The fit with these weights that maps `row` [dim] to `outputs` [size]."""
        return cls(weights, outputs - weights.double() @ row.double(), objective, converged)


class Request(NamedTuple):
    """One fit that is asked of a solver."""

    source: int
    """Which of the solver's sets of rows it is for."""
    penalty: float
    earlier: Sequence[tuple[float, LinearFit]] = ()
    """Up to two fits to start from, with their penalties, from the stronger."""


class Split(NamedTuple):
    rows: Rows
    labels: Tensor
    """[rows]. Each row has a target."""

    def mean_losses(self, fits: Sequence[LinearFit], loss: Loss) -> list[float]:
        """As a probe reports them."""
        weights = torch.cat([fit.weights for fit in fits])
        bias = torch.stack([fit.outputs_at(self.rows.mean) for fit in fits])[..., None]
        totals = [
            loss.reported(block.outputs(weights).unflatten(0, bias.shape[:2]) + bias, labels)
            for block, labels in self.rows.labelled(self.labels)
        ]
        return (torch.stack(totals).sum(0) / max(self.rows.count, 1)).tolist()


# Automatic penalties, in half decades from the features' scale: the first ten, and each widening.
FIRST = range(2, -8, -1)
STRONGER = (range(5, 2, -1), range(8, 5, -1))
WEAKER = (range(-8, -11, -1), range(-11, -14, -1))


class Margin(NamedTuple):
    """A share of the best dev loss. It is wider on few rows, where chance moves that loss more."""

    least: float
    chance: float
    """Divided by the root of the number of rows."""


# Beyond this, weaker penalties only overfit more, and cost the most.
HOPELESS = Margin(0.05, 3)
# Within this, a rough fit may yet win.
CLOSE = Margin(0.02, 1)


class Minimiser(Protocol):
    at_once: int
    """How many penalties of a source are best solved together."""

    def solve(self, requests: Sequence[Request], *, rough: bool = False) -> list[LinearFit]:
        """`rough` fits may stop short of the optimum."""


def checked(penalties: Sequence[float] | None) -> list[float] | None:
    """From the strongest, each once."""
    if penalties is None:
        return None
    if not (len(penalties) and all(0 < penalty < math.inf for penalty in penalties)):
        raise ValueError(f"Penalties must be one or more numbers above 0, not {list(penalties)}.")
    return sorted(set(map(float, penalties)), reverse=True)


def search(
    solver: Minimiser,
    splits: Sequence[tuple[Rows, Split]],
    loss: Loss,
    penalties: Sequence[Sequence[float] | None],
    *,
    choose_roughly: bool = False,
) -> list[tuple[LinearFit, Solution]]:
    """The fit with the best dev loss, among `checked` penalties or else automatic ones.

    `splits` are the training rows and the dev split of each of the solver's sources, and
    `penalties` are by source too. To `choose_roughly` is to choose among rough fits and finish
    only the winner, where near ties would each take long.
    """
    paths = [_Path(source, *pair, loss, choose_roughly) for source, pair in enumerate(splits)]
    _descend(solver, {path: penalties[path.source] or path.automatic(FIRST) for path in paths})
    automatic = [path for path in paths if penalties[path.source] is None]
    for end, widenings in ((max, STRONGER), (min, WEAKER)):
        for steps in widenings:
            at_end = [path for path in automatic if path.best == end(path.losses)]
            _descend(solver, {path: path.automatic(steps) for path in at_end})
    if choose_roughly:
        _solve(solver, {path: [path.finishing(path.best)] for path in paths}, rough=False)
    return [path.result() for path in paths]


class _Path:
    """One source's dev loss at each penalty so far, and its fits."""

    def __init__(self, source: int, train: Rows, dev: Split, loss: Loss, roughly: bool) -> None:
        self.source, self.train, self.dev, self.loss = source, train, dev, loss
        self.chooses_roughly = roughly
        self.losses: dict[float, float] = {}
        self.rough: dict[float, LinearFit] = {}
        self.finished: dict[float, LinearFit] = {}
        self.latest: list[tuple[float, LinearFit]] = []

    @property
    def best(self) -> float:
        return min(self.losses, key=self.losses.__getitem__)

    def automatic(self, steps: range) -> list[float]:
        # The mean eigenvalue that is not 0. For many rows of standardised features, it is 1.
        rank = max(min(self.train.count, len(self.train.mean)), 1)
        middle = round(2 * math.log10(self.loss.gain * self.train.variance / rank or 1))
        return [10 ** ((middle + step) / 2) for step in steps]

    def is_hopeless(self, penalty: float) -> bool:
        """Whether all that are weaker than this one can be left out."""
        return penalty < self.best and self._exceeds(penalty, HOPELESS)

    def requests(self, penalties: Sequence[float]) -> list[Request]:
        earlier = [(penalty, fit) for penalty, fit in self.latest if penalty > penalties[0]]
        return [Request(self.source, penalty, earlier) for penalty in penalties]

    def unfinished(self) -> list[Request]:
        """For the rough fits that may yet win."""
        close = [penalty for penalty in self.rough if not self._exceeds(penalty, CLOSE)]
        return [] if self.chooses_roughly else [self.finishing(penalty) for penalty in close]

    def finishing(self, penalty: float) -> Request:
        return Request(self.source, penalty, [(penalty, self.rough[penalty])])

    def record(self, fits: dict[float, LinearFit], *, rough: bool) -> None:
        losses = self.dev.mean_losses(list(fits.values()), self.loss)
        self.losses.update(zip(fits, losses, strict=True))
        if rough:
            self.rough |= fits
            self.latest = [*self.latest, *fits.items()][-2:]
        else:
            self.finished |= fits
            self.rough = {key: fit for key, fit in self.rough.items() if key not in fits}

    def result(self) -> tuple[LinearFit, Solution]:
        best = next(iter(self.finished)) if self.chooses_roughly else self.best
        fit, pairs = self.finished[best], tuple(sorted(self.losses.items(), reverse=True))
        return fit, Solution(best, self.losses[best], fit.objective, fit.converged, pairs)

    def _exceeds(self, penalty: float, margin: Margin) -> bool:
        rows = max(min(self.train.count, self.dev.rows.count), 1)
        share = max(margin.least, margin.chance / math.sqrt(rows))
        return self.losses[penalty] > (1 + share) * self.losses[self.best]


def _descend(solver: Minimiser, waiting: Mapping[_Path, Sequence[float]]) -> None:
    """Solve roughly from the strongest penalty until the rest are hopeless, and finish the best."""
    paths, width = list(waiting), solver.at_once
    while waiting:
        asked = {path: path.requests(penalties[:width]) for path, penalties in waiting.items()}
        _solve(solver, asked, rough=True)
        waiting = {
            path: penalties[width:]
            for path, penalties in waiting.items()
            if penalties[width:] and not path.is_hopeless(penalties[width - 1])
        }
    # Finishing a fit moves its dev loss, which may bring others close to the best.
    while asked := {path: left[:width] for path in paths if (left := path.unfinished())}:
        _solve(solver, asked, rough=False)


def _solve(solver: Minimiser, asked: Mapping[_Path, list[Request]], *, rough: bool) -> None:
    fits = iter(
        solver.solve([request for requests in asked.values() for request in requests], rough=rough)
    )
    for path, requests in asked.items():
        path.record({request.penalty: next(fits) for request in requests}, rough=rough)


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
        moments = torch.stack([gold @ block.matrix.double() for block, gold in parts]).sum(0)
        self.covariances = moments @ self.vectors / rows.count

    def solve(self, requests: Sequence[Request], *, rough: bool = False) -> list[LinearFit]:
        penalties = self.values.new_tensor([request.penalty for request in requests])
        along = self.covariances / (self.values + penalties[:, None])
        objectives = (self.variance - along @ self.covariances) / 2
        weights = (along @ self.vectors.T).to(self.mean.dtype)
        return [
            LinearFit.through(self.mean, self.centre[None], row[None], float(objective))
            for row, objective in zip(weights, objectives, strict=True)
        ]
