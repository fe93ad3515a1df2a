"""Test losses during training, for DIBS."""

from typing import Any

from lightning.pytorch import Callback, Trainer

from probes.effort.formulas import dibs_steps


class DibsRecorder(Callback):
    """Record each member's mean test loss at the 11 portions of training, or after every step.

    The batches come from the DataModule's `test_loss_batches()`. Nothing recorded here steers
    training. `dibs(recorder.losses[member], recorder.planned_steps)` is the score.
    """

    kept_attributes = ("planned_steps", "losses")

    def __init__(self, every_step: bool = False) -> None:
        self.every_step = every_step
        self.planned_steps = 0
        self.losses: list[dict[int, float]] = []
        """By member, then by step. A member that stops early has no later entries."""

    def on_train_start(self, trainer: Any, bank: Any) -> None:
        if trainer.max_epochs is None or trainer.max_epochs < 1:
            raise ValueError("DIBS is defined by the planned steps: set the Trainer's max_epochs.")
        self.planned_steps = int(trainer.estimated_stepping_batches)
        self.losses = [{} for _ in bank.members]
        self._steps = set(dibs_steps(self.planned_steps))
        self._batches = trainer.datamodule.test_loss_batches()

    def on_train_batch_end(
        self, trainer: Trainer, bank: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        step = trainer.global_step
        if self.every_step or step in self._steps:
            losses = bank.measure(self._batches, bank.active).mean.tolist()
            for index, loss in zip(bank.active, losses, strict=True):
                self.losses[index][step] = loss
