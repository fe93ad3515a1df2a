"""The unit of work: the cells of one bank go in, and a result folder for each comes out."""

import time
import traceback
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch

from backbones.lightning_setup import choose_device
from lightprobe import registry
from lightprobe.building.backbones import Backbones, source_key
from lightprobe.config.plugins import load_plugins
from lightprobe.config.schema import Config
from lightprobe.core.errors import UserError
from lightprobe.core.storage import value_digest
from lightprobe.outcome import CellRun
from lightprobe.results.assembly import assemble_results
from lightprobe.results.provenance import provenance
from lightprobe.results.store import Cell, is_finished, write_cell, write_failure
from lightprobe.running.banking import Bank, Log, Reading
from lightprobe.tasks.base import TrainedTask
from lightprobe.tracking.runs import Tracker


def make_task(config: Config) -> Any:
    load_plugins(config.plugins)
    return registry.load_target(registry.task_entry(config.task))(config)


def run_bank(cells: Sequence[Cell]) -> dict[str, str]:
    """Run the cells that have not finished. Returns the errors of those that diverged, by id."""
    cells = [cell for cell in cells if not is_finished(cell)]
    if not cells:
        return {}
    # Adam's moments for dead units decay to denormals, on which a CPU is tens of times slower.
    torch.set_flush_denormal(True)
    with ExitStack() as stack:
        stack.callback(torch.set_flush_denormal, False)
        return _run_tracked(cells, [stack.enter_context(Tracker(cell)) for cell in cells])


def _run_tracked(cells: Sequence[Cell], trackers: Sequence[Tracker]) -> dict[str, str]:
    started = time.monotonic()
    configs = [cell.config for cell in cells]
    task, backbones = make_task(configs[0]), Backbones()
    if isinstance(task, TrainedTask):
        runs = _train(task, configs, backbones, lambda cell, values: trackers[cell].log(values))
    else:
        runs = [_prompt(task, config, backbones) for config in configs]
    errors = {}
    for cell, run, tracker in zip(cells, runs, trackers, strict=True):
        origin = provenance(cell.config, task, backbones.source(cell.config), run)
        origin |= {"seconds": round(time.monotonic() - started, 1), "cells_in_bank": len(cells)}
        try:
            results, resampled = assemble_results(cell.config, task, run, origin)
        except UserError as error:
            errors[cell.id] = str(error)
            tracker.failed = True
            continue
        results["notes"] += tracker.notes
        write_cell(cell, results, resampled, run)
        tracker.publish(results)
    return errors


def _train(
    task: TrainedTask, configs: Sequence[Config], backbones: Backbones, log: Log
) -> list[CellRun]:
    found = {source_key(s): s for config in configs for s in backbones.sources(config)}
    places = {key: place for place, key in enumerate(found)}

    def reading(config: Config, twin: str | None) -> Reading:
        backbone, layer = source_key(backbones.source(config, twin))
        embeddings = places[backbone, 0] if "conditional" in config.scores else None
        return Reading(places[backbone, layer], embeddings)

    readings = [
        {twin: reading(config, twin) for twin in (None, *registry.twins_of(config))}
        for config in configs
    ]
    return Bank(task, configs, list(found.values()), readings, log).run()


def _prompt(task: Any, config: Config, backbones: Backbones) -> CellRun:
    run = CellRun(counts=task.counts, test_sets=[value_digest(task.words)])
    run.device = choose_device(config.trainer.accelerator)
    for twin in (*registry.twins_of(config), None):
        outcome, run.predictions = task.ask(backbones.source(config, twin).backbone)
        run.outcomes[twin] = [{"": outcome}]
    return run


def record_failure(cells: Sequence[Cell], error: BaseException) -> dict[str, str]:
    """Keep the error beside each unfinished cell, and return its message by id."""
    expected = isinstance(error, UserError | OSError)
    message = str(error) if expected else f"{type(error).__name__}: {error}"
    unfinished = [cell for cell in cells if not is_finished(cell)]
    for cell in unfinished:
        write_failure(cell, message if expected else "".join(traceback.format_exception(error)))
    return {cell.id: message for cell in unfinished}
