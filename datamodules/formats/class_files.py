"""A table that comes as a file, or a list of texts, for each class."""

import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from datamodules.formats.delimited import USUAL_NAME
from datamodules.formats.frames import InMemory
from datamodules.formats.json_rows import is_json
from datamodules.formats.sheets import Place, Sheet, find_column, is_position
from lightprobe_core.errors import UserError

_TABLE_SUFFIXES = {".csv", ".tsv"}


@dataclass(frozen=True)
class ByClass:
    """Each class's name, with the file or the table in memory that holds its rows."""

    parts: tuple[tuple[str, Path | InMemory], ...]
    title: str

    def __str__(self) -> str:
        return self.title

    @property
    def name(self) -> str:
        return "+".join(part.name for _, part in self.parts)


def name_of_files(given: str | Mapping[str, Any]) -> str:
    """What a config's file is called in results. One for each class are `folder/a.json+b.json`."""
    if not isinstance(given, Mapping):
        return str(given)
    first, *others = map(Path, given.values())
    share_folder = all(path.parent == first.parent for path in others)
    return "+".join([str(first), *(path.name if share_folder else str(path) for path in others)])


def as_lines(path: Path, lines: Sequence[str], column: str) -> Sheet | None:
    """A text on each line, as the one `column`. None if the file looks like a table."""
    texts = {number: line for number, line in enumerate(lines, start=1) if line.strip()}
    if not texts or _TABLE_SUFFIXES & {suffix.lower() for suffix in path.suffixes}:
        return None
    first = next(iter(texts.values())).strip()
    names = [name.strip(' "') for name in re.split(r"[,;\t]", first)]
    is_named = any(
        USUAL_NAME.fullmatch(name) or name.casefold() == column.casefold() for name in names
    )
    is_header = is_named and not any(" " in name for name in names)
    if is_header or is_json(path, lines) or all("\t" in text.strip() for text in texts.values()):
        return None
    return Sheet(path, [column], lambda _: list(texts.values()), "line", list(texts))


@dataclass(frozen=True)
class _Stacked(Sheet):
    """The rows of several sheets. Its `numbers` are where each sheet begins, and then the end."""

    sheets: Sequence[Sheet] = ()

    def __len__(self) -> int:
        return self.numbers[-1]

    def index(self, name: str) -> int | None:
        """A position counts the columns of the first file."""
        if is_position(name) and name not in self.names:
            at = self.sheets[0].index(name)
            name = "" if at is None else self.sheets[0].names[at].strip()
        return find_column(self.names, name, self.origin)

    def where(self, row: int) -> str:
        part = bisect_right(self.numbers, row) - 1
        return self.sheets[part].where(row - self.numbers[part])

    def places(self) -> list[Place]:
        return [
            (("file", str(sheet.origin)), *place)
            for sheet in self.sheets
            for place in sheet.places()
        ]


def stacked(
    origin: ByClass, sheets: Mapping[str, Sheet], required: Sequence[str], label: str
) -> Sheet:
    """As one, with the classes in its column `label`. Each has the `required` columns."""
    if label.casefold() in map(str.casefold, required):
        raise UserError(f"{origin}: {label!r} cannot hold the texts and stand for the labels too.")
    names, notes = {name.casefold(): name for name in (label, *required)}, list[str]()
    for name, sheet in sheets.items():
        used = set(map(sheet.index, required))
        for index, other in enumerate(sheet.names):
            if index not in used and other.strip():
                names.setdefault(other.strip().casefold(), other.strip())
        notes += sheet.notes
        if not label.isdecimal() and label in sheet:
            notes.append(f"Every row of {sheet.origin} is {name!r}. Its {label!r} is not used.")
    columns = list(names.values())

    def values(index: int) -> list[Any]:
        found: list[Any] = []
        for name, sheet in sheets.items():
            at = sheet.index(columns[index]) if index else None
            found += [None if index else name] * len(sheet) if at is None else sheet.values(at)
        return found

    starts = [0, *accumulate(map(len, sheets.values()))]
    return _Stacked(origin, columns, values, "row", starts, notes, sheets=[*sheets.values()])
