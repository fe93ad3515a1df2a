"""Reading CSV, TSV and JSON Lines into named fields, every one of them text."""

import csv
import json
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from lightprobe.core.errors import UserError, each
from lightprobe.core.lines import MAX_LINE_CHARACTERS, read_lines

DELIMITERS = ("\t", ";", ",")
MAX_LINES_ABOVE_HEADER = 50

Record = tuple[int, dict[str, str]]
"""A line number, and the fields that were asked for."""


class Wanted(NamedTuple):
    """Names of columns, which are matched without regard to case."""

    required: Sequence[str]
    optional: Sequence[str] = ()
    guessed: Sequence[str] = ()
    """Optional too, but they may hold anything, so nothing in them is a mistake."""


class Sheet(NamedTuple):
    columns: list[str]
    """The names of all the columns, wanted or not."""
    records: list[Record]


def read_sheet(path: Path, wanted: Wanted, encoding: str) -> Sheet:
    lines = [line for _, line in read_lines(path, encoding)]
    is_json = next((line for line in lines if line.strip()), "").lstrip().startswith("{")
    read = _read_json if is_json or path.suffix == ".json" else _read_delimited
    if (sheet := read(path, lines, wanted)).records:
        return sheet
    raise UserError(f"{path} holds no rows.")


def _find_columns(names: Sequence[str], wanted: Wanted, where: str) -> dict[str, int] | None:
    folded = [name.strip().casefold() for name in names]
    if not all(name.casefold() in folded for name in wanted.required):
        return None
    found = [name for name in chain(*wanted) if name.casefold() in folded]
    for name in found:
        if folded.count(name.casefold()) > 1 and name not in wanted.guessed:
            raise UserError(f"{where}: more than one column is named {name!r}. Rename the others.")
    return {name: folded.index(name.casefold()) for name in found}


def _no_columns(where: object, required: Sequence[str], seen: str) -> UserError:
    return UserError(
        f"{where}: the columns {' and '.join(map(repr, required))} are not all among "
        f"{seen[:200]!r}. Name yours with data.text_column, data.label_column or data.span_column."
    )


def _read_json(path: Path, lines: list[str], wanted: Wanted) -> Sheet:
    seen: dict[str, None] = {}

    def read(number: int) -> Record:
        line = lines[number - 1]
        where = f"{path}, line {number}"
        try:
            row = json.loads(line, parse_int=str, parse_float=str, parse_constant=str)
            names, values = list(row), list(row.values())
        except (ValueError, AttributeError, TypeError, RecursionError):
            raise UserError(f"{where}: expected one JSON object on each line.") from None
        if (columns := _find_columns(names, wanted, where)) is None:
            raise _no_columns(where, wanted.required, ", ".join(names))
        seen.update(dict.fromkeys(map(str.strip, names)))
        fields = {name: values[index] for name, index in columns.items()}
        for name, value in fields.items():
            if isinstance(value, list | dict) and name not in wanted.guessed:
                raise UserError(f"{where}: {name!r} must be one text or number.")
            if not isinstance(value, str):
                fields[name] = "" if value is None else json.dumps(value)
        return number, fields

    records = each(read, (number for number, line in enumerate(lines, start=1) if line.strip()))
    return Sheet(list(seen), records)


def _read_delimited(path: Path, lines: list[str], wanted: Wanted) -> Sheet:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    header_line, delimiter, header, columns = _find_header(path, lines, wanted)
    width = max(index for index, name in enumerate(header) if name.strip()) + 1
    # Offsets count a text's leading spaces, unless the header shows those to be padding.
    trim = "start" not in columns or f"{delimiter} " in lines[header_line - 1]
    rows = _split_rows(path, lines, header_line, delimiter, trim)

    def read(numbered: tuple[int, list[str]]) -> Record:
        number, row = numbered
        if any(field.strip() for field in row[width:]) or len(row) <= max(
            columns[name] for name in wanted.required
        ):
            raise UserError(
                f"{path}, line {number}: {len(row)} fields under a header of {width}. A text that "
                f"holds {delimiter!r} needs double quotes around it."
            )
        row += [""] * (width - len(row))
        return number, {name: row[index] for name, index in columns.items()}

    records = each(read, (row for row in rows if any(field.strip() for field in row[1])))
    return Sheet([name.strip() for name in header[:width]], records)


def _find_header(
    path: Path, lines: list[str], wanted: Wanted
) -> tuple[int, str, list[str], dict[str, int]]:
    """The first line that names the columns. It also shows what separates them."""
    for number, line in enumerate(lines[:MAX_LINES_ABOVE_HEADER], start=1):
        for delimiter in DELIMITERS:
            header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if columns := _find_columns(header, wanted, f"{path}, line {number}"):
                return number, delimiter, header, columns
    raise _no_columns(path, wanted.required, next((line for line in lines if line.strip()), ""))


def _split_rows(
    path: Path, lines: list[str], header_line: int, delimiter: str, trim: bool
) -> list[tuple[int, list[str]]]:
    body = lines[header_line:]
    reader = csv.reader(
        (f"{line}\n" for line in body), delimiter=delimiter, strict=True, skipinitialspace=trim
    )
    rows, number = [], header_line + 1
    try:
        for row in reader:
            rows.append((number, row))
            number = header_line + reader.line_num + 1
        number = _swallowing_row(rows, delimiter)
    except csv.Error:
        pass
    if not number:
        return rows
    if delimiter == "\t":  # Spreadsheets quote fields, but in most other TSV a quote is plain text.
        return list(enumerate((line.split("\t") for line in body), start=header_line + 1))
    raise UserError(
        f"{path}, line {number}: a double quote is not closed where its field ends. "
        'Quote the whole field, and write a quote inside it as "".'
    )


def _swallowing_row(rows: list[tuple[int, list[str]]], delimiter: str) -> int:
    """The line of a quoted field that seems to have run on through other rows, or 0."""
    last_fields = {row[-1] for _, row in rows if row}
    for number, row in rows:
        for field in row:
            first_line, more, _ = field.partition("\n")
            _, split, ending = first_line.rpartition(delimiter)
            if more and (
                (split and ending.strip() in last_fields) or (delimiter == "\t" and "\t" in field)
            ):
                return number
    return 0
