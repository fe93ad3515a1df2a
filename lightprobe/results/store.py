"""Where a cell's files go, and how they are written and read. docs/outputs.md has more."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from lightprobe.config.cells import Experiment
from lightprobe.config.schema import Config, flatten
from lightprobe.core.errors import UserError
from lightprobe.core.storage import atomic_write, check_format
from lightprobe.results.corrections import corrections_since
from lightprobe.results.definitions import Definitions

if TYPE_CHECKING:
    from lightprobe.results.cell_run import CellRun

FORMAT = 1
RESULTS = "results.json"
OLDER_RESULTS = "results.older.json"
RESAMPLES = "resamples.safetensors"
ERROR = "error.txt"
PREDICTIONS = "predictions.jsonl"
TRANSFER_PREDICTIONS = "transfer_predictions.jsonl"
CELLS = "cells"
PLANNED = "study.json"
# Results that were stored without their definitions show their loss by their headline.
FIRST_LOSS_UNITS = {
    "mse": "squared error",
    "uuas": "absolute error",
    "root_accuracy": "absolute error",
}

Results = dict[str, Any]
"""The content of a `results.json`."""


@dataclass(frozen=True)
class Cell:
    config: Config
    id: str
    folder: Path
    study: Path | None = None


def choose_output(experiment: Experiment, first_id: str, is_study: bool) -> Path:
    """The folder that the config names, or one under `runs/` that holds nothing else."""

    def is_taken(folder: Path) -> bool:
        if folder.is_file() or (not is_study and (folder / CELLS).exists()):
            return True
        return (folder / RESULTS).exists() and (is_study or _stored_id(folder) != first_id)

    if chosen := experiment.configs[0].output:
        output = Path(chosen).expanduser()
    else:
        output = Path("runs", experiment.name)
        # A sweep's runs may start together, so overrides never compete for the plain name.
        if is_taken(output) or (experiment.overridden and not is_study):
            output = output.with_name(f"{output.name}-{'study' if is_study else first_id[:8]}")
    if is_taken(output):
        raise _taken(output)
    return output


def place_cells(configs: Mapping[str, Config], output: Path, axes: Sequence[str]) -> list[Cell]:
    """A study's cell is found by the id that ends its folder's name, whatever grid made it."""
    if not axes:
        return [Cell(config, cell_id, output) for cell_id, config in configs.items()]
    existing = {folder.name.rpartition("-")[2]: folder for folder in (output / CELLS).glob("*")}
    cells = []
    for cell_id, config in configs.items():
        flat = flatten(config)
        name = ",".join(f"{key.rpartition('.')[2]}={Path(str(flat[key])).name}" for key in axes)
        name = re.sub(r"[^\w=,.-]+", "_", name, flags=re.ASCII)[:80]
        folder = existing.get(cell_id, output / CELLS / f"{name}-{cell_id}")
        cells.append(Cell(config, cell_id, folder, output))
    return cells


def is_finished(cell: Cell) -> bool:
    is_stored = _stored_id(cell.folder) == cell.id
    if is_stored and cell.config.rerun_older:
        return not corrections_since(load_results(cell.folder))
    return is_stored


def _stored_id(folder: Path) -> str | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return json.loads((folder / RESULTS).read_bytes())["id"]
    return None


def _taken(output: Path) -> UserError:
    return UserError(
        f"output: {output} holds another experiment, or one whose data or model has changed "
        "since. Choose another folder, or delete that one."
    )


def write_cell(cell: Cell, results: Results, resampled: Any, run: "CellRun") -> None:
    """`results.json` comes last, so a folder that has it has everything."""
    from safetensors.numpy import save

    from lightprobe.results.figures import draw_curves
    from lightprobe.saved_probe import FILE_NAME

    folder = cell.folder
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        if _stored_id(folder) not in (None, cell.id):
            raise _taken(folder)
        for leftover in [*folder.glob(".*.partial"), folder / ERROR]:
            leftover.unlink(missing_ok=True)
        # An older result is set aside first, since it would vouch for files that are not its own.
        if cell.config.rerun_older and (folder / RESULTS).exists():
            (folder / RESULTS).replace(folder / OLDER_RESULTS)
        write_text(folder / PREDICTIONS, _json_lines(run.predictions))
        if run.transfer_predictions:
            write_text(folder / TRANSFER_PREDICTIONS, _json_lines(run.transfer_predictions))
        with atomic_write(folder / RESAMPLES) as partial:
            partial.write_bytes(save(resampled, {"format": str(FORMAT)}))
        if run.probe is not None:
            run.probe.save(folder / FILE_NAME)
        draw_curves(results, folder / "curves.png")
        stored = {"format": FORMAT, "id": cell.id, **results}
        write_text(folder / RESULTS, json.dumps(stored, indent=1, ensure_ascii=False) + "\n")


def _json_lines(records: Sequence[object]) -> str:
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def write_plan(output: Path, cells: Sequence[Cell]) -> None:
    """So that a report can tell a study that is partly done."""
    write_text(output / PLANNED, json.dumps({"format": FORMAT, "cells": [c.id for c in cells]}))


def planned_ids(output: Path) -> set[str]:
    """The cells of the last grid to be started in each study under a folder."""
    return {id_ for path in output.rglob(PLANNED) for id_ in load_results(path)["cells"]}


def write_failure(cell: Cell, text: str, replace: bool = True) -> None:
    with suppress(OSError):  # The failure may be a full disk.
        if replace or not (cell.folder / ERROR).exists():
            write_text(cell.folder / ERROR, text + "\n")


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def load_results(path: str | Path) -> Results:
    """A `results.json`, or the one in a run's folder."""
    path = Path(path) / RESULTS if Path(path).is_dir() else Path(path)
    try:
        results = json.loads(path.read_bytes())
        version = results["format"]
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is not a result of lightprobe, or is damaged.") from None
    check_format(path, version, FORMAT)
    if "metrics" in results and "definitions" not in results:
        defined = Definitions.registered(results["config"]["task"], results["config"]["scores"])
        unit = FIRST_LOSS_UNITS.get(results["headline"], "bits")
        results["definitions"] = defined.to_store(results, unit)
    return results


def result_folders(output: str | Path) -> list[Path]:
    """Every finished cell in a run's or a study's folder."""
    folders = sorted((path.parent for path in Path(output).rglob(RESULTS)), key=natural_order)
    if not folders:
        raise UserError(f"{output} holds no finished run.")
    return folders


def natural_order(name: object) -> list[str | float]:
    """A key that puts `layer=2` before `layer=10`, and `lr=1e-05` before `lr=0.1`."""
    parts = re.split(r"(?<==)(-?\d+(?:\.\d+)?(?:e[-+]\d+)?)", str(name))
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]
