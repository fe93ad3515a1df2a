"""Tables whose columns have types: Parquet, a Hugging Face `Dataset`, Arrow or a DataFrame."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.formats.sheets import PIECE_ROWS, Sheet
from lightprobe_core.errors import UserError
from lightprobe_core.lines import check_unpacked_size, opened


@dataclass(frozen=True, eq=False)
class InMemory:
    """A DataFrame, a `Dataset`, an Arrow table or a list of rows, with a `name` for messages."""

    table: Any
    name: str = "table"

    def __str__(self) -> str:
        return self.name

    def digest(self) -> str:
        """The SHA-256 of the names and values of the columns, as they are now."""
        sheet, digest = _of_memory(self), hashlib.sha256()
        for index, name in enumerate(sheet.names):
            column = [name, sheet.class_names.get(index), sheet.values(index)]
            digest.update(json.dumps(column, default=_stable, skipkeys=True).encode())
        return digest.hexdigest()


def read_in_memory(source: InMemory, column: str = "text") -> Sheet:
    """Rows are numbered from 0, as Python indexes them. A list of texts is the one `column`."""
    return _with_plain_values(_of_memory(source, column))


def sheet_of_arrow(table: Any, path: Path) -> Sheet:
    return _with_plain_values(_of_arrow(table, path, first_row=1))


def read_parquet(path: Path) -> Sheet:
    import pyarrow

    # The file's own sizes count a repeated value once, so count what is really read.
    pieces, size = [], 0
    for piece in _parquet_pieces(path, 256):
        pieces.append(piece)
        check_unpacked_size(path, size := size + piece.nbytes)
    return sheet_of_arrow(pyarrow.concat_tables(pieces), path)


def stream_parquet(path: Path) -> Iterator[Sheet]:
    count = 0
    for piece in _parquet_pieces(path, PIECE_ROWS):
        sheet = _with_plain_values(_of_arrow(piece, path, first_row=count + 1))
        yield replace(sheet, indices=range(count, count := count + len(piece)))


def _parquet_pieces(path: Path, rows: int) -> Iterator[Any]:
    """Arrow tables, of which the first is empty."""
    import pyarrow
    from pyarrow import parquet

    with opened(path, "rb") as file:
        try:
            stored = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            yield stored.schema_arrow.empty_table()
            for batch in stored.iter_batches(batch_size=rows):
                batch.validate(full=True)
                yield pyarrow.Table.from_batches([batch], stored.schema_arrow)
        except (pyarrow.ArrowException, UnicodeError) as error:
            raise UserError(f"{path} is a damaged Parquet file: {error}") from None


def _of_memory(source: InMemory, column: str = "text") -> Sheet:
    import pandas
    import pyarrow

    table = source.table
    if isinstance(table, Sequence | np.ndarray | pandas.Series | pandas.Index):
        rows = [row if isinstance(row, dict) else {column: row} for row in table]
        table = pandas.DataFrame(rows, dtype=object)
    if isinstance(table, pandas.DataFrame):  # Arrow would refuse a column of mixed shapes.
        if any(table.index.names):
            table = table.reset_index(allow_duplicates=True)
        names, numbers = list(map(str, table.columns)), range(len(table))
        return Sheet(source, names, lambda at: _series_values(table.iloc[:, at]), "row", numbers)
    if hasattr(table, "with_format"):
        if isinstance(table, dict):
            raise UserError(f"{source} has the splits {', '.join(map(str, table))}. Pass one.")
        if not hasattr(table, "__len__"):
            raise UserError(f"{source} is streamed. Load it without streaming=True.")
        table = table.with_format("arrow")[:]
    try:
        return _of_arrow(pyarrow.table(table), source, first_row=0)
    except (TypeError, ValueError):
        raise UserError(
            f"{source} must be a path, a list, a pandas DataFrame or a Hugging Face Dataset, not a "
            f"{type(source.table).__name__}."
        ) from None


def _of_arrow(table: Any, origin: object, first_row: int) -> Sheet:
    def values(index: int) -> list[Any]:
        column = table.column(index)
        if column.type == "float32":
            return _series_values(column.to_pandas())
        found = column.to_pylist()
        return without_nulls(found) if column.type.num_fields else found

    names, declared = table.schema.names, _class_names(table.schema)
    classes = {index: declared[name] for index, name in enumerate(names) if name in declared}
    numbers = range(first_row, first_row + len(table))
    return Sheet(origin, names, values, "row", numbers, class_names=classes)


def without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all the others in its column, with nulls in them."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def _series_values(series: Any) -> list[Any]:
    # As a Python float, the float32 0.1 would be spelt 0.10000000149011612.
    values = list(series.to_numpy()) if series.dtype == np.float32 else series.tolist()
    gaps = series.isna().tolist()
    return [None if is_gap else value for value, is_gap in zip(values, gaps, strict=True)]


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Hugging Face stores a class as its number, and the names in the schema."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
    except (TypeError, KeyError, ValueError):
        return {}
    found = {}
    for name, feature in features.items():
        inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if inner.get("_type") == "ClassLabel" and inner.get("names"):
            found[name] = inner["names"]
    return found


def _with_plain_values(sheet: Sheet) -> Sheet:
    def values(index: int) -> list[Any]:
        column = [value if type(value) is str else _plain(value) for value in sheet.values(index)]
        if index in sheet.class_names:  # Hugging Face withholds a label as -1.
            return [None if value == -1 else value for value in column]
        return column

    return replace(sheet, values=values)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return without_nulls(_plain(value.tolist()))  # As pandas reads Arrow's lists.
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return None if isinstance(value, float) and value != value else value


def _stable(value: Any) -> Any:
    """For what JSON cannot hold: the same in every process."""
    if isinstance(value, np.ndarray):
        numeric = value.dtype.kind in "fc"
        return hashlib.sha256(value.tobytes()).hexdigest() if numeric else value.tolist()
    return re.sub(r" at 0x[0-9A-Fa-f]+", "", str(value))
