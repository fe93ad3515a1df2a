"""Where a cell's files go, and how they are written, read and set aside."""

import filecmp
import json
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock
from safetensors import SafetensorError, safe_open

from lightprobe.config.schema import Config
from lightprobe.store.definitions import Definitions
from lightprobe.store.result import Result, config_columns, score_columns
from lightprobe.store.upgrade.results import FORMAT_1_RUN_FILES, upgrade_results
from lightprobe_core.errors import FormatError, UserError
from lightprobe_core.storage import atomic_write, check_format

if TYPE_CHECKING:
    import numpy as np


FORMAT = 2
RESULTS = "results.json"
RESAMPLES = "resamples.safetensors"
ERROR = "error.txt"
PREDICTIONS = "predictions.jsonl"
TRANSFER_PREDICTIONS = "transfer_predictions.jsonl"
PROBE = "probe.safetensors"
FILES_BESIDE = (PREDICTIONS, TRANSFER_PREDICTIONS, RESAMPLES, PROBE)
"""Those whose sizes `results.json` records."""
CURVES = "curves.png"
CELLS = "cells"
OLDER = "older"
"""The folder, in a run's or a study's, of the older results that have been replaced."""
FITS = ".fits"
"""The folder in which an unfinished cell keeps its bank's finished fits."""
# A single run's folder may hold the user's files too, which stay where they are.
# `results.json` is deleted first, since it vouches for the others.
RUN_FILES = (RESULTS, *FILES_BESIDE, CURVES, *FORMAT_1_RUN_FILES)
RUN_FOLDERS = ("report", "wandb")

Resamples = dict[str, "np.ndarray"]
"""For each metric, [resamples]: its score on each of the bootstrap's draws."""


@dataclass(frozen=True)
class Cell:
    config: Config
    id: str
    folder: Path
    study: Path | None = None
    replaces: tuple[Path, ...] = ()
    """The folders of its results by an older method, which are set aside when it runs."""
    outdates: tuple[str, ...] = ()
    """The ids of stored cells with its settings, whose data, model or plugins were others."""


def is_finished(cell: Cell) -> bool:
    """A cell whose `results.json` is damaged is not."""
    if stored_id(cell.folder) != cell.id:
        return False
    try:
        result = load_results(cell.folder)
    except FormatError:  # A later release's is never written over.
        return True
    except UserError:
        return False
    return not (cell.config.rerun_older and result.older)


def stored_id(folder: Path) -> str | None:
    """Also of a result that is damaged in other ways, or of a later format."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / RESULTS).read_bytes())).get("id")
    return None


def taken(output: Path) -> UserError:
    return UserError(
        f"output: {output} holds another experiment, or one whose data or model has changed "
        "since. Choose another folder, or delete that one."
    )


@contextmanager
def writing_cell(cell: Cell, result: Result, resamples: Resamples) -> Iterator[None]:
    """Store a result, once the block has written the cell's other files.

    `results.json` comes last, so a folder that has it has everything.
    """
    from safetensors.numpy import save

    folder = cell.folder
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        if stored_id(folder) not in (None, cell.id):
            raise taken(folder)
        drop_fits(cell)
        for leftover in [*folder.glob(".*.partial"), folder / ERROR]:
            leftover.unlink(missing_ok=True)
        yield
        with atomic_write(folder / RESAMPLES) as partial:
            partial.write_bytes(save(resamples, {"format": str(FORMAT)}))
        beside = (folder / name for name in FILES_BESIDE)
        sizes = {path.name: path.stat().st_size for path in beside if path.exists()}
        stored = {"format": FORMAT, "id": cell.id, **result, "file_sizes": sizes}
        write_text(folder / RESULTS, json.dumps(stored, indent=1, ensure_ascii=False) + "\n")


def write_json_lines(path: Path, lines: Iterable[object]) -> None:
    write_text(path, "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines))


def damaged_files(folder: Path, result: Result) -> list[Path]:
    """Those beside `results.json` that are not as it left them. One that is absent is not."""
    sizes = {folder / name: size for name, size in result.file_sizes.items()}
    return [path for path, size in sizes.items() if path.is_file() and path.stat().st_size != size]


def time_of_last_fit(cell: Cell) -> int:
    """In nanoseconds, or 0 if the cell keeps none."""
    with suppress(OSError):
        fits = (cell.folder / FITS).glob("[!.]*")
        return max((path.stat().st_mtime_ns for path in fits), default=0)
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


def load_results(path: str | Path) -> Result:
    """A `results.json`, or the one in a run's folder, in today's format whoever wrote it."""
    path = Path(path) / RESULTS if Path(path).is_dir() else Path(path)
    stored = read_stored(path)
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        result = upgrade_results(stored, FORMAT)
        # Each of these raises if a part is of the wrong shape.
        config_columns(result), score_columns(result), Definitions.stored_in(result)
        if result.id and isinstance(result.score, int | float):
            return result
    raise _damaged(path)


def load_resamples(folder: Path) -> Resamples:
    path = folder / RESAMPLES
    try:
        with safe_open(path, "np") as file:
            version = (file.metadata() or {}).get("format", "")
            resampled = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read {path}: {error}") from None
    check_format(path, int(version) if version.isdecimal() else version, FORMAT)
    return resampled


def result_folders(output: str | Path) -> list[Path]:
    """Every finished cell in a run's or a study's folder, less those that were set aside."""
    paths = Path(output).rglob(RESULTS)
    folders = [path.parent for path in paths if not _is_set_aside(path.relative_to(output))]
    if not folders:
        older = Path(output, OLDER)
        aside = f" Its former results are in {older}." if older.is_dir() else ""
        raise UserError(f"{output} holds no finished run.{aside}")
    return sorted(folders, key=natural_order)


def _is_set_aside(path: Path) -> bool:
    """Under an id, so that a folder which the user has called `older` is not hidden."""
    return bool(re.search(rf"(^|/){OLDER}/\.?[0-9a-f]{{12}}\b[^/]*/{RESULTS}$", path.as_posix()))


def natural_order(name: object) -> list[str | float]:
    """A key that puts `layer=2` before `layer=10`, and `lr=1e-05` before `lr=0.1`."""
    parts = re.split(r"(?<==)(-?\d+(?:\.\d+)?(?:e[-+]\d+)?)", str(name))
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def describe_older(*cells: Result) -> str:
    """A sentence for the reader, or nothing if all are current."""
    older = [cell.older for cell in cells if cell.older]
    if not older:
        return ""
    which = f"{len(older):,} of {len(cells):,} cells are" if len(cells) > 1 else "This result is"
    changes = "; ".join(dict.fromkeys(change for changes in older for change in changes))
    return (
        f"{which} from an older method. Today, {changes}. To renew a result, run its command "
        "again, without rerun_older=false."
    )


def set_aside(cell: Cell) -> None:
    """Move the older results that this cell replaces to `older/ID/`.

    Wherever a kill falls, each is whole in one place, and the next call finishes the move.
    """
    output = cell.study or cell.folder
    for folder in cell.replaces:
        with FileLock(output / ".lock"):
            try:
                result = load_results(folder)
            except UserError:  # Another process has moved it.
                continue
            if not result.older:  # And has finished the cell, too.
                continue
            (output / OLDER).mkdir(exist_ok=True)
            names = (f"{result.id}-{n}" if n > 1 else result.id for n in count(1))
            places = (output / OLDER / name for name in names)
            if cell.study:
                folder.rename(next(place for place in places if not place.exists()))
            else:
                _move_inside(folder, next(p for p in places if _is_free_for(folder, p)))


def _is_free_for(folder: Path, place: Path) -> bool:
    """A place that holds this very result is left from a move that was cut short."""
    if not (place / RESULTS).exists():
        return not place.exists()
    return filecmp.cmp(folder / RESULTS, place / RESULTS, shallow=False)


def _move_inside(folder: Path, place: Path) -> None:
    """A folder cannot be renamed into itself, so its files are copied before any is deleted."""
    files = [folder / name for name in RUN_FILES if (folder / name).exists()]
    if not place.exists():
        with atomic_write(place) as partial:
            partial.mkdir()
            for path in files:
                shutil.copy2(path, partial)
    for name in RUN_FOLDERS:
        if (folder / name).is_dir() and not (place / name).exists():
            (folder / name).rename(place / name)
    for path in files:
        path.unlink()
