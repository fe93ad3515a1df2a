"""One fresh fit per portion of the training data, for the online code and the learning curve."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from lightning.pytorch import Callback, Trainer

from probes.effort.formulas import OnlineCode, online_code, portion_sizes
from probes.modules.bank import ProbeBank
from probes.parts import Batch, Code

Probe = TypeVar("Probe", bound=ProbeBank)


class PortionedData(Protocol):
    """A DataModule whose training examples stand in one fixed, shuffled order."""

    portion: int | None
    """Train on only this many of the first examples."""

    @property
    def train_size(self) -> int: ...

    def setup(self, stage: str) -> None: ...

    def block(self, start: int, stop: int) -> Iterable[Batch]: ...

    def test_loss_batches(self) -> Iterable[Batch]: ...


@dataclass(frozen=True)
class Portion:
    """One portion's record. Each list has an entry per member."""

    share: float
    examples: int
    targets: list[int]
    """How many targets the whole portion holds."""
    block: Code | None
    """The cost of what this portion adds to the one before, under the probe fitted to that one."""
    test_loss: list[float]

    def place(self, member: int) -> dict[str, float]:
        """Where it stands on a curve."""
        return {"portion": self.share, "examples": self.examples, "targets": self.targets[member]}


class PortionSchedule(Callback):
    """Give each successive fit the next portion, and record how its probe did on unseen data."""

    def __init__(self, data: PortionedData) -> None:
        data.setup("fit")
        self.data = data
        self.shares = portion_sizes(data.train_size)
        self.sizes = list(self.shares)
        self.portions: list[Portion] = []
        self._block: Code | None = None

    @property
    def remaining(self) -> int:
        """How many fits are still to run, counting one in progress."""
        return len(self.sizes) - len(self.portions)

    def setup(self, trainer: Trainer, bank: Any, stage: str) -> None:
        if stage == "fit":
            self.data.portion = self.sizes[len(self.portions)]

    def on_exception(self, trainer: Trainer, bank: Any, exception: BaseException) -> None:
        self.data.portion = None

    def on_fit_end(self, trainer: Trainer, bank: Any) -> None:
        # This hook follows every `on_train_end`, so the best weights are in place. By now
        # Lightning has moved the bank to the CPU.
        bank.to(trainer.strategy.root_device)
        self.data.portion = None
        size, *later = self.sizes[len(self.portions) :]
        if not self.portions:
            self._targets = torch.zeros(len(bank.members), dtype=torch.long)
            self._price_block(bank, 0, size)
            if self._block is not None:  # No probe exists before the first block is sent.
                self._block = Code(self._block.uniform_bits, self._block.uniform_bits)
        test_loss = bank.measure(self.data.test_loss_batches()).mean.tolist()
        portion = Portion(self.shares[size], size, self._targets.tolist(), self._block, test_loss)
        self.portions.append(portion)
        if later:
            self._price_block(bank, size, later[0])

    def _price_block(self, bank: ProbeBank, start: int, stop: int) -> None:
        self._targets += bank.measure(self.data.block(start, stop)).targets.long().cpu()
        self._block = bank.measure_code(self.data.block(start, stop))


def fit_portions(
    make_probe: Callable[[], Probe],
    make_trainer: Callable[[PortionSchedule], Trainer],
    data: PortionedData,
) -> tuple[Probe, list[Portion]]:
    """Fit a fresh probe to each portion. Returns the last, which saw all the data, and the records.

    `make_trainer` must put the schedule among its callbacks. `schedule.remaining` is 1 for the last
    fit, which can double as the DIBS run.
    """
    schedule = PortionSchedule(data)
    for done in range(1, len(schedule.sizes) + 1):
        probe = make_probe()
        make_trainer(schedule).fit(probe, datamodule=data)  # type: ignore[arg-type]
        if len(schedule.portions) != done:
            raise ValueError("make_trainer must add the schedule to the Trainer's callbacks.")
    return probe, schedule.portions


def online_code_of(portions: Sequence[Portion], member: int = 0) -> OnlineCode:
    """One member's online code from the records of `fit_portions`."""
    blocks = [portion.block for portion in portions if portion.block is not None]
    if not blocks:
        raise ValueError("This probe defines no code for its targets.")
    return online_code(
        [float(block.uniform_bits[member]) for block in blocks],
        [float(block.bits[member]) for block in blocks[1:]],
    )
