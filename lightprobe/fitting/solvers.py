"""The solvers that `probe.solver` can name: how the weights of a bank of probes are found.

Each does its work through callbacks from `probes`, in one `Trainer.fit`. This module is read when a
config is checked, so it imports no torch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import median_high
from typing import TYPE_CHECKING, NamedTuple

import probes
from lightprobe.config import registry
from lightprobe.config.schema import Config
from lightprobe.outcome import Outcome
from lightprobe_core.errors import UserError

if TYPE_CHECKING:
    from lightning.pytorch import Callback

    from lightprobe.tasks.targets import Data, Target
    from probes import ClassMeans, ExactFit
    from probes.solvers.adam import HistoryRecorder

# A probe that ran out of epochs is unfinished if its last ones gained this share of the loss.
STILL_IMPROVING = 0.01
# A task that is solved gains such a share for ever. Its loss is under this share of a guess's.
SOLVED = 0.01
# A small table is often learnt within an epoch, and a lower rate gains nothing. But a first epoch
# that ends at this many times a guess's loss, and is never bettered, has passed its best.
OVERSHOT = 2

Folds = Sequence[Sequence[Outcome]]
"""By member, then by fold: what a fit to all the rows may take over. Empty for any other fit."""


class Solving(NamedTuple):
    """What a solver gives to one `Trainer.fit`."""

    callbacks: list[Callback]
    epochs: int
    outcome: Callable[[int, float], Outcome]
    """Afterwards, how a member's fit went, from its index and the loss of a trivial guess.

    Its `training` must hold `dev_loss`, which picks layers.
    """


@dataclass(frozen=True, kw_only=True)
class Solver:
    description: str
    """For a report's methods paragraph, after "They were". `{key}` stands for a key's values."""
    start: Callable[[Config, Folds], Solving]
    defaults: Mapping[str, object] = field(default_factory=dict)
    takes_steps: bool = False
    """If not, it serves only linear probes, and the Trainer runs no epoch."""
    needs_dev: bool = False
    """Whether dev rows must steer even a fit that follows cross-validation."""
    needs_two_classes: bool = False

    def check(self, config: Config) -> None:
        """Refuse a config that it cannot serve."""
        is_tree = registry.task_entry(config.task).is_structural
        if not self.takes_steps and (is_tree or config.probe.kind != "linear"):
            cause = f"task={config.task}" if is_tree else f"probe.kind={config.probe.kind}"
            raise UserError(
                f"probe.solver={config.probe.solver} is for linear classifiers and regressions. "
                f"With {cause}, set probe.solver=adam."
            )

    def check_target(self, target: Target[Data], data: Data) -> None:
        """Refuse labels that it cannot serve."""
        if self.needs_two_classes and (target.loss_unit != "bits" or len(data.classes) > 2):
            found = f"{len(data.classes):,} classes" if data.classes else "quantities"
            raise UserError(
                f"probe.solver=means needs two classes, and the labels are {found}. "
                "Set probe.solver=exact."
            )


def _start_adam(config: Config, folds: Folds, *, stops_early: bool) -> Solving:
    from probes.solvers.adam import HistoryRecorder

    recorder = probes.Plateau(config.trainer.patience) if stops_early else HistoryRecorder()
    callbacks: list[Callback] = [recorder]
    if config.protocol == "sound":
        callbacks.append(probes.FrequencyStart())
    outcome = partial(_adam_outcome, recorder, config.trainer.patience)
    return Solving(callbacks, config.trainer.max_epochs, outcome)


def _adam_outcome(
    recorder: HistoryRecorder, patience: int, member: int, trivial_loss: float
) -> Outcome:
    history = recorder.histories[member]
    losses = zip(history.train_losses, history.dev_losses, strict=True)
    points = [
        {"epoch": epoch, "train_loss": train, "dev_loss": dev}
        for epoch, (train, dev) in enumerate(losses, start=1)
    ]
    window = max(min(patience, history.epochs - 1), 1)
    earlier = min(history.dev_losses[:-window], default=math.inf)
    improving = SOLVED * trivial_loss < history.best_loss < (1 - STILL_IMPROVING) * earlier
    flags = set()
    if improving and history.best_epoch + 1 >= history.epochs:
        flags.add("unconverged")
    if history.best_epoch == 1 < history.epochs and history.best_loss > OVERSHOT * trivial_loss:
        flags.add("overshot")
    training = {
        "epochs": history.epochs,
        "best_epoch": history.best_epoch,
        "dev_loss": history.best_loss,
        "steps_per_epoch": recorder.steps_per_epoch,
    }
    return Outcome(training=training, curves={"training": points}, flags=flags)


def _start_exact(config: Config, folds: Folds) -> Solving:
    given = config.probe.penalty
    if given == "auto":
        callback = probes.ExactFit()
    else:
        callback = probes.ExactFit(given if isinstance(given, list) else [given])
    callback.settled = dict(enumerate(map(median_penalty, folds)))
    return Solving([callback], 0, partial(_linear_outcome, callback))


def median_penalty(folds: Sequence[Outcome]) -> float:
    """Of two in the middle, the stronger."""
    return median_high(fold.training["penalty"] for fold in folds)


def _start_means(config: Config, folds: Folds) -> Solving:
    callback = probes.ClassMeans()
    return Solving([callback], 0, partial(_linear_outcome, callback))


def _linear_outcome(callback: ExactFit | ClassMeans, member: int, trivial_loss: float) -> Outcome:
    solution = callback.solutions[member]
    outcome = Outcome(training={"dev_loss": solution.dev_loss, "objective": solution.objective})
    if not solution.converged:
        outcome.flags.add("unsolved")
    if solution.penalty is not None:
        outcome.training["penalty"] = solution.penalty
        outcome.curves["penalty"] = [
            {"penalty": penalty, "dev_loss": loss} for penalty, loss in solution.path
        ]
    return outcome


_LINEAR_DEFAULTS = {
    "probe.kind": "linear",
    "trainer.precision": "float32",
    "headline": "auto",
    "text_only": True,
}

ADAM = Solver(
    description=(
        "trained with Adam (Kingma and Ba 2015) in batches of {trainer.batch_size} from a rate of "
        "{trainer.lr}, halved after each epoch without a new best dev loss. Training stopped after "
        "{trainer.patience} such epochs in a row or at epoch {trainer.max_epochs}, and the weights "
        "with the best dev loss were scored"
    ),
    start=partial(_start_adam, stops_early=True),
    takes_steps=True,
    needs_dev=True,
)
ADAM_FIXED = Solver(
    description=(
        "trained with Adam (Kingma and Ba 2015) in batches of {trainer.batch_size} at a rate of "
        "{trainer.lr} for {trainer.max_epochs} epochs, and the last weights were scored"
    ),
    start=partial(_start_adam, stops_early=False),
    takes_steps=True,
)
EXACT = Solver(
    description=(
        "logistic or ridge regressions, solved to their optimum with the L2 penalty "
        "({probe.penalty}) that had the best dev loss"
    ),
    start=_start_exact,
    defaults=_LINEAR_DEFAULTS,
)
MEANS = Solver(
    description=(
        "differences of the class means (Marks and Tegmark 2023), with a scale and an offset "
        "fitted to the training data"
    ),
    start=_start_means,
    defaults=_LINEAR_DEFAULTS,
    needs_two_classes=True,
)
