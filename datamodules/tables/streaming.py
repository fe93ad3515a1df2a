"""The unlabelled rows of a file of any size, in order, with each one that cannot be read named."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from datamodules.formats.sheets import MissingColumns, Place, Sheet
from datamodules.formats.table_files import stream_sheets
from datamodules.tables.columns import Columns
from datamodules.tables.conversations import chats_among
from datamodules.tables.row_reader import RowReader
from datamodules.tables.rows import Row
from lightprobe_core.errors import UserError


class Unread(NamedTuple):
    place: Place
    error: str


def stream_rows(path: Path, columns: Columns, encoding: str) -> Iterator[Row | Unread]:
    """As `read_unlabelled`. What is wrong with the whole file is refused by this call itself."""
    columns = replace(columns, needs_labels=False)
    sheets = stream_sheets(path, columns.required, encoding)
    try:
        first = next(sheets)
    except MissingColumns:
        if not columns.is_minimal_pair or columns.prompt:
            raise
        return stream_rows(path, Columns(("text",), columns.labels, columns.spans), encoding)
    # The first rows decide for all, so that a text is read alike wherever it stands.
    fields = [[*filter(None, first.fields(name))] for name in columns.of_text]
    has_chats = any(2 * len(chats_among(column)) >= len(column) for column in fields)
    columns = replace(columns, parses_chats=has_chats)
    RowReader(_part(first, 0, 0), columns)  # With no rows, it can only refuse the columns.
    return (row for sheet in chain([first], sheets) for row in _rows(sheet, columns))


def _rows(sheet: Sheet, columns: Columns) -> Iterator[Row | Unread]:
    sheet = replace(sheet, values=cache(sheet.values))
    places = sheet.places()

    def read(start: int, stop: int) -> Iterator[Row | Unread]:
        """Some rows together, or else in halves, until the one at fault is alone."""
        try:
            if fault := next(filter(None, map(sheet.faults.get, sheet.numbers[start:stop])), None):
                raise UserError(fault)
            rows = (reader := RowReader(_part(sheet, start, stop), columns)).rows()
        except UserError as error:
            if stop - start == 1:
                yield Unread(places[start], str(error))
            else:
                yield from read(start, middle := (start + stop) // 2)
                yield from read(middle, stop)
            return
        for note in reader.notes:
            warnings.warn(note, stacklevel=2)
        # The whole sheet says whether its ids are numbers.
        by_row = {place[0]: place for place in places[start:stop]}
        for row in rows:
            place = by_row[row.place[0]]
            yield replace(row, place=(*place, *row.place[len(place) :]))

    return read(0, len(sheet))


def _part(sheet: Sheet, start: int, stop: int) -> Sheet:
    return replace(
        sheet,
        values=lambda index: sheet.values(index)[start:stop],
        numbers=sheet.numbers[start:stop],
        indices=(sheet.indices or range(len(sheet)))[start:stop],
    )
