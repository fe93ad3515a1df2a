"""`study.json`: which cells a study's folder was last asked for, and which before that."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

from lightprobe.store.files import FORMAT, Cell, Results, read_stored, write_text
from lightprobe.store.upgrade import upgrade_plan
from lightprobe_core.errors import FormatError, UserError

PLANNED = "study.json"


@dataclass(frozen=True)
class Planned:
    cells: list[str] = field(default_factory=list)
    """The ids of the last grid to be started."""
    outdated: list[str] = field(default_factory=list)
    """The stored cells that had the settings of one of these, and other inputs."""
    earlier: list[str] = field(default_factory=list)
    """The other ids ever planned, the latest first."""


def write_plan(output: Path, cells: Sequence[Cell]) -> None:
    """So that a report can tell a study that is partly done, and the cells that are outdated."""
    try:
        before = read_plan(output)
    except FormatError:
        raise
    except UserError:
        before = Planned()
    ids = dict.fromkeys(cell.id for cell in cells)
    outdated = [cell_id for cell in cells for cell_id in cell.outdates]
    earlier = [cell_id for cell_id in [*before.cells, *before.earlier] if cell_id not in ids]
    plan = Planned([*ids], outdated, earlier)
    write_text(output / PLANNED, json.dumps({"format": FORMAT, **asdict(plan)}))


def read_plan(output: Path, cells: Iterable[Results] = ()) -> Planned:
    """Only those among the study's `cells` are sure to be in `outdated`."""
    if not (path := output / PLANNED).exists():
        return Planned()
    stored = read_stored(path)
    lists = [value for name, value in stored.items() if name != "format"]
    if all(isinstance(ids, list) and all(isinstance(id_, str) for id_ in ids) for ids in lists):
        with suppress(KeyError):
            plan = upgrade_plan(stored, cells)
            return Planned(*(plan[part.name] for part in fields(Planned)))
    raise UserError(f"{path} is damaged.")
