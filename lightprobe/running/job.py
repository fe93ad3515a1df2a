"""The unit of work: cells that train together go in, and a result folder for each comes out."""

import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version

import torch

from backbones.devices import choose_device
from datamodules.base import ProbeDataModule
from datamodules.vectors.sources import Source
from lightprobe.config import registry
from lightprobe.config.schema import Config
from lightprobe.fitting.resume import SavedFits
from lightprobe.inference.saved_probe import SavedProbe
from lightprobe.interventions.base import intervene
from lightprobe.models import Layer
from lightprobe.running.assembly import assemble_results, provenance
from lightprobe.running.cell_run import CellRun, write_cell
from lightprobe.running.inputs import InputDigests, Inputs
from lightprobe.running.training import CellProbes, train_cells
from lightprobe.store.files import (
    FITS,
    Cell,
    drop_fits,
    is_finished,
    set_aside,
    time_of_last_fit,
    write_failure,
)
from lightprobe.store.upgrade.results import METHOD
from lightprobe.tasks.base import PromptedTask, TrainedTask
from lightprobe.views.wandb.runs import Tracker
from lightprobe_core.errors import UserError
from lightprobe_core.progress import console
from lightprobe_core.storage import value_digest


@dataclass
class Job:
    inputs: Inputs
    cells: list[Cell]
    probes: list[CellProbes]
    """For each cell. Their sources are places in `layers`."""
    layers: list[Layer]
    digests: InputDigests
    needs: list[int]
    """The places in `Plan.extractions` that it waits for."""

    @property
    def loads_model(self) -> bool:
        """Whether it runs a backbone itself, and so needs a GPU to which no other sends one."""
        config = self.cells[0].config
        is_asked = config.ask.prompt is not None
        return is_asked or bool(config.interventions) or not registry.task_entry(config.task).trains

    @property
    def last_saved(self) -> int:
        """The time at which it last saved a fit, on any host, or 0."""
        return max(time_of_last_fit(cell) for cell in self.cells)

    def run(self) -> dict[str, str]:
        """Run the unfinished cells. Returns the errors of those that diverged, by id."""
        left = [place for place, cell in enumerate(self.cells) if not is_finished(cell)]
        if not left:
            return {}
        for place in left:
            set_aside(self.cells[place])
        # Adam's moments for dead units decay to denormals, on which a CPU is tens of times slower.
        torch.set_flush_denormal(True)
        with ExitStack() as stack:
            stack.callback(torch.set_flush_denormal, False)
            sources = [self.inputs.backbones.source(layer) for layer in self.layers]
            for backbone, _ in sources:
                stack.callback(backbone.release)
            trackers = [stack.enter_context(Tracker(self.cells[place])) for place in left]
            return self._run([self.probes[place] for place in left], sources, trackers)

    def _run(
        self, cells: Sequence[CellProbes], sources: Sequence[Source], trackers: Sequence[Tracker]
    ) -> dict[str, str]:
        started, task, errors = time.monotonic(), self.inputs.task(cells[0].config), {}
        check_inputs = partial(self.digests.check, task, sources)
        if isinstance(task, PromptedTask):
            runs = [_prompt(task, sources, cell) for cell in cells]
        else:
            saved = self._saved_fits(trackers[0].cell, check_inputs)
            runs = train_cells(task, sources, cells, [tracker.log for tracker in trackers], saved)
            _add_interventions(task, sources, cells, runs)
        check_inputs()
        for (config, probes), run, tracker in zip(cells, runs, trackers, strict=True):
            origin = provenance(config, task.files, sources[probes[None].source], run)
            origin.chat_template = task.chat_template
            origin.seconds, origin.cells_in_bank = round(time.monotonic() - started, 1), len(cells)
            try:
                results, resampled = assemble_results(config, task, run, origin)
            except UserError as error:
                errors[tracker.cell.id], tracker.failed = str(error), True
                continue
            results.notes += tracker.notes
            write_cell(tracker.cell, results, resampled, run)
            tracker.publish(results)
        for cell in self.cells:  # Those that diverged have kept theirs until now.
            drop_fits(cell)
        return errors

    def _saved_fits(self, first: Cell, check_inputs: Callable[[], None]) -> SavedFits:
        if time_of_last_fit(first):
            console.print("Going on from the fits that an earlier run kept.")
        # A probe names its source by a place in `layers`.
        key = [[cell.id for cell in self.cells], repr(self.layers), METHOD, version("lightprobe")]
        return SavedFits(first.folder / FITS, value_digest(key), check_inputs)

    def record_failure(self, error: BaseException) -> dict[str, str]:
        """Keep the error beside each unfinished cell, and return its message by id."""
        expected = isinstance(error, UserError | OSError)
        message = str(error) if expected else f"{type(error).__name__}: {error}"
        unfinished = [cell for cell in self.cells if not is_finished(cell)]
        for cell in unfinished:
            write_failure(cell, message if expected else "".join(traceback.format_exception(error)))
        return {cell.id: message for cell in unfinished}


def _prompt(task: PromptedTask, sources: Sequence[Source], cell: CellProbes) -> CellRun:
    run = CellRun(counts=task.counts, test_sets=[value_digest(task.words)])
    run.device = choose_device(cell.config.trainer.accelerator)
    for twin in (*cell.config.controls, None):
        outcome, run.predictions = task.ask(sources[cell.probes[twin].source].backbone)
        run.outcomes[twin] = [{"": outcome}]
    return run


def _add_interventions(
    task: TrainedTask[ProbeDataModule],
    sources: Sequence[Source],
    cells: Sequence[CellProbes],
    runs: Sequence[CellRun],
) -> None:
    """A cell whose training diverged is left out, and fails when its results are assembled."""
    if not task.config.interventions:
        return
    # The cells of each head have a separate backbone, which knows where to edit.
    by_backbone: dict[int, list[tuple[CellRun, tuple[Config, Source, SavedProbe]]]] = {}
    for cell, run in zip(cells, runs, strict=True):
        if run.first_probe is not None and not run.diverged:
            source = sources[cell.probes[None].source]
            subject = cell.config, source, run.first_probe
            by_backbone.setdefault(id(source.backbone), []).append((run, subject))
    for sharing in by_backbone.values():
        found = intervene(task, [subject for _, subject in sharing])
        for (run, (_, _, tested)), measured in zip(sharing, found, strict=True):
            run.interventions = measured
            if run.probe is not None:
                run.probe.edits.eraser = tested.edits.eraser
