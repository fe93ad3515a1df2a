"""Callbacks that record how a probe does on the test split as it trains. None steers training."""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

from lightning.pytorch import Callback, Trainer

from probes.batches import Output
from probes.effort.formulas import dibs_steps


class DibsRecorder(Callback):
    """Record each member's mean test loss at the 11 portions of training, or after every step.

    The batches come from the DataModule's `test_loss_batches()`. Nothing recorded here steers
    training. `dibs(recorder.losses[member], recorder.planned_steps)` is the score.
    """

    def __init__(self, every_step: bool = False) -> None:
        self.every_step = every_step
        self.planned_steps = 0
        self.losses: list[dict[int, float]] = []
        """By member, then by step. A member that stops early has no later entries."""

    @property
    def state_key(self) -> str:
        """So that a Trainer can have one of each kind."""
        return f"DibsRecorder(every_step={self.every_step})"

    def state_dict(self) -> dict[str, Any]:
        return {"planned_steps": self.planned_steps, "losses": self.losses}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)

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
            for member, loss in zip(bank.active, losses, strict=True):
                self.losses[member][step] = loss


@runtime_checkable
class Calibrates(Protocol):
    """A probe whose loss is no codelength, but whose targets have a code."""

    def calibrated_bits(self, dev: Sequence[Output], test: Sequence[Output]) -> float | None:
        """The summed bits of the test's targets, with the code's scale fitted on dev."""


class DibsBitsRecorder(Callback):
    """Record the test's bits per word at the same 11 portions, if the probe `Calibrates`."""

    def __init__(self) -> None:
        self.bits: list[dict[int, float]] = []
        """By member, then by step."""
        self.trivial_bits: dict[int, float] = {}
        """By member, the same for outputs that are all zero."""

    def state_dict(self) -> dict[str, Any]:
        return {"bits": self.bits, "trivial_bits": self.trivial_bits}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)

    def on_train_start(self, trainer: Any, bank: Any) -> None:
        self.bits, self.trivial_bits = [{} for _ in bank.members], {}
        self._steps = set(dibs_steps(int(trainer.estimated_stepping_batches)))

    def on_train_batch_end(
        self, trainer: Any, bank: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        if trainer.global_step not in self._steps or not isinstance(bank, Calibrates):
            return
        data, module = trainer.datamodule, trainer.lightning_module
        splits = (data.val_dataloader(), data.test_loss_batches())
        found = (module.outputs_on(split, module.active) for split in splits)
        for member, dev, test in zip(module.active, *found, strict=True):
            if (bits := _per_word(bank, dev, test)) is None:
                return
            self.bits[member][trainer.global_step] = bits
            if member not in self.trivial_bits:
                self.trivial_bits[member] = _per_word(bank, _blank(dev), _blank(test)) or 0


def _per_word(bank: Calibrates, dev: Sequence[Output], test: Sequence[Output]) -> float | None:
    bits = bank.calibrated_bits(dev, test)
    return bits and bits / sum(len(output.labels) for output in test)


def _blank(outputs: Sequence[Output]) -> list[Output]:
    return [
        output._replace(values=output.values.new_zeros(output.values.shape)) for output in outputs
    ]


class EpochRecorder(Callback):
    """Record each member's test metrics after every epoch. Nothing here steers training."""

    def __init__(self) -> None:
        self.scores: list[list[dict[str, float]]] = []
        """By member, then by epoch. A member that stops early has no later entries."""

    def state_dict(self) -> dict[str, Any]:
        return {"scores": self.scores}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)

    def on_train_start(self, trainer: Trainer, bank: Any) -> None:
        self.scores = [[] for _ in bank.members]

    def on_validation_end(self, trainer: Any, bank: Any) -> None:
        # This hook precedes the early stop, so a member's last epoch is recorded too.
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            found = bank.measure_scores(trainer.datamodule.test_dataloader(), bank.active)
            for index, scores in zip(bank.active, found, strict=True):
                self.scores[index].append(scores)
