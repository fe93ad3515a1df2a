"""Logistic and ridge regression, solved to their optimum."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback, Trainer

from probes.modules.regression import RegressionProbe
from probes.solvers.linear.descent import Descent
from probes.solvers.linear.fits import Solution
from probes.solvers.linear.linear_maps import linear_map
from probes.solvers.linear.reading import Group, solve_groups
from probes.solvers.linear.ridge import Ridge, eigenbasis
from probes.solvers.linear.search import checked, search


class ExactFit(Callback):
    """Give each linear member the weights that minimise mean loss + penalty / 2 x |W|^2.

    Use it with `Trainer(max_epochs=0)`. Each member takes the one of `penalties` with the best dev
    loss. Without any, it tries ten, and more while the best is at an end. They are solved from the
    strongest, and the rest are left out once dev loss has risen 5% above its best.

    Features are kept on the bank's device up to `memory` bytes: by default 4 GB, or half of what is
    free on a GPU. Beyond that they are read again for each pass, with the same result.
    """

    def __init__(
        self, penalties: Sequence[float] | None = None, *, memory: float | None = None
    ) -> None:
        self.penalties = checked(penalties)
        self.memory = memory
        self.solutions: list[Solution] = []
        """By member, from the last fit."""

    def on_fit_start(self, trainer: Trainer, bank: Any) -> None:
        maps = [linear_map(bank, network) for network in bank.networks]

        def solve(group: Group) -> list[Solution]:
            basis = eigenbasis(group.train) if isinstance(bank, RegressionProbe) else None
            solutions = []
            for index in group.labels:
                (train, dev), loss = group.splits(index), maps[index].loss
                solver = Ridge(group.train, train.labels, basis) if basis else Descent(train, loss)
                fit, solution = search(solver, train.rows, dev, loss, self.penalties)
                maps[index].fill(fit)
                solutions.append(solution)
            return solutions

        data = trainer.datamodule  # type: ignore[attr-defined]
        self.solutions = solve_groups(bank, data, self.memory, solve)
