"""Linear probes that are solved, not trained: regression at its optimum, and class means."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from probes.batches import Batch, Member
from probes.modules.bank import ProbeBank
from probes.modules.regression import RegressionProbe
from probes.solvers.linear.descent import Descent, hessians_pay
from probes.solvers.linear.objectives import Logistic, ReadoutSoftmax
from probes.solvers.linear.problems import Design, LinearMap, linear_map, solve_designs
from probes.solvers.linear.rows import DenseRows
from probes.solvers.linear.search import (
    LinearFit,
    Minimiser,
    Request,
    Ridge,
    Solution,
    Split,
    checked,
    eigenbasis,
    search,
)

# With more outputs, members that are solved together would save little time and take much memory.
MAX_SHARED_OUTPUTS = 32


class ExactFit(Callback):
    """Give each linear member the weights that minimise mean loss + penalty / 2 x |W|^2.

    Use it with `Trainer(max_epochs=0)`. Each member takes the one of `penalties` with the best dev
    loss. Without any, it tries ten, and more while the best is at an end. They are solved from the
    strongest, and the rest are left out once dev loss has risen well above its best. Those that
    clearly lose are solved only roughly. `solutions` has each member's `penalty` and `dev_loss`.

    Features are kept on the bank's device up to `memory` bytes: by default 4 GB, or half of what is
    free on a GPU. Beyond that they are read again for each pass, to the same optimum.
    """

    def __init__(
        self, penalties: Sequence[float] | None = None, *, memory: float | None = None
    ) -> None:
        self.penalties = checked(penalties)
        self.memory = memory
        self.settled: dict[int, float] = {}
        """By member, a penalty that takes the place of the search."""
        self.solutions: list[Solution] = []
        """By member, from the last fit."""

    def on_fit_start(self, trainer: Trainer, bank: Any) -> None:
        maps = [linear_map(bank, network) for network in bank.networks]

        def solve(designs: list[Design]) -> dict[int, Solution]:
            is_ridge, solutions = isinstance(bank, RegressionProbe), {}
            for solver, members in _ridges(designs) if is_ridge else _descents(designs, bank, maps):
                splits = [
                    (design.train, design.splits(index)[1]) for index, design in members.items()
                ]
                tried = [
                    [self.settled[i]] if i in self.settled else self.penalties for i in members
                ]
                found = search(solver, splits, maps[min(members)].loss, tried)
                for index, (fit, solution) in zip(members, found, strict=True):
                    maps[index].fill(fit)
                    solutions[index] = solution
            return solutions

        data = trainer.datamodule  # type: ignore[attr-defined]
        self.solutions = solve_designs(bank, data, self.memory, solve)


def _ridges(designs: Iterable[Design]) -> Iterator[tuple[Minimiser, dict[int, Design]]]:
    """A solver for each member."""
    for design in designs:
        basis = eigenbasis(design.train)
        for index, (targets, _) in design.labels.items():
            yield Ridge(design.train, targets, basis), {index: design}


def _descents(
    designs: Iterable[Design], bank: ProbeBank, maps: Sequence[LinearMap]
) -> Iterator[tuple[Minimiser, dict[int, Design]]]:
    """A solver for each set of members that differ only in their features, such as layers."""
    alike: dict[object, dict[int, Design]] = {}
    for design in designs:
        for index in design.labels:
            loss = maps[index].loss
            kind = (bank.members[index].labels, len(design.train.mean), type(loss), loss.size)
            alone = (
                isinstance(loss, ReadoutSoftmax)  # Each has class vectors of its own.
                or loss.size > MAX_SHARED_OUTPUTS
                or hessians_pay(design.train, loss)
            )
            alike.setdefault(index if alone else kind, {})[index] = design
    for members in alike.values():
        first, sources = min(members), [design.train for design in members.values()]
        yield Descent(sources, members[first].labels[first][0], maps[first].loss), members


class ClassMeans(Callback):
    """Point each member from one class's mean to the other's, in the model's own coordinates.

    Use it with `Trainer(max_epochs=0)`. Scale and offset come from a logistic regression on the
    training rows' places along that direction. `memory` is as in `ExactFit`.
    """

    def __init__(self, *, memory: float | None = None) -> None:
        self.memory = memory
        self.solutions: list[Solution] = []
        """By member, from the last fit. The objective is that of the scale and offset."""

    def on_fit_start(self, trainer: Trainer, bank: Any) -> None:
        maps = [linear_map(bank, network) for network in bank.networks]
        if not all(isinstance(mapped.loss, Logistic) for mapped in maps):
            raise ValueError("Class means need a classifier of two classes, with no readout.")
        data = trainer.datamodule  # type: ignore[attr-defined]
        example = next(iter(data.block(0, 1)))

        def solve(designs: list[Design]) -> dict[int, Solution]:
            solutions = {}
            by_member = {index: design for design in designs for index in design.labels}
            for index, design in by_member.items():
                train, dev = design.splits(index)
                direction = _difference(train)
                if data.statistics is not None:
                    # Once to undo the standardising of the means, and once that of the inputs.
                    deviation = _as_input(data.statistics.deviation, bank.members[index], example)
                    direction *= deviation.to(direction).square()
                fit = _calibrated(direction, train)
                maps[index].fill(fit)
                [dev_loss] = dev.mean_losses([fit], Logistic())
                solutions[index] = Solution(None, dev_loss, fit.objective, fit.converged)
            return solutions

        self.solutions = solve_designs(bank, data, self.memory, solve)


def _difference(train: Split) -> Tensor:
    """[1, dim]: a positive multiple of the second class's mean less the first's, or else 0."""
    labels = train.labels.to(train.rows.mean)[None]
    parts = train.rows.labelled(labels - labels.mean())
    return torch.stack([block.weighted_sums(shares) for block, shares in parts]).mean(0)


def _as_input(values: Tensor, member: Member, example: Batch) -> Tensor:
    """[sources, width] to [1, dim], joined as the member's inputs are in batches like `example`."""
    joined = values.repeat(1, example["features"].shape[-1] // values.shape[-1])
    pairs = {"pairs": torch.zeros(1, 2, dtype=torch.long)} if "pairs" in example else {}
    return member.inputs({"features": joined[:, None], **pairs})


def _calibrated(direction: Tensor, train: Split) -> LinearFit:
    direction = direction / (direction.abs().max() or 1)
    count, blocks = max(train.rows.count, 1), train.rows.labelled(train.labels)
    places = torch.cat([block.outputs(direction) for block, _ in blocks], 1).T
    spread = float(places.norm()) / count**0.5 or 1
    line = DenseRows([places / spread])
    # A standard normal prior on the slope keeps it finite where the classes do not overlap.
    [fit] = Descent([line], train.labels, Logistic()).solve([Request(0, 1 / count)])
    weights = fit.weights / spread * direction
    return LinearFit.through(train.rows.mean, fit.bias, weights, fit.objective, fit.converged)
