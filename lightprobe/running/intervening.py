"""The step after training: each cell's interventions, on its first fold."""

from collections.abc import Sequence

from datamodules.base import ProbeDataModule
from datamodules.vectors.sources import Source
from lightprobe.interventions.running import intervene
from lightprobe.results.cell_run import CellRun
from lightprobe.running.training import CellProbes
from lightprobe.tasks.base import TrainedTask


def add_interventions(
    task: TrainedTask[ProbeDataModule],
    sources: Sequence[Source],
    cells: Sequence[CellProbes],
    runs: Sequence[CellRun],
) -> None:
    """A cell whose training diverged is left out, and fails when its results are assembled."""
    ready = [
        (run, (cell.config, sources[cell.probes[None].source], run.probe))
        for cell, run in zip(cells, runs, strict=True)
        if run.probe is not None and not run.diverged
    ]
    # The cells of each head have a backbone of their own, which knows where to edit.
    for backbone in {id(cell[1].backbone) for _, cell in ready if task.config.interventions}:
        own = [(run, cell) for run, cell in ready if id(cell[1].backbone) == backbone]
        found = intervene(task, [cell for _, cell in own])
        for (run, _), measured in zip(own, found, strict=True):
            run.interventions = measured
            run.probe = run.probe if task.config.trainer.save_probe else None
