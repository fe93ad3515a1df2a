"""Reading text files line by line."""

import bz2
import codecs
import gzip
import hashlib
import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from lightprobe_core.errors import UserError
from lightprobe_core.storage import Stamp, stamp

MAX_LINE_CHARACTERS = 10_000_000
MAX_DATA_BYTES = 1_000_000_000
"""Of a treebank, table or word list, which is held in memory. Corpora and vectors have none."""

_DIGESTED: ContextVar[dict[Path, Stamp]] = ContextVar("digested")


def read_lines(
    path: Path,
    encoding: str = "utf-8",
    encoding_option: str = "data.encoding",
    errors: str = "strict",
) -> Iterator[tuple[int, str]]:
    """Yield the number and text of each line of a plain or packed file, without its line end."""
    try:
        codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    except LookupError:
        raise UserError(f"{encoding_option}: {encoding!r} is not an encoding.") from None
    try:
        with opened(path, "rt", codec) as file:
            file.reconfigure(errors=errors)
            lines = iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), "")
            for number, line in enumerate(lines, start=1):
                if len(line) > MAX_LINE_CHARACTERS:
                    raise UserError(
                        f"{path}, line {number}: longer than the limit of "
                        f"{MAX_LINE_CHARACTERS:,} characters."
                    )
                yield number, line.removesuffix("\n")
    except UnicodeError:
        raise UserError(
            f"{path} is not {encoding} text. Save it as UTF-8, or name its encoding with "
            f"{encoding_option} (for example cp1252 or utf-16)."
        ) from None


def lines_to_hold(
    path: Path, encoding: str, encoding_option: str = "data.encoding"
) -> Iterator[tuple[int, str]]:
    """As `read_lines`, for a caller that keeps them all. A huge file is refused before any."""
    with opened(path, "rb") as file:
        file.seek(MAX_DATA_BYTES)
        check_unpacked_size(path, MAX_DATA_BYTES + len(file.read(1)))
    return read_lines(path, encoding, encoding_option)


def stream_lines(path: Path, encoding: str) -> Iterator[str]:
    """A file that opens in another encoding is refused. Later, a bad byte becomes a surrogate."""
    next(read_lines(path, encoding, "--encoding"), None)
    return (line for _, line in read_lines(path, encoding, "--encoding", "surrogateescape"))


def content_digest(path: Path) -> str:
    """The SHA-256 of a data file, once it is unpacked. A huge one is refused."""
    digest = hashlib.sha256()
    with opened(path, "rb") as file:
        _DIGESTED.get({}).setdefault(path, stamp(path.stat()))
        while chunk := file.read(2**20):
            digest.update(chunk)
            check_unpacked_size(path, file.tell())
    return digest.hexdigest()


@contextmanager
def steady_files() -> Iterator[None]:
    """Refuse a file that changes between its `content_digest` and the end of the block."""
    token = _DIGESTED.set(stamps := dict[Path, Stamp]())
    try:
        yield
    finally:
        _DIGESTED.reset(token)
    for path, was in stamps.items():
        if stamp(path.stat()) != was:
            raise UserError(f"{path} changed while it was being read. Run again.")


def check_unpacked_size(path: Path, size: int) -> None:
    if size > MAX_DATA_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_DATA_BYTES / 1e9:g} GB, unpacked.")


@contextmanager
def opened(path: Path, mode: str, codec: str | None = None) -> Iterator[Any]:
    try:
        with _OPENERS.get(path.suffix, open)(path, mode, encoding=codec) as file:
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise UserError(
            f"Cannot read {path}: {getattr(error, 'strerror', None) or error}."
        ) from None


def _open_zipped(path: Path, mode: str, encoding: str | None) -> Any:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
        if len(files := [name for name in names if not name.endswith("/")]) != 1:
            raise OSError(f"it holds {len(files):,} files. Unpack it, and name one")
        try:
            file = archive.open(files[0])
        except RuntimeError as error:  # A password, or a rare method.
            raise OSError(error) from None
    return io.TextIOWrapper(file, encoding) if "t" in mode else file


_OPENERS: dict[str, Any] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zipped,
}
