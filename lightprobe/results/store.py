"""Where a cell's files go, and how they are written and read. docs/outputs.md has more."""

import json
import re
import shutil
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
from lightprobe.results.rows import config_columns, score_columns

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
FITS = ".fits"
"""The folder in which an unfinished cell keeps its bank's finished fits."""
# What every release has stored, and every view relies on.
SHAPE = {
    str: "id headline",
    list: "lower_bounds folds notes warnings",
    dict: "config provenance metrics intervals baselines baselines_of spread counts training "
    "controls other_tests heads curves",
}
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
    """A cell whose `results.json` is damaged is not."""
    stored = _stored(cell.folder)
    if stored.get("id") != cell.id:
        return False
    if stored.get("format") != FORMAT:  # Another release's is never written over.
        return True
    return _is_whole(stored) and not (cell.config.rerun_older and corrections_since(stored))


def _stored(folder: Path) -> Results:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / RESULTS).read_bytes()))
    return {}


def _stored_id(folder: Path) -> str | None:
    return _stored(folder).get("id")


def _is_whole(results: Results) -> bool:
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        config_columns(results), score_columns(results)
        if "definitions" in results:
            Definitions.stored_in(results)
        return (
            all(isinstance(results[k], kind) for kind, keys in SHAPE.items() for k in keys.split())
            and isinstance(results.get("file_sizes", {}), dict)
            and {"finished", "data_hashes", "backbone", "test_set"} <= results["provenance"].keys()
            and isinstance(results["metrics"][results["headline"]], int | float)
        )
    return False


def _taken(output: Path) -> UserError:
    return UserError(
        f"output: {output} holds another experiment, or one whose data or model has changed "
        "since. Choose another folder, or delete that one."
    )


def write_cell(cell: Cell, results: Results, resampled: Any, run: "CellRun") -> None:
    """`results.json` comes last, so a folder that has it has everything."""
    from safetensors.numpy import save

    from lightprobe.probe_file import FILE_NAME
    from lightprobe.results.figures import draw_curves

    folder = cell.folder
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        if (earlier := _stored(folder)).get("id") not in (None, cell.id):
            raise _taken(folder)
        drop_fits(cell)
        for leftover in [*folder.glob(".*.partial"), folder / ERROR]:
            leftover.unlink(missing_ok=True)
        # An older result is set aside first, since it would vouch for files that are not its own.
        if _is_whole(earlier) and corrections_since(earlier):
            (folder / RESULTS).replace(folder / OLDER_RESULTS)
        write_text(folder / PREDICTIONS, _json_lines(run.predictions))
        if run.transfer_predictions:
            write_text(folder / TRANSFER_PREDICTIONS, _json_lines(run.transfer_predictions))
        with atomic_write(folder / RESAMPLES) as partial:
            partial.write_bytes(save(resampled, {"format": str(FORMAT)}))
        if run.probe is not None:
            run.probe.save(folder / FILE_NAME)
        draw_curves(results, folder / "curves.png")
        beside = (
            folder / name for name in (PREDICTIONS, TRANSFER_PREDICTIONS, RESAMPLES, FILE_NAME)
        )
        sizes = {path.name: path.stat().st_size for path in beside if path.exists()}
        stored = {"format": FORMAT, "id": cell.id, **results, "file_sizes": sizes}
        write_text(folder / RESULTS, json.dumps(stored, indent=1, ensure_ascii=False) + "\n")


def _json_lines(records: Sequence[object]) -> str:
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def damaged_files(folder: Path, results: Results) -> list[Path]:
    """Those beside `results.json` that are not as it left them. One that is absent is not."""
    sizes = {folder / name: size for name, size in results.get("file_sizes", {}).items()}
    return [path for path, size in sizes.items() if path.is_file() and path.stat().st_size != size]


def time_of_last_fit(cell: Cell) -> int:
    """In nanoseconds, or 0 if the cell keeps none."""
    with suppress(OSError):
        return max((x.stat().st_mtime_ns for x in (cell.folder / FITS).glob("[!.]*")), default=0)
    return 0


def drop_fits(cell: Cell) -> None:
    shutil.rmtree(cell.folder / FITS, ignore_errors=True)


def write_failure(cell: Cell, text: str, replace: bool = True) -> None:
    with suppress(OSError):  # The failure may be a full disk.
        if replace or not (cell.folder / ERROR).exists():
            write_text(cell.folder / ERROR, text + "\n")


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def read_stored(path: Path) -> dict[str, Any]:
    """A JSON file of a format that this release reads."""
    try:
        stored = json.loads(path.read_bytes())
        version = stored["format"]
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError):
        raise _damaged(path) from None
    check_format(path, version, FORMAT)
    return stored


def _damaged(path: Path) -> UserError:
    return UserError(f"{path} is not a result of lightprobe, or is damaged.")


def load_results(path: str | Path) -> Results:
    """A `results.json`, or the one in a run's folder."""
    path = Path(path) / RESULTS if Path(path).is_dir() else Path(path)
    results = read_stored(path)
    if path.name == RESULTS and not _is_whole(results):
        raise _damaged(path)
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
