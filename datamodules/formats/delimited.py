"""CSV and TSV, with a header or without, and what R's `write.table` writes."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from datamodules.formats.headers import judge_first_row
from datamodules.formats.mistakes import each_line
from datamodules.formats.sheets import MissingColumns, Sheet, Wanted, find_columns, positions
from lightprobe.core.errors import UserError
from lightprobe.core.lines import MAX_LINE_CHARACTERS

DELIMITERS = ("\t", ";", ",")
MAX_LINES_ABOVE_HEADER = 50

Numbered = tuple[int, list[str]]
"""The line on which a row begins, and its fields."""


class _Layout(NamedTuple):
    header_line: int
    """0 if there is none."""
    delimiter: str
    names: list[str]
    found: dict[str, int]


def read_delimited(path: Path, lines: list[str], wanted: Wanted) -> Sheet:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    layout = (_by_position if wanted.by_position else _by_header)(path, lines, wanted)
    if layout is None:
        raise MissingColumns(path, wanted.required, next(filter(str.strip, lines), ""))
    return _read(path, lines, wanted, layout)


def _read(path: Path, lines: list[str], wanted: Wanted, layout: _Layout) -> Sheet:
    header_line, delimiter, names, found = layout
    width = max(index for index, name in enumerate(names) if name.strip()) + 1
    width = max(width, max(found.values()) + 1)
    header = lines[header_line - 1] if header_line else ""
    # Offsets count a text's leading spaces, unless the header shows those to be padding.
    trim = "start" not in found or f"{delimiter} " in header
    rows = _split_rows(path, lines, layout, trim)
    rows = [row for row in rows if "".join(row[1]).strip() or len(row[1]) == width == 1]
    if header_line and _has_row_names(rows, width, header):
        rows = [(number, row[1:]) for number, row in rows]
    least = max(found[name] for name in wanted.required) + 1

    def fit(numbered: Numbered) -> None:
        number, row = numbered
        if len(row) < least or "".join(row[width:]).strip():
            others = "under a header of" if header_line else "where other rows have"
            raise UserError(
                f"{path}, line {number}: {len(row)} fields {others} {width}. A text that "
                f"holds {delimiter!r} needs double quotes around it."
            )
        row += [""] * (width - len(row))

    each_line(fit, (row for row in rows if len(row[1]) != width))
    notes = []
    if not header_line and rows:
        is_header, note = judge_first_row([row for _, row in rows], [*found.values()])
        notes = [f"{path}, line {rows[0][0]}: {note}"] if note else []
        if is_header:
            number, names = rows[0]
            named = find_columns(names, wanted, f"{path}, line {number}") or found
            sheet = _read(path, lines, wanted, _Layout(number, delimiter, names, named))
            return replace(sheet, notes=notes)
    kept = found if header_line else dict(zip(names, range(width), strict=True))
    return Sheet(
        [name.strip() for name in names[:width]],
        found,
        {name: [row[index] for _, row in rows] for name, index in kept.items()},
        f"{path}, line",
        [number for number, _ in rows],
        notes,
        has_header=bool(header_line),
    )


def _fields(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _by_header(path: Path, lines: list[str], wanted: Wanted) -> _Layout | None:
    """The first line that names the columns. It also shows what separates them."""
    top = list(enumerate(lines[:MAX_LINES_ABOVE_HEADER], start=1))
    tries = [(number, line, delimiter) for number, line in top for delimiter in DELIMITERS]
    # Spaces separate words too, so only R's quotes or a line of nothing else makes them delimiters.
    tries += [
        (number, line, " ")
        for number, line in top
        if re.fullmatch(r'("[^"]*" +)+"[^"]*" *', line) or len(line.split()) == len(wanted.required)
    ]
    for number, line, delimiter in tries:
        names = _fields(line, delimiter)
        if found := find_columns(names, wanted, f"{path}, line {number}"):
            return _Layout(number, delimiter, names, found)
    return None


def _by_position(path: Path, lines: list[str], wanted: Wanted) -> _Layout | None:
    """The delimiter is the one that gives the most rows one width."""
    filled = ((number, line) for number, line in enumerate(lines, start=1) if line.strip())
    if not (top := list(islice(filled, MAX_LINES_ABOVE_HEADER))):
        return None
    number, first = top[0]
    options: list[tuple[bool, int, int, str, int]] = []
    for delimiter in (*DELIMITERS, *[" "] * bool(re.search(r'^".*" |^\S+ ".*"', first))):
        rows = (_fields(line, delimiter) for _, line in top)
        [(width, count)] = Counter(map(len, rows)).most_common(1)
        if width > 1 and 2 * count > len(top):
            options.append((delimiter == "\t", count, -len(options), delimiter, width))
    *_, delimiter, width = max(options, default=(True, 0, 0, "\t", 1))
    names = [name.strip() for name in _fields(first, delimiter)]
    at_text = names[int(wanted.required[0]) - 1 :][:1]
    # Columns may be named by numbers, as pandas does. A row's own numbers stand beside a text.
    if {*wanted.required} <= {*names} and not any(" " in name for name in at_text):
        found = find_columns(names, wanted, f"{path}, line {number}")
        return _Layout(number, delimiter, names, found) if found else None
    found = find_columns(positions(width), wanted, path)
    return _Layout(0, delimiter, positions(width), found) if found else None


def _has_row_names(rows: Sequence[Numbered], width: int, header: str) -> bool:
    """R puts a name before each row, and none above them."""
    return (
        all(len(row) == width + 1 for _, row in rows)
        and any(row[-1].strip() for _, row in rows)
        and len({row[0] for _, row in rows}) == len(rows)
        and (header.startswith('"') or all(row[0].isdecimal() for _, row in rows))
    )


def _split_rows(path: Path, lines: list[str], layout: _Layout, trim: bool) -> list[Numbered]:
    first, delimiter = layout.header_line + 1, layout.delimiter
    body = lines[layout.header_line :]
    bodies = [body]
    if lines[max(first - 2, 0)].startswith('"') and any('\\"' in line for line in body):
        # R writes a quote in a text as \", and leaves other backslashes as they are.
        is_likely = any(re.search(r'\\"(?!")', line) for line in body)
        bodies.insert(0 if is_likely else 1, [line.replace('\\"', '""') for line in body])
    faults = []
    for own in bodies:
        rows, fault = _parse(own, first, delimiter, trim)
        if not fault:
            return rows
        faults.append(fault)
    if delimiter == "\t":  # Spreadsheets quote fields, but in most other TSV a quote is plain text.
        return list(enumerate((line.split("\t") for line in body), start=first))
    raise UserError(
        f"{path}, line {faults[0]}: a double quote is not closed where its field ends. "
        'Quote the whole field, and write a quote inside it as "".'
    )


def _parse(body: list[str], first: int, delimiter: str, trim: bool) -> tuple[list[Numbered], int]:
    """The rows, and the line of a quote that is out of place, or 0."""
    reader = csv.reader(
        (f"{line}\n" for line in body), delimiter=delimiter, strict=True, skipinitialspace=trim
    )
    rows, number = [], first
    try:
        for row in reader:
            rows.append((number, row))
            number = first + reader.line_num
    except csv.Error:
        return rows, number
    return rows, _swallowing_row(rows, delimiter) if len(rows) < len(body) else 0


def _swallowing_row(rows: list[Numbered], delimiter: str) -> int:
    """The line of a quoted field that seems to have run on through other rows, or 0."""
    last_fields = {row[-1] for _, row in rows if row}
    for number, row in rows:
        for field in row:
            first_line, more, _ = field.partition("\n")
            _, split, ending = first_line.rpartition(delimiter)
            if more and (
                (split and delimiter != " " and ending.strip() in last_fields)
                or (delimiter == "\t" and "\t" in field)
            ):
                return number
    return 0
