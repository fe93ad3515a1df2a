"""Tables in JSON: an object on each line, or one array of them."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from datamodules.formats.mistakes import each_line
from datamodules.formats.sheets import (
    Field,
    MissingColumns,
    Numeral,
    Sheet,
    Wanted,
    field_of,
    find_columns,
    positions,
)
from lightprobe.core.errors import UserError

_decode = json.JSONDecoder(
    parse_int=Numeral,
    parse_float=Numeral,
    parse_constant=lambda name: None if name == "NaN" else Numeral(name),
).decode


def is_json(path: Path, lines: Sequence[str]) -> bool:
    opening = "".join(line.strip()[:9] for line in lines[:50]) or next(filter(None, lines), "")
    if {".json", ".jsonl", ".ndjson"} & {*path.suffixes} or opening.startswith("{"):
        return True
    return bool(re.match(r"\[\s*[\[{]", opening)) and not {".csv", ".tsv"} & {*path.suffixes}


def read_json(path: Path, lines: Sequence[str], wanted: Wanted) -> Sheet:
    numbers = [number for number, line in enumerate(lines, start=1) if line.strip()]

    def on_line(number: int) -> Any:
        try:
            return _decode(lines[number - 1])
        except (ValueError, RecursionError):
            return None

    if not numbers or (len(numbers) > 1 and _is_row(on_line(numbers[0]))):
        return _sheet(f"{path}, line", numbers, on_line, wanted)
    try:
        whole = _decode("\n".join(lines))
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Expected one JSON object "
            "on each line, or one array of them."
        ) from None
    except RecursionError:
        raise UserError(f"{path}: the JSON is nested too deeply.") from None
    if (rows := _rows_in(whole, wanted)) is None:
        return _sheet(f"{path}, line", numbers[:1], lambda _: whole, wanted)
    return _sheet(f"{path}, row", range(1, len(rows) + 1), lambda n: rows[n - 1], wanted)


def _is_row(value: Any) -> bool:
    return isinstance(value, dict | list)


def _rows_in(whole: Any, wanted: Wanted) -> list[Any] | None:
    """The rows of a document, or None if it is itself the only row."""
    if not isinstance(whole, dict):
        return whole if isinstance(whole, list) else None
    values = list(whole.values())
    if find_columns(list(whole), wanted, "JSON") is None:  # Such as {"data": [rows]}.
        inner = [own for own in values if isinstance(own, list) and own and _is_row(own[0])]
        if len(inner) != 1 or not isinstance(inner[0][0], list):
            return inner[0] if len(inner) == 1 else None
        names = list(map(str, whole.get("columns") or positions(len(inner[0][0]))))
        return [dict(zip(names, row, strict=False)) if _is_row(row) else row for row in inner[0]]
    if all(isinstance(own, dict) for own in values):  # By column, as pandas writes by default.
        return [{name: own.get(key) for name, own in whole.items()} for key in values[0]]
    return None


def _sheet(
    place: str, numbers: Sequence[int], row_at: Callable[[int], Any], wanted: Wanted
) -> Sheet:
    layouts: dict[tuple[str, ...], dict[str, int] | None] = {}
    asked = [*dict.fromkeys([*wanted.required, *wanted.optional, *wanted.guessed])]

    def read(number: int) -> tuple[Field, ...]:
        row, where = row_at(number), f"{place} {number}"
        if isinstance(row, list) and wanted.by_position:
            row = dict(zip(positions(len(row)), row, strict=True))
        if not isinstance(row, dict):
            raise UserError(f"{where}: expected one JSON object for each row.")
        if (names := tuple(row)) not in layouts:
            layouts[names] = find_columns(names, wanted, where)
        if (found := layouts[names]) is None:
            raise MissingColumns(where, wanted.required, ", ".join(names))
        return tuple(
            field_of(_spelt(row[names[found[name]]]), name, wanted, where) if name in found else ""
            for name in asked
        )

    try:
        rows = each_line(read, numbers)
    except UserError:
        if layouts and not any(layouts.values()):
            names = ", ".join(next(iter(layouts)))
            raise MissingColumns(place.rpartition(",")[0], wanted.required, names) from None
        raise
    columns = [*dict.fromkeys(name.strip() for names in layouts for name in names)]
    found = {
        name: columns.index(names[index].strip())
        for names, own in layouts.items()
        for name, index in (own or {}).items()
    }
    fields = {name: [row[at] for row in rows] for at, name in enumerate(asked) if name in found}
    return Sheet(columns, found, {**fields}, place, numbers)


def _spelt(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, bool) else value
