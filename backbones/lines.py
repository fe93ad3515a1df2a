"""Reading text files line by line."""

import codecs
import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path

from backbones.errors import UserError

MAX_LINE_CHARACTERS = 10_000_000


def read_lines(
    path: Path, encoding: str = "utf-8", encoding_option: str = "data.encoding"
) -> Iterator[tuple[int, str]]:
    """Yield the number and text of each line of a plain or `.gz` file, without its line end."""
    try:
        codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    except LookupError:
        raise UserError(f"{encoding_option}: {encoding!r} is not an encoding.") from None
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding=codec) as file:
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
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(
            f"Cannot read {path}: {getattr(error, 'strerror', None) or error}."
        ) from None
