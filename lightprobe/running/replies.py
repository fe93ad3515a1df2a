"""The last step of a run with `steer.prompts`: only now is it known which layer was chosen."""

import json
from collections.abc import Sequence
from pathlib import Path

from lightprobe.inference.saved_probe import load_probe
from lightprobe.interventions.replies import with_replies
from lightprobe.running.inputs import InputDigests
from lightprobe.running.plan import Plan
from lightprobe.store.files import RESULTS, Cell, load_results, read_stored, write_text
from lightprobe.tasks.base import make_task


def write_replies(plan: Plan, finished: Sequence[Path]) -> None:
    """Add them to the result of each chosen cell that lacks them."""
    asking = {cell.folder: cell for cell in plan.cells if cell.config.steer.prompts}
    is_waiting = plan.cells[0].config.shard and len(finished) < len(plan.cells)
    if not asking or not finished or is_waiting:
        return
    for folder in _chosen(plan, finished):
        if folder in asking:
            _add_replies(plan, asking[folder])


def _chosen(plan: Plan, finished: Sequence[Path]) -> Sequence[Path]:
    """For each setting, the first seed at its chosen layer."""
    if not plan.is_study:
        return finished
    from lightprobe.store.study import Study  # pandas is slow to import.

    choices = Study(plan.output, finished).summary.choices.values()
    ids = {choice.saved[0].results.id for choice in choices}
    return [cell.folder for cell in plan.cells if cell.id in ids]


def _add_replies(plan: Plan, cell: Cell) -> None:
    config, backbones, result = cell.config, plan.inputs.backbones, load_results(cell.folder)
    if (effect := result.interventions.get("steer")) and effect.replies:
        return
    backbone, layer = source = backbones.source(backbones.layer(config))
    digests = InputDigests.of(config, result.provenance.data_hashes, [source])
    try:
        effect = with_replies(effect, config, backbone, layer, load_probe(cell.folder))
    finally:
        backbone.release()
    digests.check(make_task(config, plan.inputs.tables), [source])
    stored = read_stored(cell.folder / RESULTS)
    stored.setdefault("interventions", {})["steer"] = effect
    write_text(cell.folder / RESULTS, json.dumps(stored, indent=1, ensure_ascii=False) + "\n")
