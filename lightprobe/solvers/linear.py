"""What the solvers share that find a linear probe's weights without training steps."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from lightprobe.config import registry
from lightprobe.config.schema import Config
from lightprobe.outcome import Outcome
from lightprobe.solvers.base import Solver
from lightprobe_core.errors import UserError

if TYPE_CHECKING:
    from lightning.pytorch import Callback

    from probes import ClassMeans, ExactFit


class LinearSolver(Solver):
    defaults: Mapping[str, object] = {
        "probe.kind": "linear",
        "trainer.precision": "float32",
        "headline": "auto",
        "text_only": True,
    }
    needs_dev = False
    callback: ExactFit | ClassMeans

    @classmethod
    def check(cls, config: Config) -> None:
        is_tree = registry.task_entry(config.task).is_structural
        if is_tree or config.probe.kind != "linear":
            cause = f"task={config.task}" if is_tree else f"probe.kind={config.probe.kind}"
            raise UserError(
                f"probe.solver={config.probe.solver} is for linear classifiers and regressions. "
                f"With {cause}, set probe.solver=adam."
            )

    def callbacks(self) -> list[Callback]:
        return [self.callback]

    def outcome(self, member: int, trivial_loss: float) -> Outcome:
        found = self.callback.solutions[member]
        outcome = Outcome(training={"dev_loss": found.dev_loss, "objective": found.objective})
        outcome.flags |= set() if found.converged else {"unsolved"}
        if found.penalty is not None:
            outcome.training["penalty"] = found.penalty
            outcome.curves["penalty"] = [{"penalty": x, "dev_loss": y} for x, y in found.path]
        return outcome
