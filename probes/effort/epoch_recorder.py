"""Test scores during training."""

from typing import Any

from lightning.pytorch import Callback, Trainer


class EpochRecorder(Callback):
    """Record each member's test metrics after every epoch. Nothing here steers training."""

    kept_attributes = ("scores",)

    def __init__(self) -> None:
        self.scores: list[list[dict[str, float]]] = []
        """By member, then by epoch. A member that stops early has no later entries."""

    def on_train_start(self, trainer: Trainer, bank: Any) -> None:
        self.scores = [[] for _ in bank.members]

    def on_validation_end(self, trainer: Any, bank: Any) -> None:
        # This hook precedes the early stop, so a member's last epoch is recorded too.
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            found = bank.measure_scores(trainer.datamodule.test_dataloader(), bank.active)
            for index, own in zip(bank.active, found, strict=True):
                self.scores[index].append(own)
