"""Logistic and ridge regression, solved to their optimum."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from lightning.pytorch import Callback, Trainer

from probes.modules.bank import ProbeBank
from probes.modules.regression import RegressionProbe
from probes.solvers.linear.descent import Descent
from probes.solvers.linear.fits import Solution
from probes.solvers.linear.hessians import hessians_pay
from probes.solvers.linear.linear_maps import LinearMap, linear_map
from probes.solvers.linear.objectives import ReadoutSoftmax
from probes.solvers.linear.reading import Group, solve_groups
from probes.solvers.linear.ridge import Ridge, eigenbasis
from probes.solvers.linear.search import Solver, checked, search

# With more outputs, members that are solved together would save little time and take much memory.
MAX_SHARED_OUTPUTS = 32


class ExactFit(Callback):
    """Give each linear member the weights that minimise mean loss + penalty / 2 x |W|^2.

    Use it with `Trainer(max_epochs=0)`. Each member takes the one of `penalties` with the best dev
    loss. Without any, it tries ten, and more while the best is at an end. They are solved from the
    strongest, and the rest are left out once dev loss has risen well above its best. Those that
    clearly lose are solved only roughly.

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

        def solve(groups: list[Group]) -> dict[int, Solution]:
            is_ridge, solutions = isinstance(bank, RegressionProbe), {}
            for solver, own in _ridges(groups) if is_ridge else _descents(groups, bank, maps):
                splits = [(group.train, group.splits(index)[1]) for index, group in own.items()]
                tried = [[self.settled[i]] if i in self.settled else self.penalties for i in own]
                found = search(solver, splits, maps[min(own)].loss, tried)
                for index, (fit, solution) in zip(own, found, strict=True):
                    maps[index].fill(fit)
                    solutions[index] = solution
            return solutions

        data = trainer.datamodule  # type: ignore[attr-defined]
        self.solutions = solve_groups(bank, data, self.memory, solve)


def _ridges(groups: Iterable[Group]) -> Iterator[tuple[Solver, dict[int, Group]]]:
    """A solver for each member."""
    for group in groups:
        basis = eigenbasis(group.train)
        for index, (targets, _) in group.labels.items():
            yield Ridge(group.train, targets, basis), {index: group}


def _descents(
    groups: Iterable[Group], bank: ProbeBank, maps: Sequence[LinearMap]
) -> Iterator[tuple[Solver, dict[int, Group]]]:
    """A solver for each set of members that differ only in their features, such as layers."""
    alike: dict[object, dict[int, Group]] = {}
    for group in groups:
        for index in group.labels:
            loss = maps[index].loss
            kind = (bank.members[index].labels, len(group.train.mean), type(loss), loss.size)
            alone = (
                isinstance(loss, ReadoutSoftmax)  # Each has class vectors of its own.
                or loss.size > MAX_SHARED_OUTPUTS
                or hessians_pay(group.train, loss)
            )
            alike.setdefault(index if alone else kind, {})[index] = group
    for own in alike.values():
        first, sources = min(own), [group.train for group in own.values()]
        yield Descent(sources, own[first].labels[first][0], maps[first].loss), own
