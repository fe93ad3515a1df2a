"""Reading a table of any format, from a file or from memory."""

from os import PathLike
from pathlib import Path
from typing import Any

from datamodules.formats.delimited import read_delimited
from datamodules.formats.frames import InMemory, read_in_memory, read_parquet
from datamodules.formats.json_rows import is_json, read_json
from datamodules.formats.sheets import Sheet, Wanted
from datamodules.formats.signatures import is_parquet, refuse_other_formats
from lightprobe.core.errors import UserError
from lightprobe.core.lines import content_digest, read_lines

Given = str | Path | InMemory | Any
"""A path, or a table in memory."""
Origin = Path | InMemory


def located(given: str | PathLike[str]) -> Path:
    """`sample/NAME` is a bundled file, unless the user has one of that name."""
    path = Path(given).expanduser()
    bundled = Path(__file__).parents[1] / path
    is_bundled = path.parent == Path("sample") and bundled.is_file() and not path.exists()
    return bundled if is_bundled else path


def origin_of(given: Given, name: str = "table") -> Origin:
    """`name` is for a table in memory that has none."""
    if isinstance(given, str | PathLike):
        return located(given)
    return given if isinstance(given, InMemory) else InMemory(given, name)


def digest_of(origin: Origin) -> str:
    """Call it first: it refuses a huge file."""
    return origin.digest() if isinstance(origin, InMemory) else content_digest(origin)


def lines_of(origin: Origin, encoding: str) -> list[str] | None:
    """None for a table whose columns have types, which has no lines."""
    if isinstance(origin, InMemory) or is_parquet(origin):
        return None
    refuse_other_formats(origin)
    return [line for _, line in read_lines(origin, encoding)]


def read_sheet(origin: Origin, wanted: Wanted, encoding: str) -> Sheet:
    return sheet_of(origin, lines_of(origin, encoding), wanted)


def sheet_of(origin: Origin, lines: list[str] | None, wanted: Wanted) -> Sheet:
    """From what `lines_of` gave."""
    if isinstance(origin, InMemory):
        sheet = read_in_memory(origin, wanted)
    elif lines is None:
        sheet = read_parquet(origin, wanted)
    elif any(map(str.strip, lines)):
        sheet = (read_json if is_json(origin, lines) else read_delimited)(origin, lines, wanted)
    else:
        raise UserError(f"{origin} holds no rows.")
    if not sheet.numbers:
        raise UserError(f"{origin} holds no rows.")
    return sheet
