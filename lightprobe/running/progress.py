"""Showing fits while they run: a progress bar, and each epoch's losses for W&B."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from lightning.pytorch import Callback, LightningModule, Trainer
from rich.progress import Progress, TaskID

from lightprobe.fitting.fit import Fitter, Probe, ProgressCallbacks
from lightprobe_core.progress import progress_bars
from probes import ProbeBank

Log = Callable[[Mapping[str, float]], None]
"""Takes one epoch's values for one cell."""
Listener = tuple[Mapping[tuple[str | None, str], Probe], Log]
"""A cell's probes by control and subtask, and where their values go."""


@contextmanager
def showing_progress(
    fitter: Fitter, probes: Sequence[Probe], fits: int, listeners: Sequence[Listener]
) -> Iterator[ProgressCallbacks]:
    """One bar for all the fits of a bank."""
    title = f"{len(probes)} probes" if len(probes) > 1 else "1 probe"
    if fitter.task.has_folds:
        title += ", final fit" if fitter.earlier else f", fold {fitter.fold + 1}"

    def callbacks_for(name: str, portion: int | None) -> list[Callback]:
        if name != "fit":
            return [BarMover(bars, bar, f"{title}: {name}")]
        examples = portion or fitter.data.train_size
        report = EpochReport(probes, listeners, examples, fitter.fold)
        return [BarMover(bars, bar, f"{title}: {examples:,} examples"), report]

    with progress_bars() as bars:
        bar = bars.add_task(title, total=fits)
        yield callbacks_for
        bars.update(bar, description=f"Trained {title}", completed=fits)


@dataclass(eq=False)
class BarMover(Callback):
    """Moves a bar by one for each fit. A fit may stop early, so the bar may jump."""

    bars: Progress
    bar: TaskID
    title: str

    def setup(self, trainer: Trainer, bank: LightningModule, stage: str) -> None:
        self._start = self.bars.tasks[self.bar].completed
        self.bars.update(self.bar, description=self.title)

    def on_train_epoch_start(self, trainer: Trainer, bank: LightningModule) -> None:
        self._steps = trainer.estimated_stepping_batches
        self.bars.update(self.bar, description=f"{self.title}, epoch {trainer.current_epoch + 1}")

    def on_train_batch_end(self, trainer: Trainer, *_: object, **__: object) -> None:
        if trainer.global_step % 10 == 0:
            self.bars.update(self.bar, completed=self._start + trainer.global_step / self._steps)

    def on_fit_end(self, trainer: Trainer, bank: LightningModule) -> None:
        self.bars.update(self.bar, completed=self._start + 1)


@dataclass(eq=False)
class EpochReport(Callback):
    probes: Sequence[Probe]
    listeners: Sequence[Listener]
    examples: int
    fold: int

    def on_validation_end(self, trainer: Trainer, bank: LightningModule) -> None:
        assert isinstance(bank, ProbeBank)
        by_probe = {
            self.probes[member]: {
                "loss": bank.train_losses[member],
                "dev_loss": loss,
                "lr": trainer.optimizers[0].param_groups[member]["lr"],
                "examples": self.examples,
            }
            for member, loss in bank.dev_losses.items()
        }
        for probes, log in self.listeners:
            values = {
                "/".join(filter(None, ["train", control, subtask, name])): value
                for (control, subtask), probe in probes.items()
                for name, value in by_probe.get(probe, {}).items()
            }
            if values:
                log(values | {"train/fold": self.fold})
