"""Showing fits while they run: a progress bar, and each epoch's losses for W&B."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lightning.pytorch import Callback, Trainer
from rich.progress import Progress, TaskID

Report = Callable[[Mapping[int, Mapping[str, float]]], None]
"""Takes an epoch's values, by member."""


class Bar(Callback):
    """Moves a bar by one for each fit. A fit may stop early, so the bar may jump."""

    def __init__(self, bars: Progress, bar: TaskID, title: str) -> None:
        self.bars, self.bar, self.title = bars, bar, title

    def on_train_start(self, trainer: Trainer, bank: Any) -> None:
        self._start = self.bars.tasks[self.bar].completed
        self._steps = trainer.estimated_stepping_batches

    def on_train_epoch_start(self, trainer: Trainer, bank: Any) -> None:
        self.bars.update(self.bar, description=f"{self.title}, epoch {trainer.current_epoch + 1}")

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.global_step % 10 == 0:
            self.bars.update(self.bar, completed=self._start + trainer.global_step / self._steps)

    def on_train_end(self, trainer: Trainer, bank: Any) -> None:
        self.bars.update(self.bar, completed=self._start + 1)

    def on_test_start(self, trainer: Trainer, bank: Any) -> None:
        self.bars.update(self.bar, description=self.title)


class EpochReport(Callback):
    def __init__(self, report: Report, examples: int) -> None:
        self.report, self.examples = report, examples

    def on_validation_end(self, trainer: Trainer, bank: Any) -> None:
        groups: Sequence[Any] = trainer.optimizers[0].param_groups
        self.report(
            {
                member: {
                    "loss": bank.train_losses[member],
                    "dev_loss": loss,
                    "lr": groups[member]["lr"],
                    "examples": self.examples,
                }
                for member, loss in bank.dev_losses.items()
            }
        )
