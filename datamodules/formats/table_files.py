"""Reading a table of any format, from a file or from memory. One that is not read is named."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from os import PathLike
from pathlib import Path
from typing import Any

from datamodules.formats.class_files import ByClass, as_lines, name_of_files, stacked
from datamodules.formats.delimited import read_delimited, stream_delimited
from datamodules.formats.frames import InMemory, read_in_memory, read_parquet, stream_parquet
from datamodules.formats.json_rows import has_row_on_each_line, is_json, read_json, stream_json
from datamodules.formats.saved_datasets import read_saved, saved_digest
from datamodules.formats.sheets import PIECE_ROWS, MissingColumns, Sheet, has_columns
from lightprobe_core.errors import UserError, each
from lightprobe_core.lines import content_digest, lines_to_hold, opened, stream_lines
from lightprobe_core.storage import value_digest

Given = str | Path | InMemory | Any
"""A path, a table in memory, or a mapping from each class to one of those."""
Origin = Path | InMemory | ByClass

_LIKE_TEXT = ("prompt", "question", "sentence", "statement", "input")
_SAVE = "which is not read. Save it as CSV, JSON Lines or Parquet."
_UNPACK = "Unpack it, or give it a name that ends in"
_OTHER_FORMATS = {
    rb"PK\x03\x04.*(\[Content_Types\]|_rels/|docProps/|xl/)": f"an Office file, {_SAVE}",
    rb"PK\x03\x04.*opendocument": f"an OpenDocument file, {_SAVE}",
    rb"PK\x03\x04": f"a zip archive. {_UNPACK} .zip.",
    rb"\x1f\x8b": f"compressed with gzip. {_UNPACK} .gz.",
    rb"BZh\d1AY": f"compressed with bzip2. {_UNPACK} .bz2.",
    rb"\xfd7zXZ": f"compressed with xz. {_UNPACK} .xz.",
    rb"\x28\xb5\x2f\xfd": "compressed with Zstandard, which is not read. Unpack it.",
    rb"7z\xbc\xaf|Rar!\x1a|.{257}ustar(\0|  \0)": "an archive, which is not read. Unpack it.",
    rb"\xd0\xcf\x11\xe0": f"an Excel file, {_SAVE}",
    rb"ARROW1\0|FEA1\0|\xff\xff\xff\xff": f"an Arrow or Feather file, {_SAVE}",
    rb"\x80[\x02-\x05]": f"a pickle, {_SAVE}",
    rb"\x93NUMPY": f"a NumPy array, {_SAVE}",
    rb"\x89HDF": f"an HDF5 file, {_SAVE}",
    rb"SQLite format 3\0": f"an SQLite database, {_SAVE}",
    rb"<stata_dta>|\$FL[23]@": f"a Stata or SPSS file, {_SAVE}",
    rb"<\?xml |<!(?i:doctype html)": f"XML or a web page, {_SAVE}",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`.",
}


def read_sheet(origin: Origin, required: Sequence[str], encoding: str) -> Sheet:
    """It has at least one row, and the `required` columns, of which the text's comes first."""
    return _sheet_or_chats(origin, lines_of(origin, encoding), required)


def stream_sheets(path: Path, required: Sequence[str], encoding: str) -> Iterator[Sheet]:
    """As `read_sheet`, in pieces. One JSON document, or a saved `Dataset`, is a single piece."""

    def read(names: Sequence[str]) -> Iterator[Sheet]:
        pieces = filter(None, _pieces(path, names, encoding))
        return chain([_with_columns(next(pieces, None), path, names)], pieces)

    yield from _text_or_messages(read, required)


def _sheet_or_chats(origin: Origin, lines: list[str] | None, required: Sequence[str]) -> Sheet:
    return next(_text_or_messages(lambda names: iter([sheet_of(origin, lines, names)]), required))


def _text_or_messages(
    read: Callable[[Sequence[str]], Iterator[Sheet]], required: Sequence[str]
) -> Iterator[Sheet]:
    """A column `messages` goes by the name `text`, if no other could be the text."""

    def renamed(sheet: Sheet) -> Sheet:
        names = ["text" if name.strip().casefold() == "messages" else name for name in sheet.names]
        return replace(sheet, names=names)

    try:
        return read(required)
    except MissingColumns:
        if required[0] == "text" and "messages" not in required:
            with suppress(MissingColumns):
                first = next(sheets := read(["messages", *required[1:]]))
                if not any(name in first for name in _LIKE_TEXT):
                    return map(renamed, chain([first], sheets))
        raise


def _pieces(path: Path, required: Sequence[str], encoding: str) -> Iterator[Sheet]:
    if has_types(path):
        return filter(None, [read_saved(path)]) if path.is_dir() else stream_parquet(path)
    _refuse_other_formats(path)
    lines = stream_lines(path, encoding)
    top = list(islice(lines, PIECE_ROWS))
    if any(map(str.strip, top)) and not is_json(path, top):
        return stream_delimited(path, chain(top, lines), required)
    if any(map(str.strip, top)) and has_row_on_each_line(top):
        return stream_json(path, chain(top, lines), required)
    return iter([read_sheet(path, required, encoding)])


def read_classes(origin: ByClass, required: Sequence[str], label: str, encoding: str) -> Sheet:
    """As `read_sheet`, with the classes in the column `label`. A file may have a text a line."""

    def read(part: Path | InMemory) -> Sheet:
        lines = lines_of(part, encoding)
        if lines and isinstance(part, Path) and len(required) == 1:
            return as_lines(part, lines, required[0]) or _sheet_or_chats(part, lines, required)
        return _sheet_or_chats(part, lines, required)

    names, parts = zip(*origin.parts, strict=True)
    return stacked(origin, dict(zip(names, each(read, parts), strict=True)), required, label)


def read_text_lines(origin: Origin, encoding: str, column: str = "text") -> Sheet | None:
    """A `.txt` file, or one with no suffix, as the one `column`. None if it is a table or JSON."""
    is_text = isinstance(origin, Path) and ".txt" in map(str.lower, origin.suffixes or [".txt"])
    lines = lines_of(origin, encoding) if is_text else None
    return as_lines(origin, lines, column) if lines and isinstance(origin, Path) else None


def lines_of(origin: Origin, encoding: str) -> list[str] | None:
    """None for a table whose columns have types, which has no lines."""
    if isinstance(origin, ByClass):
        raise UserError(f"{origin}: only task=label takes a file for each class.")
    if isinstance(origin, InMemory) or has_types(origin):
        return None
    _refuse_other_formats(origin)
    lines = [line for _, line in lines_to_hold(origin, encoding)]
    filled = [index for index, line in enumerate(lines) if line.strip()]
    if filled and all(re.fullmatch(r"```\w*\s*", lines[filled[end]]) for end in (0, -1)):
        lines[filled[0]] = lines[filled[-1]] = ""  # As copied from Markdown.
    return lines


def _refuse_other_formats(path: Path) -> None:
    if path.suffix.lower() in (".rds", ".rda", ".rdata"):
        raise UserError(f"{path} is in R's own format, {_SAVE}")
    opening = _opening(path)
    for pattern, what in _OTHER_FORMATS.items():
        if re.match(pattern, opening, re.DOTALL):
            raise UserError(f"{path} is {what}")


def sheet_of(origin: Origin, lines: list[str] | None, required: Sequence[str]) -> Sheet:
    """From what `lines_of` gave."""
    assert not isinstance(origin, ByClass)
    sheet = None
    if isinstance(origin, InMemory):
        sheet = read_in_memory(origin, required[0])
    elif lines is None:
        sheet = read_saved(origin) if origin.is_dir() else read_parquet(origin)
    elif any(map(str.strip, lines)):
        sheet = (read_json if is_json(origin, lines) else read_delimited)(origin, lines, required)
    return _with_columns(sheet, origin, required)


def _with_columns(sheet: Sheet | None, origin: Origin, required: Sequence[str]) -> Sheet:
    if not sheet:
        raise UserError(f"{origin} holds no rows.")
    if not has_columns(sheet.names, required, origin):
        raise MissingColumns(origin, required, ", ".join(sheet.names))
    return sheet


def located(given: str | PathLike[str]) -> Path:
    """`sample/NAME` is a bundled file, unless the user has one of that name."""
    path = Path(given).expanduser()
    bundled = Path(__file__).parents[1] / path
    is_bundled = path.parent == Path("sample") and bundled.is_file() and not path.exists()
    return bundled if is_bundled else path


def origin_of(given: Given, name: str = "table") -> Origin:
    """`name` is for a table in memory that has none."""
    if isinstance(given, ByClass):
        return given
    if not isinstance(given, Mapping) or hasattr(given, "with_format"):  # A `DatasetDict`.
        return _one_origin(given, name)
    if not given or not all(str(label).strip() for label in given):
        raise UserError(f"The {name} must name each class, as in {{a: a.json, b: b.json}}.")
    parts = [(str(label), _one_origin(part, f"{label} texts")) for label, part in given.items()]
    are_files = all(isinstance(part, Path) for _, part in parts)
    return ByClass(tuple(parts), name_of_files(given) if are_files else name)


def _one_origin(given: Given, name: str) -> Path | InMemory:
    if isinstance(given, str | PathLike):
        return located(given)
    return given if isinstance(given, InMemory) else InMemory(given, name)


def digest_of(origin: Origin) -> str:
    if isinstance(origin, ByClass):
        return value_digest([(label, digest_of(part)) for label, part in origin.parts])
    if isinstance(origin, InMemory):
        return origin.digest()
    return saved_digest(origin) if origin.is_dir() else content_digest(origin)


def is_on_disk(origin: Origin) -> bool:
    return all(isinstance(part, Path) for part in _parts_of(origin))


def check_encoding(files: Sequence[Given], encoding: str, key: str = "data.encoding") -> None:
    """Refuse an encoding that would decode none of the files."""
    parts = (part for given in files for part in _parts_of(origin_of(given)))
    is_default = re.fullmatch(r"utf[-_]?8", encoding, re.IGNORECASE)
    if not (is_default or any(isinstance(part, Path) and not has_types(part) for part in parts)):
        raise UserError(
            f"{key} has no effect on Parquet, a saved dataset or a table in memory, whose texts "
            "are decoded already. Remove it."
        )


def _parts_of(origin: Origin) -> list[Path | InMemory]:
    return [part for _, part in origin.parts] if isinstance(origin, ByClass) else [origin]


def has_types(path: Path) -> bool:
    """Whether it is Parquet or the folder of a saved `Dataset`, and so has no lines."""
    return path.is_dir() or _opening(path).startswith(b"PAR1")


def _opening(path: Path) -> bytes:
    with opened(path, "rb") as file:
        return bytes(file.read(300))
