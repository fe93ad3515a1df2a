"""Tables whose columns have types: Parquet, a DataFrame, or a Hugging Face `Dataset`."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from datamodules.formats.mistakes import each_line
from datamodules.formats.sheets import Field, MissingColumns, Sheet, Wanted, field_of, find_columns
from lightprobe.core.errors import UserError
from lightprobe.core.lines import check_unpacked_size, opened


@dataclass(frozen=True, eq=False)
class InMemory:
    """A DataFrame, a `Dataset` or an Arrow table, with a `name` for messages."""

    table: Any
    name: str = "table"

    def __str__(self) -> str:
        return self.name

    def digest(self) -> str:
        """The SHA-256 of the names and values of the columns, as they are now."""
        frame, digest = _frame_of(self), hashlib.sha256()
        for index, name in enumerate(frame.names):
            column = [name, frame.class_names.get(name), frame.values(index)]
            digest.update(json.dumps(column, default=_stable, skipkeys=True).encode())
        return digest.hexdigest()


class _Frame(NamedTuple):
    names: list[str]
    values: Callable[[int], list[Any]]
    """Of one column, with None for what is missing."""
    class_names: Mapping[str, Sequence[str]] = {}


def read_in_memory(source: InMemory, wanted: Wanted) -> Sheet:
    """Rows are numbered from 0, as Python indexes them."""
    return _sheet(_frame_of(source), source, 0, wanted)


def read_parquet(path: Path, wanted: Wanted) -> Sheet:
    import pyarrow
    from pyarrow import parquet

    with opened(path, "rb") as file:
        try:
            stored = parquet.ParquetFile(file)
            groups = map(stored.metadata.row_group, range(stored.num_row_groups))
            check_unpacked_size(path, sum(group.total_byte_size for group in groups))
            schema = stored.schema_arrow
            frame = _arrow_frame(schema, lambda at: stored.read([schema.names[at]]).column(0))
            return _sheet(frame, path, 1, wanted)
        except (pyarrow.ArrowException, UnicodeError) as error:
            raise UserError(f"{path} is a damaged Parquet file: {error}") from None


def _sheet(frame: _Frame, origin: object, first: int, wanted: Wanted) -> Sheet:
    if (found := find_columns(frame.names, wanted, origin)) is None:
        raise MissingColumns(origin, wanted.required, ", ".join(frame.names))

    def column(name: str, index: int) -> Sequence[Field]:
        def read(numbered: tuple[int, Any]) -> Field:
            number, value = numbered
            if type(value) is str:
                return value
            return field_of(_plain(value), name, wanted, f"{origin}, row {number}")

        return each_line(read, enumerate(frame.values(index), start=first))

    fields = {name: column(name, index) for name, index in found.items()}
    numbers = range(first, first + len(fields[wanted.required[0]]))
    named = {name: frame.class_names.get(frame.names[index]) for name, index in found.items()}
    class_names = {name: own for name, own in named.items() if own}
    for name in class_names:  # Hugging Face withholds a label as -1.
        fields[name] = ["" if value == "-1" else value for value in fields[name]]
    return Sheet(frame.names, found, fields, f"{origin}, row", numbers, class_names=class_names)


def _frame_of(source: InMemory) -> _Frame:
    import pandas
    import pyarrow

    table = source.table
    if isinstance(table, pandas.DataFrame):
        if any(table.index.names):
            table = table.reset_index(allow_duplicates=True)
        return _Frame([*map(str, table.columns)], lambda at: _series_values(table.iloc[:, at]))
    if hasattr(table, "with_format"):
        if isinstance(table, Mapping):
            raise UserError(f"{source} has the splits {', '.join(map(str, table))}. Pass one.")
        if not hasattr(table, "__len__"):
            raise UserError(f"{source} is streamed. Load it without streaming=True.")
        table = table.with_format("arrow")[:]
    try:
        arrow = pyarrow.table(table)
    except (TypeError, ValueError):
        raise UserError(
            f"{source} must be a path, a pandas DataFrame or a Hugging Face Dataset, not a "
            f"{type(source.table).__name__}."
        ) from None
    return _arrow_frame(arrow.schema, arrow.column)


def _series_values(series: Any) -> list[Any]:
    # As a Python float, the float32 0.1 would be spelt 0.10000000149011612.
    values = list(series.to_numpy()) if series.dtype == np.float32 else series.tolist()
    return [None if lacks else x for x, lacks in zip(values, series.isna().tolist(), strict=True)]


def _arrow_frame(schema: Any, column: Callable[[int], Any]) -> _Frame:
    def values(index: int) -> list[Any]:
        own = column(index)
        return _series_values(own.to_pandas()) if own.type == "float32" else own.to_pylist()

    return _Frame(schema.names, values, _class_names(schema))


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


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return _plain(value.tolist())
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
