"""Telling a file's format by its first bytes, so that one which is not read is named."""

import re
from pathlib import Path

from lightprobe.core.errors import UserError
from lightprobe.core.lines import opened

_SAVE = "which is not read. Save it as CSV, JSON Lines or Parquet."
_UNPACK = "Unpack it, or give it a name that ends in"
_OTHERS = {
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


def is_parquet(path: Path) -> bool:
    return _opening(path).startswith(b"PAR1")


def refuse_other_formats(path: Path) -> None:
    if path.suffix.lower() in (".rds", ".rda", ".rdata"):
        raise UserError(f"{path} is in R's own format, {_SAVE}")
    opening = _opening(path)
    for pattern, what in _OTHERS.items():
        if re.match(pattern, opening, re.DOTALL):
            raise UserError(f"{path} is {what}")


def _opening(path: Path) -> bytes:
    with opened(path, "rb") as file:
        return bytes(file.read(300))
