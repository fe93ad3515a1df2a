"""One fresh fit per portion of the training data, for the online code and the learning curve."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer

from probes.batches import Batch, Code
from probes.effort.formulas import OnlineCode, online_code, portion_sizes
from probes.modules.bank import ProbeBank

Probe = TypeVar("Probe", bound=ProbeBank)


class PortionedData(Protocol):
    """A DataModule whose training examples stand in one fixed, shuffled order."""

    portion: int | None
    """Train on only this many of the first examples."""
    cuts: np.ndarray
    """The sizes that a portion may have, rising: one for each example, or each group of them."""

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


@dataclass
class Progress:
    """All that the fits so far pass on to the next."""

    portions: list[Portion] = field(default_factory=list)
    block: Code | None = None
    targets: list[int] = field(default_factory=list)
    """These two are of the next portion, which the last probe has priced."""

    def plain(self) -> dict[str, Any]:
        """As numbers and tensors, in lists and dicts."""
        portions = [
            vars(portion) | {"block": portion.block and [*portion.block]}
            for portion in self.portions
        ]
        return {
            "portions": portions,
            "block": self.block and [*self.block],
            "targets": self.targets,
        }

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "Progress":
        def code(fields: Mapping[str, Any]) -> Code | None:
            return fields["block"] and Code(*fields["block"])

        portions = [Portion(**fields | {"block": code(fields)}) for fields in plain["portions"]]
        return cls(portions, code(plain), plain["targets"])


class PortionSchedule(Callback):
    """Give each successive fit the next portion, and record how its probe did on unseen data."""

    def __init__(self, data: PortionedData) -> None:
        data.setup("fit")
        self.data = data
        self.shares = {
            int(data.cuts[n - 1]): share for n, share in portion_sizes(len(data.cuts)).items()
        }
        self.sizes = list(self.shares)
        self.progress = Progress()

    @property
    def portions(self) -> list[Portion]:
        return self.progress.portions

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
        progress = self.progress
        if not self.portions:
            progress.targets = [0] * len(bank.members)
            self._price_block(bank, 0, size)
            if progress.block is not None:  # No probe exists before the first block is sent.
                progress.block = Code(progress.block.uniform_bits, progress.block.uniform_bits)
        test_loss = bank.measure(self.data.test_loss_batches()).mean.tolist()
        self.portions.append(
            Portion(self.shares[size], size, progress.targets, progress.block, test_loss)
        )
        if later:
            self._price_block(bank, size, later[0])

    def _price_block(self, bank: ProbeBank, start: int, stop: int) -> None:
        progress, added = self.progress, bank.measure(self.data.block(start, stop)).targets.tolist()
        progress.targets = [
            before + int(more) for before, more in zip(progress.targets, added, strict=True)
        ]
        progress.block = bank.measure_code(self.data.block(start, stop))


def fit_portions(
    make_probe: Callable[[], Probe],
    make_trainer: Callable[[PortionSchedule], Trainer],
    data: PortionedData,
    *,
    progress: Progress | None = None,
    keep: Callable[[Progress], None] = lambda progress: None,
) -> tuple[Probe, list[Portion]]:
    """Fit a fresh probe to each portion. Returns the last, which saw all the data, and the records.

    `make_trainer` must put the schedule among its callbacks. `schedule.remaining` is 1 for the last
    fit, which can double as the DIBS run. After each earlier fit, `keep` is given the `progress`
    from which a later call can go on.
    """
    schedule = PortionSchedule(data)
    schedule.progress = progress or Progress()
    for done in range(len(schedule.portions) + 1, len(schedule.sizes) + 1):
        probe = make_probe()
        make_trainer(schedule).fit(probe, datamodule=data)  # type: ignore[arg-type]
        if len(schedule.portions) != done:
            raise ValueError("make_trainer must add the schedule to the Trainer's callbacks.")
        if schedule.remaining:
            keep(schedule.progress)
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


class Targets(Protocol):
    @property
    def labels(self) -> np.ndarray:
        """[label sets, words]."""

    @property
    def lengths(self) -> np.ndarray:
        """[examples]."""


class LabelledData(PortionedData, Protocol):
    @property
    def splits(self) -> Mapping[str, Targets]: ...


def prior_bits(bank: ProbeBank, data: LabelledData) -> list[float] | None:
    """By member, the bits for the targets that its online code sends, if the probe has a prior.

    Only one example's vectors are read, to count the classes.
    """
    train, size = data.splits["train"], bank.output_size(data.block(0, 1))
    labels, lengths = torch.as_tensor(train.labels), torch.as_tensor(train.lengths)
    bits = {}
    for label_set in {member.labels for member in bank.members}:
        if (prior := bank.prior(labels[label_set], lengths, size)) is None:
            return None
        bits[label_set] = float(prior)
    return [bits[member.labels] for member in bank.members]
