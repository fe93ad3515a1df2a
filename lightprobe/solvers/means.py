"""The difference of two class means (Marks and Tegmark 2023)."""

from __future__ import annotations

from typing import TYPE_CHECKING

import probes
from lightprobe.config.schema import Config
from lightprobe.solvers.linear import LinearSolver
from lightprobe_core.errors import UserError

if TYPE_CHECKING:
    from lightprobe.targets.base import Data, Target


class Means(LinearSolver):
    description = (
        "differences of the class means (Marks and Tegmark 2023), with a scale and an offset "
        "fitted to the training data"
    )

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.callback = probes.ClassMeans()

    @classmethod
    def check_target(cls, target: Target[Data], data: Data) -> None:
        if target.loss_unit != "bits" or len(data.classes) > 2:
            found = f"{len(data.classes):,} classes" if data.classes else "quantities"
            raise UserError(
                f"probe.solver=means needs two classes, and the labels are {found}. "
                "Set probe.solver=exact."
            )
