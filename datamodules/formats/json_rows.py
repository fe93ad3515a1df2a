"""Tables in JSON: an object on each line, or one array of them.

Arrow's types are not used: they would respell numbers, and refuse or pad with nulls the chats whose
fields differ from row to row.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from datamodules.formats.sheets import (
    FOR_CLASSES,
    PIECE_ROWS,
    Sheet,
    find_column,
    has_columns,
    is_position,
    positions,
)
from lightprobe_core.errors import UserError, each_line


class Numeral(str):
    """A number of JSON, spelt as it was written."""

    __slots__ = ()


_decode = json.JSONDecoder(
    parse_int=Numeral,
    parse_float=Numeral,
    parse_constant=lambda name: None if name == "NaN" else Numeral(name),
).decode


def is_json(path: Path, lines: Sequence[str]) -> bool:
    opening = "".join(line.strip()[:9] for line in lines[:50]) or next(filter(None, lines), "")
    if {".json", ".jsonl", ".ndjson"} & {*path.suffixes} or opening.startswith("{"):
        return True
    return bool(re.match(r'\[\s*[\[{"]', opening)) and not {".csv", ".tsv"} & {*path.suffixes}


def read_json(path: Path, lines: Sequence[str], required: Sequence[str]) -> Sheet:
    numbers = [number for number, line in enumerate(lines, start=1) if line.strip()]
    if len(numbers) > 1 and isinstance(_on_line(lines[numbers[0] - 1]), dict | list | str):
        return _sheet(path, "line", numbers, map(_on_line, filter(str.strip, lines)), required)
    try:
        document = _decode("\n".join(lines))
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Expected one JSON object "
            "on each line, or one array of them."
        ) from None
    except RecursionError:
        raise UserError(f"{path}: the JSON is nested too deeply.") from None
    if (rows := _rows_in(document, required, path)) is None:
        return _sheet(path, "line", numbers[:1], [document], required)
    return _sheet(path, "row", range(1, len(rows) + 1), rows, required)


def has_row_on_each_line(lines: Sequence[str]) -> bool:
    """From a file's first lines, of which some may be damaged. An array may have a row on each."""
    first, *others = (line.strip() for line in lines if line.strip())
    if isinstance(_on_line(first), dict | list | str):
        return bool(others)
    rows = sum(isinstance(_on_line(line), dict) for line in others)
    return not first.startswith("[") and 2 * rows > len(others) > 1


def stream_json(path: Path, lines: Iterator[str], required: Sequence[str]) -> Iterator[Sheet]:
    """JSON Lines, in pieces. A row that cannot be read is among its sheet's `faults`."""
    filled = ((number, line) for number, line in enumerate(lines, start=1) if line.strip())
    count = 0
    while piece := list(islice(filled, PIECE_ROWS)):
        numbers, rows = [number for number, _ in piece], (_on_line(line) for _, line in piece)
        sheet = _sheet(path, "line", numbers, rows, required, faults={})
        yield replace(sheet, indices=range(count, count := count + len(piece)))


def _on_line(line: str) -> Any:
    try:
        return _decode(line)
    except (ValueError, RecursionError):
        return None


def _is_row(value: Any) -> bool:
    return isinstance(value, dict | list)


def _are_texts(value: Any) -> bool:
    return isinstance(value, list) and all(type(text) is str for text in value)


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(message, dict) for message in value)


def _rows_in(document: Any, required: Sequence[str], path: Path) -> list[Any] | None:
    """None if the document is itself the only row."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else None
    values = list(document.values())
    if len(values) == len(required) == 1 and _are_texts(values[0]):  # Such as {"prompts": [texts]}.
        return None if has_columns(list(document), required, path) else list(values[0])
    if not has_columns(list(document), required, path):  # Such as {"data": [rows]}.
        inner = [rows for rows in values if isinstance(rows, list) and rows and _is_row(rows[0])]
        if len(inner) != 1 or not isinstance(inner[0][0], list):
            return inner[0] if len(inner) == 1 else None
        names = list(map(str, document.get("columns") or positions(len(inner[0][0]))))
        return [dict(zip(names, row, strict=False)) if _is_row(row) else row for row in inner[0]]
    if all(isinstance(column, dict) for column in values):  # As pandas writes by default.
        return [{name: column.get(key) for name, column in document.items()} for key in values[0]]
    return None


def _sheet(
    path: Path,
    unit: str,
    numbers: Sequence[int],
    rows: Iterable[Any],
    required: Sequence[str],
    faults: dict[int, str] | None = None,
) -> Sheet:
    """`faults` gets the mistake of each row that has one. Without it, they are raised."""
    columns: dict[str, dict[int, Any]] = defaultdict(dict)

    def refuse(number: int, cause: str) -> None:
        fault = f"{path}, {unit} {number}: {cause}"
        if faults is None:
            raise UserError(fault)
        faults.setdefault(number, fault)

    def add(numbered: tuple[int, Any]) -> None:
        number, row = numbered
        if isinstance(row, list) and all(map(is_position, required)):
            row = dict(zip(positions(len(row)), row, strict=True))
        if len(required) == 1 and (isinstance(row, str) or _is_chat(row)):
            row = {required[0]: row}
        elif _is_chat(row):
            row = {"messages": row}
        if not isinstance(row, dict):
            hint = f" {FOR_CLASSES}" if isinstance(row, str) else ""
            hint = " This one is not valid JSON, or is null." if row is None else hint
            refuse(number, f"expected one JSON object for each row.{hint}")
            return
        for name, value in row.items():
            columns[name][number] = json.dumps(value) if isinstance(value, bool) else value

    each_line(add, zip(numbers, rows, strict=True))
    names = list(columns)
    for name in required:
        index = find_column(names, name, path)
        if index is not None or faults is not None:
            column = {} if index is None else columns[names[index]]
            gaps = (number for number in numbers if number not in column)
            each_line(partial(refuse, cause=f"this row has no key {name!r}."), gaps)

    def values(index: int) -> list[Any]:
        return list(map(columns[names[index]].get, numbers))

    return Sheet(path, names, values, unit, numbers, faults=faults or {})
