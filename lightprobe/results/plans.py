"""`study.json`: which cells a study's folder was last asked for, and which before that."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from lightprobe.config.schema import DEFAULTS, NEUTRAL_KEYS, flatten
from lightprobe.core.errors import FormatError, UserError
from lightprobe.core.storage import value_digest
from lightprobe.results.store import FORMAT, Cell, read_stored, write_text

PLANNED = "study.json"


@dataclass(frozen=True)
class Planned:
    cells: list[str] = field(default_factory=list)
    """The ids of the last grid to be started."""
    settings: list[str] = field(default_factory=list)
    """Their `settings_digest`. Another cell with one of these has had its inputs changed."""
    earlier: list[str] = field(default_factory=list)
    """The other ids ever planned, the latest first."""


def settings_digest(flat: Mapping[str, Any]) -> str:
    settings = {k: x for k, x in flat.items() if k not in NEUTRAL_KEYS and x != DEFAULTS.get(k)}
    return value_digest(settings)[:12]


def write_plan(output: Path, cells: Sequence[Cell]) -> None:
    """So that a report can tell a study that is partly done, and the cells that are outdated."""
    try:
        before = read_plan(output)
    except FormatError:
        raise
    except UserError:
        before = Planned()
    ids = dict.fromkeys(cell.id for cell in cells)
    settings = [settings_digest(flatten(cell.config)) for cell in cells]
    plan = Planned([*ids], settings, [x for x in [*before.cells, *before.earlier] if x not in ids])
    write_text(output / PLANNED, json.dumps({"format": FORMAT, **asdict(plan)}))


def read_plan(output: Path) -> Planned:
    if not (path := output / PLANNED).exists():
        return Planned()
    stored = read_stored(path)
    lists = [stored.get(own.name, []) for own in fields(Planned)]
    if not all(isinstance(own, list) and all(isinstance(x, str) for x in own) for own in lists):
        raise UserError(f"{path} is damaged.")
    return Planned(*lists)
