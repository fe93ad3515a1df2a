"""The difference of two class means as a probe (Marks and Tegmark 2023)."""

from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from probes.parts import Batch, Member
from probes.solvers.linear.descent import Descent
from probes.solvers.linear.fits import Fit, Request, Solution, Split
from probes.solvers.linear.linear_maps import linear_map
from probes.solvers.linear.objectives import Logistic
from probes.solvers.linear.reading import Group, inputs_of, solve_groups
from probes.solvers.linear.rows import DenseRows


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
        if not all(isinstance(own.loss, Logistic) for own in maps):
            raise ValueError("Class means need a classifier of two classes, with no readout.")
        data = trainer.datamodule  # type: ignore[attr-defined]
        example = next(iter(data.block(0, 1)))

        def solve(groups: list[Group]) -> dict[int, Solution]:
            solutions = {}
            by_member = {index: group for group in groups for index in group.labels}
            for index, group in by_member.items():
                train, dev = group.splits(index)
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

        self.solutions = solve_groups(bank, data, self.memory, solve)


def _difference(train: Split) -> Tensor:
    """[1, dim]: a positive multiple of the second class's mean less the first's, or else 0."""
    labels = train.labels.to(train.rows.mean)[None]
    parts = train.rows.labelled(labels - labels.mean())
    return torch.stack([block.weighted_sums(shares) for block, shares in parts]).mean(0)


def _as_input(values: Tensor, member: Member, example: Batch) -> Tensor:
    """[sources, width] to [1, dim], joined as the member's inputs are in batches like `example`."""
    joined = values.repeat(1, example["features"].shape[-1] // values.shape[-1])
    pairs = {"pairs": torch.zeros(1, 2, dtype=torch.long)} if "pairs" in example else {}
    return inputs_of(member, {"features": joined[:, None], **pairs})


def _calibrated(direction: Tensor, train: Split) -> Fit:
    direction = direction / (direction.abs().max() or 1)
    count, blocks = max(train.rows.count, 1), train.rows.labelled(train.labels)
    places = torch.cat([block.outputs(direction) for block, _ in blocks], 1).T
    spread = float(places.norm()) / count**0.5 or 1
    line = DenseRows([places / spread])
    # A standard normal prior on the slope keeps it finite where the classes do not overlap.
    [fit] = Descent([line], train.labels, Logistic()).solve([Request(0, 1 / count)])
    weights = fit.weights / spread * direction
    return Fit.through(train.rows.mean, fit.bias, weights, fit.objective, fit.converged)
