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
    if task.config.interventions and ready:
        found = intervene(task, [cell for _, cell in ready])
        for (run, _), measured in zip(ready, found, strict=True):
            run.interventions = measured
            run.probe = run.probe if task.config.trainer.save_probe else None
