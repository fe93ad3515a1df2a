"""CSV and TSV, with a header or without, and what R's `write.table` writes.

The `csv` module parses, and this finds the header and the separator. pyarrow's reader is not used:
it lets an open quote swallow the rows below in silence, and it knows no row's line.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from datamodules.formats.sheets import (
    PIECE_ROWS,
    MissingColumns,
    Sheet,
    find_column,
    has_columns,
    is_position,
    positions,
)
from lightprobe_core.errors import UserError, each_line
from lightprobe_core.lines import MAX_LINE_CHARACTERS

DELIMITERS = ("\t", ";", ",")
MAX_LINES_ABOVE_HEADER = 50
COMPARED_ROWS = 1000
USUAL_NAME = re.compile(
    r"(text|sentence|statement|prompt|input|word|token|label|class|(ner|pos)?_?tag|target)s?_?\d?",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?", re.IGNORECASE)

Line = tuple[int, list[str]]
"""The number of the line on which a row begins, and its fields."""
Faults = dict[int, str] | None
"""Gets the mistake of each row that has one, by its line. With None, mistakes are raised."""


class _Header(NamedTuple):
    line: int
    """0 if the file has none, and `names` are positions."""
    delimiter: str
    names: list[str]
    skipped: int = 0
    """How many lines under it came in earlier pieces of the file."""


def read_delimited(path: Path, lines: list[str], required: Sequence[str]) -> Sheet:
    """The `required` columns, of which the text's is the first, show where the header is."""
    return _sheet(path, lines, _header(path, lines, required), required, None)[0]


def stream_delimited(path: Path, lines: Iterator[str], required: Sequence[str]) -> Iterator[Sheet]:
    """As `read_delimited`, in pieces. A row that cannot be read is among its sheet's `faults`."""
    top = list(islice(lines, PIECE_ROWS))
    header, count = _header(path, top, required), 0
    for body in _pieces(chain(top[header.line :], lines), header.delimiter):
        piece = top[: header.line] + body
        sheet, header, size = _sheet(path, piece, header, required, {})
        yield replace(sheet, indices=[count + index for index in sheet.indices])
        count += size
        header = header._replace(skipped=header.skipped + len(piece) - header.line)


def _pieces(lines: Iterator[str], delimiter: str) -> Iterator[list[str]]:
    """They are not cut inside a quoted field."""
    held: list[str] = []

    def holding(line: str) -> str:
        held.append(line)
        return f"{line}\n"

    rows = csv.reader(map(holding, lines), delimiter=delimiter, skipinitialspace=True)
    while True:
        with suppress(csv.Error):  # An open quote has reached the limit of a field.
            list(islice(rows, PIECE_ROWS))
        if not held:
            return
        yield held.copy()
        held.clear()


def _header(path: Path, lines: list[str], required: Sequence[str]) -> _Header:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    find = _header_by_position if all(map(is_position, required)) else _header_by_name
    if (header := find(path, lines, required)) is None:
        raise MissingColumns(path, required, next(filter(str.strip, lines)))
    return header


def _sheet(
    path: Path, lines: list[str], header: _Header, required: Sequence[str], faults: Faults
) -> tuple[Sheet, _Header, int]:
    """Also the header, which the first row may turn out to be, and the count of all rows."""
    (rows, indices, count), notes = _rows(path, lines, header, required, faults), []
    if rows and not (header.line or header.skipped):
        number, first = rows[0]
        is_header, note = _judge_first_row(rows, [int(name) - 1 for name in required])
        notes = [f"{path}, line {number}: {note}"] if note else []
        if is_header:
            header = _Header(number, header.delimiter, first)
            rows, indices, count = _rows(path, lines, header, required, faults)
    names = [name.strip() for name in header.names]
    columns = [[fields[index] for _, fields in rows] for index in range(len(names))]
    numbers = [number for number, _ in rows]
    parts = path, names, columns.__getitem__, "line", numbers, notes, bool(header.line)
    return Sheet(*parts, indices=indices, faults=faults or {}), header, count


def _fields(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _header_by_name(path: Path, lines: list[str], required: Sequence[str]) -> _Header | None:
    """The first line that names the columns. It also shows what separates them."""
    top = list(enumerate(lines[:MAX_LINES_ABOVE_HEADER], start=1))
    tries = [(number, line, delimiter) for number, line in top for delimiter in DELIMITERS]
    # Spaces separate words too, so only R's quotes or a line of nothing else makes them delimiters.
    tries += [
        (number, line, " ")
        for number, line in top
        if re.fullmatch(r'("[^"]*" +)+"[^"]*" *', line) or len(line.split()) == len(required)
    ]
    for number, line, delimiter in tries:
        if has_columns(names := _fields(line, delimiter), required, f"{path}, line {number}"):
            return _Header(number, delimiter, names)
    return None


def _header_by_position(path: Path, lines: list[str], required: Sequence[str]) -> _Header | None:
    """The delimiter is a tab if that fits, and else the one that gives the most rows one width."""
    filled = ((number, line) for number, line in enumerate(lines, start=1) if line.strip())
    top = list(islice(filled, MAX_LINES_ABOVE_HEADER))
    number, first = top[0]
    is_from_r = re.search(r'^".*" |^\S+ ".*"', first)
    delimiter, width, most = "\t", 1, len(top) // 2
    for candidate in (*DELIMITERS, " ") if is_from_r else DELIMITERS:
        [(size, count)] = Counter(len(_fields(line, candidate)) for _, line in top).most_common(1)
        if size > 1 and count > most:
            delimiter, width, most = candidate, size, count
            if candidate == "\t":
                break
    names = [name.strip() for name in _fields(first, delimiter)]
    at_text = names[int(required[0]) - 1 :][:1]
    # Columns may be named by numbers, as pandas does. The numbers of a row stand beside a text.
    if set(required) <= set(names) and not any(" " in name for name in at_text):
        return _Header(number, delimiter, names)
    return _Header(0, delimiter, positions(width)) if max(map(int, required)) <= width else None


def _judge_first_row(rows: Sequence[Line], columns: Sequence[int]) -> tuple[bool, str]:
    """Whether it is a header, and a note. `columns` are those that are read, from the text's."""
    first, text = rows[0][1], columns[0]
    odd = [index for index in range(len(first)) if _stands_out([row[index] for _, row in rows])]
    names = ", ".join(repr(first[index][:40]) for index in odd)
    if text in odd and (len(odd) > 1 or USUAL_NAME.fullmatch(first[text].strip())):
        return True, f"this is read as a header, since it holds {names}."
    if set(odd) & set(columns[1:]):
        return False, (
            f"this is read as a row, though no other row is like it in {names}. If it is a "
            "header, give the columns by name."
        )
    return False, ""


def _stands_out(column: Sequence[str]) -> bool:
    """Whether the first field looks like a name for the others."""
    first, *rest = map(str.strip, column)
    others = Counter(filter(None, rest[:COMPARED_ROWS]))
    if not first or not others or _NUMBER.fullmatch(first) or first in rest:
        return False
    spaced = sum(count for value, count in others.items() if " " in value)
    return bool(
        USUAL_NAME.fullmatch(first)
        or all(map(_NUMBER.fullmatch, others))
        or min(others.values()) > 1
        or (" " not in first and spaced > 0.9 * others.total())
    )


def _rows(
    path: Path, lines: list[str], header: _Header, required: Sequence[str], faults: Faults
) -> tuple[list[Line], list[int], int]:
    """Those under the header that are not empty, each with a field for every name.

    Also their indices and the count of all, as in pandas: a blank line is no row, but commas are,
    and so is a header that recurs where two files were joined.
    """
    least = 1 + max(find_column(header.names, name, path) or 0 for name in required)
    width = max(least, *(index + 1 for index, name in enumerate(header.names) if name.strip()))
    rows = _split_rows(path, lines, header, faults)
    rows = [row for row in rows if "".join(row[1]).strip() or len(row[1]) >= min(width, 2)]
    headers = _later_headers(path, rows, header)
    indices = [
        index
        for index, (number, fields) in enumerate(rows)
        if ("".join(fields).strip() or len(fields) == 1) and number not in headers
    ]
    count, rows = len(rows), [rows[index] for index in indices]
    if header.line and _have_row_names(rows, width, lines[header.line - 1]):
        rows = [(number, fields[1:]) for number, fields in rows]

    def pad(row: Line) -> None:
        number, fields = row
        if len(fields) < least or "".join(fields[width:]).strip():
            others = "under a header of" if header.line else "where other rows have"
            fault = (
                f"{path}, line {number}: {len(fields)} fields {others} {width}. A text that "
                f"holds {header.delimiter!r} needs double quotes around it."
            )
            if faults is None:
                raise UserError(fault)
            faults.setdefault(number, fault)
            fields.clear()
        fields += [""] * (len(header.names) - len(fields))

    each_line(pad, (row for row in rows if not len(row[1]) == width == len(header.names)))
    return rows, indices, count


def _later_headers(path: Path, rows: Sequence[Line], header: _Header) -> set[int]:
    """The lines that repeat the header. In a single column, its name may well be a text."""

    def plain(fields: Sequence[str]) -> list[str]:
        return [field.strip('\ufeff" ').casefold() for field in fields]

    names, found = plain(header.names), set[int]()
    if sum(name != "" and not name.isdecimal() for name in names) < 2:
        return found
    for number, fields in rows:
        if fields[-1].strip().casefold() in names and sorted(plain(fields)) == sorted(names):
            if plain(fields) != names:
                raise UserError(
                    f"{path}, line {number}: a second header puts the columns in another order. "
                    "Give all the rows one order."
                )
            found.add(number)
    return found


def _have_row_names(rows: Sequence[Line], width: int, header: str) -> bool:
    """R puts a name before each row, and none above them."""
    return (
        all(len(fields) == width + 1 for _, fields in rows)
        and any(fields[-1].strip() for _, fields in rows)
        and len({fields[0] for _, fields in rows}) == len(rows)
        and (header.startswith('"') or all(fields[0].isdecimal() for _, fields in rows))
    )


def _split_rows(path: Path, lines: list[str], header: _Header, faults: Faults) -> list[Line]:
    first, delimiter = header.line + header.skipped + 1, header.delimiter
    top, body = lines[max(header.line - 1, 0)], lines[header.line :]
    # Offsets count a text's leading spaces, and a completion may open with one. So they are kept,
    # unless the header or a quote after them shows them to be padding.
    trim = delimiter == " " or f"{delimiter} " in top
    if not trim and "start" not in map(str.casefold, header.names):
        trim = any(map(re.compile(f'(^|{delimiter}) +"(?!")').search, body))
    bodies = [body]
    if top.startswith('"') and any('\\"' in line for line in body):
        # R writes a quote in a text as \", and leaves other backslashes as they are.
        is_likely = any(re.search(r'\\"(?!")', line) for line in body)
        bodies.insert(0 if is_likely else 1, [line.replace('\\"', '""') for line in body])
    while True:
        strays = []
        for candidate in bodies:
            rows, stray = _parse(candidate, first, delimiter, trim)
            if not stray:
                return rows
            strays.append(stray)
        if delimiter == "\t":  # Spreadsheets quote fields, but in most TSV a quote is plain text.
            return list(enumerate((line.split("\t") for line in body), start=first))
        fault = (
            f"{path}, line {strays[0]}: a double quote is not closed where its field ends. "
            'Quote the whole field, and write a quote inside it as "".'
        )
        if faults is None:
            raise UserError(fault)
        faults[strays[0]] = fault
        for candidate in bodies:
            candidate[strays[0] - first] = "?"  # It still counts as a row.


def _parse(body: list[str], first: int, delimiter: str, trim: bool) -> tuple[list[Line], int]:
    """The rows, and the line of a stray quote, or 0."""
    reader = csv.reader(
        (f"{line}\n" for line in body), delimiter=delimiter, strict=True, skipinitialspace=trim
    )
    rows, number = [], first
    try:
        for fields in reader:
            rows.append((number, fields))
            number = first + reader.line_num
    except csv.Error:
        return rows, number
    return rows, _swallowing_row(rows, delimiter) if len(rows) < len(body) else 0


def _swallowing_row(rows: list[Line], delimiter: str) -> int:
    """The line of a quoted field that seems to have run on through other rows, or 0."""
    last_fields = {fields[-1].strip() for _, fields in rows if fields}
    for number, fields in rows:
        for field in fields:
            first_line, more, _ = field.partition("\n")
            _, split, ending = first_line.rpartition(delimiter)
            if more and (
                (split and delimiter != " " and ending.strip() in last_fields)
                or (delimiter == "\t" and "\t" in field)
            ):
                return number
    return 0
