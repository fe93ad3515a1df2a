"""One fresh fit per portion of the training data, for the online code and the learning curve."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from lightning.pytorch import Callback, Trainer

from probes.bank import Batch, ProbeBank
from probes.effort import OnlineCode, online_code, portion_sizes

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
    block_targets: list[int]
    """How many targets this portion adds to the one before."""
    next_block_loss: list[float] | None
    """The summed loss on what the next portion adds. The last portion has none."""
    test_loss: list[float]


class PortionSchedule(Callback):
    """Give each successive fit the next portion, and record how its probe did on unseen data."""

    def __init__(self, data: PortionedData) -> None:
        data.setup("fit")
        self.data = data
        self.shares = portion_sizes(data.train_size)
        self.sizes = list(self.shares)
        self.portions: list[Portion] = []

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
        previous, size, *later = [0, *self.sizes][len(self.portions) :]
        if self.portions:
            block = self._next_block
        else:
            block = bank.measure(self.data.block(previous, size))
        next_block_loss = None
        if later:
            self._next_block: Any = bank.measure(self.data.block(size, later[0]))
            next_block_loss = self._next_block.total.tolist()
        test_loss = bank.measure(self.data.test_loss_batches()).mean.tolist()
        targets = block.count.long().tolist()
        self.portions.append(Portion(self.shares[size], size, targets, next_block_loss, test_loss))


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


def online_code_of(portions: list[Portion], classes: int, member: int = 0) -> OnlineCode:
    """One classifier's online code from the records of `fit_portions`."""
    return online_code(
        [portion.block_targets[member] for portion in portions],
        [portion.next_block_loss[member] for portion in portions if portion.next_block_loss],
        classes,
    )
