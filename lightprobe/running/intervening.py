"""The step after training: each cell's interventions, on its first fold."""

from collections.abc import Sequence

from datamodules.base import ProbeDataModule
from datamodules.vectors.sources import Source
from lightprobe.config.schema import Config
from lightprobe.inference.saved_probe import SavedProbe
from lightprobe.interventions.running import intervene
from lightprobe.running.cell_run import CellRun
from lightprobe.running.training import CellProbes
from lightprobe.tasks.base import TrainedTask


def add_interventions(
    task: TrainedTask[ProbeDataModule],
    sources: Sequence[Source],
    cells: Sequence[CellProbes],
    runs: Sequence[CellRun],
) -> None:
    """A cell whose training diverged is left out, and fails when its results are assembled."""
    if not task.config.interventions:
        return
    # The cells of each head have a backbone of their own, which knows where to edit.
    by_backbone: dict[int, list[tuple[CellRun, tuple[Config, Source, SavedProbe]]]] = {}
    for cell, run in zip(cells, runs, strict=True):
        if run.first_probe is not None and not run.diverged:
            source = sources[cell.probes[None].source]
            subject = cell.config, source, run.first_probe
            by_backbone.setdefault(id(source.backbone), []).append((run, subject))
    for own in by_backbone.values():
        found = intervene(task, [subject for _, subject in own])
        for (run, (_, _, tested)), measured in zip(own, found, strict=True):
            run.interventions = measured
            if run.probe is not None:
                run.probe.edits.eraser = tested.edits.eraser
