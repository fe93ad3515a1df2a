"""Checking and running the interventions that a config names."""

from collections.abc import Sequence

import torch

from datamodules.base import ProbeDataModule
from datamodules.vectors.sources import Source
from lightprobe.config import registry
from lightprobe.config.schema import Config
from lightprobe.inference.saved_probe import SavedProbe
from lightprobe.interventions.base import Intervention, Measured
from lightprobe.interventions.bench import Bench, Subject
from lightprobe.interventions.passages import passages_of
from lightprobe.tasks.base import AnyTask, TrainedTask


def check_interventions(task: AnyTask, source: Source) -> None:
    """Refuse a model or data that they cannot run on. No weights are loaded."""
    if task.config.interventions and isinstance(task, TrainedTask):
        _, chosen = _prepare(task, [source], torch.device("cpu"))
        for intervention in chosen.values():
            intervention.check_data()


def intervene(
    task: TrainedTask[ProbeDataModule], cells: Sequence[tuple[Config, Source, SavedProbe]]
) -> list[dict[str, Measured]]:
    """For each cell of a bank, its results by intervention. An eraser is left in its probe."""
    by_layer = {source.layer: source for _, source, _ in cells}
    data, chosen = _prepare(task, list(by_layer.values()))
    data.setup()
    subjects = [
        Subject(config, list(by_layer).index(source.layer), source.layer, probe)
        for config, source, probe in cells
    ]
    found = {name: intervention.measure(subjects) for name, intervention in chosen.items()}
    return [{name: own[index] for name, own in found.items()} for index in range(len(cells))]


def _prepare(
    task: TrainedTask[ProbeDataModule],
    sources: Sequence[Source],
    device: torch.device | None = None,
) -> tuple[ProbeDataModule, dict[str, Intervention]]:
    data = next(task.folds(sources, ()))
    bench = Bench(task, data, passages_of(data), sources[0].backbone.editor(device or data.device))
    kinds = registry.interventions_of(task.config.interventions)
    return data, {name: kind(bench) for name, kind in kinds.items()}
