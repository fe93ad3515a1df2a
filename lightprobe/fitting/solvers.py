"""What a solver is."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from statistics import median_high
from typing import TYPE_CHECKING

import probes
from lightprobe.config import registry
from lightprobe.config.schema import Config
from lightprobe.outcome import Outcome
from lightprobe_core.errors import UserError

if TYPE_CHECKING:
    from lightning.pytorch import Callback

    from lightprobe.tasks.targets import Data, Target
    from probes import ClassMeans, ExactFit
    from probes.solvers.adam import Courses


class Solver(ABC):
    """Finds the weights of one bank, in one `Trainer.fit`."""

    description = ""
    """For a report's methods paragraph, after "They were". `{key}` stands for a key's values."""
    keys: Sequence[str] = ()
    """The config keys that mean nothing without it."""
    defaults: Mapping[str, object] = {}
    takes_steps = False
    """If not, the Trainer runs no epoch, and the callbacks do the work."""
    needs_dev = True
    """Whether dev rows must steer even a fit that follows cross-validation."""

    def __init__(self, config: Config) -> None:
        self.config = config

    @classmethod
    def check(cls, config: Config) -> None:
        """Refuse a config that it cannot serve."""

    @classmethod
    def check_target(cls, target: Target[Data], data: Data) -> None:
        """Refuse labels that it cannot serve."""

    @property
    def epochs(self) -> int:
        return self.config.trainer.max_epochs if self.takes_steps else 0

    def follow(self, folds: Sequence[Sequence[Outcome]]) -> None:
        """Before a fit to all the rows, take over what each member's folds chose on dev."""

    @abstractmethod
    def callbacks(self) -> list[Callback]: ...

    @abstractmethod
    def outcome(self, member: int, trivial_loss: float) -> Outcome:
        """How one member's fit went. `training` must hold `dev_loss`, which picks layers."""


# A probe that ran out of epochs is unfinished if its last ones gained this share of the loss.
STILL_IMPROVING = 0.01
# A task that is solved gains such a share for ever. Its loss is under this share of a guess's.
SOLVED = 0.01
# A small table is often learnt within an epoch, and a lower rate gains nothing. But a first epoch
# that ends at this many times a guess's loss, and is never bettered, has passed its best.
OVERSHOT = 2


class Adam(Solver):
    description = (
        "trained with Adam (Kingma and Ba 2015) in batches of {trainer.batch_size} from a rate of "
        "{trainer.lr}, halved after each epoch without a new best dev loss. Training stopped after "
        "{trainer.patience} such epochs in a row or at epoch {trainer.max_epochs}, and the weights "
        "with the best dev loss were scored"
    )
    keys: Sequence[str] = (
        *("trainer.max_epochs", "trainer.batch_size", "trainer.lr", "trainer.patience"),
        *("trainer.min_steps", "trainer.precision"),
        *("probe.weight_decay", "probe.dropout", "probe.bottleneck"),
    )
    takes_steps = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.plateau = self._steering()

    def _steering(self) -> Courses:
        return probes.Plateau(self.config.trainer.patience)

    def callbacks(self) -> list[Callback]:
        return [self.plateau, *[probes.FrequencyStart()] * (self.config.protocol == "sound")]

    def outcome(self, member: int, trivial_loss: float) -> Outcome:
        course = self.plateau.courses[member]
        losses = zip(course.train_losses, course.dev_losses, strict=True)
        points = [
            {"epoch": epoch, "train_loss": train, "dev_loss": dev}
            for epoch, (train, dev) in enumerate(losses, start=1)
        ]
        window = max(min(self.config.trainer.patience, course.epochs - 1), 1)
        earlier = min(course.dev_losses[:-window], default=math.inf)
        improving = SOLVED * trivial_loss < course.best_loss < (1 - STILL_IMPROVING) * earlier
        flags = set()
        if improving and course.best_epoch + 1 >= course.epochs:
            flags.add("unconverged")
        if course.best_epoch == 1 < course.epochs and course.best_loss > OVERSHOT * trivial_loss:
            flags.add("overshot")
        return Outcome(
            training={
                "epochs": course.epochs,
                "best_epoch": course.best_epoch,
                "dev_loss": course.best_loss,
                "steps_per_epoch": self.plateau.steps_per_epoch,
            },
            curves={"training": points},
            flags=flags,
        )


class FixedAdam(Adam):
    description = (
        "trained with Adam (Kingma and Ba 2015) in batches of {trainer.batch_size} at a rate of "
        "{trainer.lr} for {trainer.max_epochs} epochs, and the last weights were scored"
    )
    keys = tuple(key for key in Adam.keys if key != "trainer.patience")
    needs_dev = False

    def _steering(self) -> Courses:
        from probes.solvers.adam import Courses

        return Courses()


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


class Exact(LinearSolver):
    description = (
        "logistic or ridge regressions, solved to their optimum with the L2 penalty "
        "({probe.penalty}) that had the best dev loss"
    )
    keys = ("probe.penalty",)
    callback: probes.ExactFit

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        given = config.probe.penalty
        penalties = None if given == "auto" else given if isinstance(given, list) else [given]
        self.callback = probes.ExactFit(penalties)

    def follow(self, folds: Sequence[Sequence[Outcome]]) -> None:
        self.callback.settled = dict(enumerate(map(median_penalty, folds)))


def median_penalty(folds: Sequence[Outcome]) -> float:
    """Of two in the middle, the stronger."""
    return median_high(fold.training["penalty"] for fold in folds)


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
