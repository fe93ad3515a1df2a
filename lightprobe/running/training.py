"""Training the probes of several cells together, fold by fold."""

import signal
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from lightning.pytorch.utilities.exceptions import SIGTERMException

from datamodules.base import ProbeDataModule
from datamodules.vectors.sources import Source
from lightprobe.config.schema import Config
from lightprobe.outcome import Outcome
from lightprobe.results.cell_run import TEXT_ONLY, CellRun
from lightprobe.scores.measuring import fit_and_score, fit_count
from lightprobe.solvers.fitting import Fitter, Probe
from lightprobe.solvers.kept import KeptFits
from lightprobe.tasks.base import TrainedTask
from lightprobe.tracking.watching import Log, watching

# A member's weights, their gradients, Adam's two moments and the best weights so far.
COPIES_OF_WEIGHTS = 5


class CellProbes(NamedTuple):
    config: Config
    probes: Mapping[str | None, Probe]
    """By control, None being the real thing. Each stands for one probe for every head."""

    @classmethod
    def reading(
        cls,
        config: Config,
        sources: Mapping[str | None, Mapping[int, int]],
        embeddings: Mapping[str | None, int],
    ) -> "CellProbes":
        """The mappings are by twin, and `sources` then by layer. Other controls change labels."""
        probes = {
            control: Probe(
                source=[*own.values()][-1],
                blended=tuple(own.values()) if len(own) > 1 else (),
                blended_layers=tuple(own) if len(own) > 1 else (),
                labels="" if control == twin else str(control),
                lr=config.trainer.lr,
                weight_decay=config.probe.weight_decay,
                embeddings=embeddings.get(twin),
            )
            for control in (None, *config.controls)
            for twin in [control if control in sources else None]
            for own in [sources[twin]]
        }
        return cls(config, probes)


def train_cells(
    task: TrainedTask[ProbeDataModule],
    sources: Sequence[Source],
    cells: Sequence[CellProbes],
    logs: Sequence[Log] = (),
    kept: KeptFits | None = None,
) -> list[CellRun]:
    """The cells differ only in what a `Probe` holds, and so share their batches."""
    controls = sorted({probe.labels for cell in cells for probe in cell.probes.values()} - {""})
    runs = [CellRun() for _ in cells]
    for fold, data in enumerate(task.folds(sources, controls)):
        data.setup()
        by_cell = [
            {
                (control, head): replace(probe, head=index)
                for control, probe in cell.probes.items()
                for index, head in enumerate(data.heads)
            }
            for cell in cells
        ]
        saves = fold == 0 and bool(task.config.trainer.save_probe or task.config.interventions)
        saved = {own[None, head] for own in by_cell for head in data.heads if saves}
        outcomes, fits = dict[Probe, Outcome](), fit_count(task.config, data.train_size)
        for fitter, bank in _banks(task, data, fold, {p for own in by_cell for p in own.values()}):
            with (
                watching(fitter, bank, fits, zip(by_cell, logs, strict=False)) as watch,
                _signals(),
            ):
                own_kept = (kept or KeptFits()).part(fold, repr(bank))
                measured = fit_and_score(replace(fitter, watch=watch, kept=own_kept), bank)
            for probe, outcome in zip(bank, measured, strict=True):
                outcome.trim(keep_network=probe in saved, keep_states=task.pools_folds)
                outcomes[probe] = outcome
        leaks, rivals = task.leaks(data), _text_only(task, data, fold)
        for run, cell, own in zip(runs, cells, by_cell, strict=True):
            source = cell.probes[None].source
            found = {key: outcomes[probe] for key, probe in own.items()}
            run.add_fold(task, data, source, found | rivals, leaks)
            if saves:
                read = sources[source] if sources else None
                run.keep_probe(cell.config, task, data, cell.probes[None], read)
    return runs


def _banks(
    task: TrainedTask[ProbeDataModule], data: ProbeDataModule, fold: int, wanted: Iterable[Probe]
) -> Iterator[tuple[Fitter, list[Probe]]]:
    """For the heads that share a target, as few equal banks as fit the memory budget."""
    targets = [task.probe_target.of_head(head) for head in range(len(data.heads))]
    for target in (own for head, own in enumerate(targets) if own not in targets[:head]):
        fitter = Fitter(task, target, data, fold)
        probes = sorted(probe for probe in wanted if targets[probe.head] == target)
        weights = fitter.member(probes[0]).network.parameters()
        needed = COPIES_OF_WEIGHTS * sum(own.nbytes for own in weights if own.requires_grad)
        most = max(int(task.config.trainer.bank_memory_gb * 1e9 // max(needed, 1)), 1)
        count = -(-len(probes) // most)
        for n in range(count):
            yield fitter, probes[n * len(probes) // count : (n + 1) * len(probes) // count]


def _text_only(
    task: TrainedTask[ProbeDataModule], data: ProbeDataModule, fold: int
) -> dict[tuple[str | None, str], Outcome]:
    """One for each head serves all the cells."""
    found = task.text_only_outputs(data) if task.config.text_only else ()
    return {
        (TEXT_ONLY, data.heads[head]): fitter.test_rival(outputs, head)
        for head, outputs in enumerate(found)
        for fitter in [Fitter(task, task.probe_target.of_head(head), data, fold)]
    }


@contextmanager
def _signals() -> Iterator[None]:
    """Let SIGTERM and Ctrl-C end a fit as they end any other code."""
    try:
        yield
    except SIGTERMException:
        raise SystemExit(128 + signal.SIGTERM) from None  # Lightning would report success.
    except SystemExit as stop:
        if isinstance(stop.__context__, KeyboardInterrupt):
            # Lightning exits instead, and leaves Ctrl-C ignored: a notebook could not go on.
            signal.signal(signal.SIGINT, signal.default_int_handler)
            raise stop.__context__ from None
        raise
