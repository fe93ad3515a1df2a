"""Adam, with a rate that halves and an early stop, as in the DIBS report."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import probes
from lightprobe.config.schema import Config
from lightprobe.outcome import Outcome
from lightprobe.solvers.base import Solver

if TYPE_CHECKING:
    from lightning.pytorch import Callback

    from probes.solvers.plateau import Courses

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
