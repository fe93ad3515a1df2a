"""Results from an older method: telling the reader of them, and making way for new ones."""

import filecmp
import shutil
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock

from lightprobe.store.files import CURVES, FILES_BESIDE, OLDER, RESULTS, Cell, load_results
from lightprobe.store.upgrade import FORMAT_1_RUN_FILES
from lightprobe_core.errors import UserError
from lightprobe_core.storage import atomic_write

# A single run's folder may hold the user's files too, which stay where they are.
# `results.json` is deleted first, since it vouches for the others.
RUN_FILES = (RESULTS, *FILES_BESIDE, CURVES, *FORMAT_1_RUN_FILES)
RUN_FOLDERS = ("report", "wandb")


def describe_older(*cells: Mapping[str, Any]) -> str:
    """A sentence for the reader, or nothing if all are current."""
    older = [cell["older"] for cell in cells if "older" in cell]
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
                results = load_results(folder)
            except UserError:  # Another process has moved it.
                continue
            if "older" not in results:  # And has finished the cell, too.
                continue
            (output / OLDER).mkdir(exist_ok=True)
            names = (f"{results['id']}-{n}" if n > 1 else results["id"] for n in count(1))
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
