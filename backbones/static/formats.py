"""Reading word vectors, in a format told from the file's first bytes."""

import gzip
import re
import shlex
import shutil
import struct
import tempfile
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from gensim.models import KeyedVectors
from gensim.models.fasttext import FastTextKeyedVectors, load_facebook_vectors

from lightprobe_core.errors import UserError
from lightprobe_core.lines import opened, read_lines
from lightprobe_core.storage import cache_folder

FASTTEXT_MAGIC = struct.pack("<i", 793712314)
# The width, seven settings, the buckets, four more settings, and the number of words.
FASTTEXT_LAYOUT = struct.Struct("<i28xi20xi")
ENCODING_OPTION = "backbone.encoding"
# `words width` on a line, and then bytes that no text holds.
WORD2VEC_BINARY = re.compile(rb"\d+ (\d+) *\n.*[\x00-\x08]", re.DOTALL)
TEXT_HEADER = re.compile(r" *([0-9]+) +([0-9]+)")


@dataclass(frozen=True)
class VectorFile:
    """A file of vectors, of which only the start has been read."""

    path: Path
    encoding: str
    format: Literal["text", "word2vec", "fasttext"]
    width: int

    def read(self) -> KeyedVectors:
        """All the vectors. Where a word repeats, the first counts."""
        vectors = _read_text(self) if self.format == "text" else _read_binary(self)
        if not len(vectors):
            raise UserError(f"{self.path} holds no vectors.")
        if not (finite := np.isfinite(vectors.vectors).all(axis=1)).all():
            word = vectors.index_to_key[finite.argmin()]
            raise UserError(f"{self.path}: the vector of {word!r} is not finite.")
        return vectors


def inspect_file(path: Path, encoding: str) -> VectorFile:
    """Find a file's format and width. `.bin` is the name of two formats, so names cannot tell."""
    with opened(path, "rb") as file:
        head = file.read(4096)
    if re.match(rb"\x80[\x02-\x05]", head):
        raise UserError(
            f"{path} is a pickle, and opening it could run code. If you trust it, convert it: "
            f"lightprobe convert {shlex.quote(str(path))} --trust-pickle --out vectors.bin"
        )
    # How GloVe and fastText are published. gensim cannot read inside one.
    if path.suffix == ".zip" or head.startswith(b"PK\x03\x04"):
        raise UserError(f"{path} is a zip archive. Unpack it, and name one of its files.")
    if header := _read_fasttext_header(head):
        return VectorFile(path, encoding, "fasttext", header.width)
    if match := WORD2VEC_BINARY.match(head):
        return VectorFile(path, encoding, "word2vec", int(match[1]))
    return VectorFile(path, encoding, "text", _text_width(path, encoding))


def _read_binary(file: VectorFile) -> KeyedVectors:
    try:
        if file.format == "fasttext":
            return _read_fasttext(file.path, file.encoding)
        path = str(file.path.absolute())  # gensim would take a relative `s3:...` for an address.
        return KeyedVectors.load_word2vec_format(path, binary=True, encoding=file.encoding)
    except UnicodeError:
        raise UserError(
            f"The words of {file.path} are not {file.encoding}. Set {ENCODING_OPTION}."
        ) from None
    except Exception as error:  # A damaged file can raise nearly anything.
        raise UserError(f"Cannot read {file.path} as {file.format} vectors: {error}") from None


class FastTextHeader(NamedTuple):
    width: int
    buckets: int
    words: int


def _read_fasttext_header(head: bytes) -> FastTextHeader | None:
    """The sizes in a file's first bytes, if they are those of a fastText model."""
    if head.startswith(FASTTEXT_MAGIC):
        head = head[8:]
    header = FastTextHeader(*FASTTEXT_LAYOUT.unpack_from(head.ljust(FASTTEXT_LAYOUT.size)))
    # Models from before 2017 have no magic number. No text starts with so small an integer.
    return header if 0 < header.width < 2**16 else None


def _read_fasttext(path: Path, encoding: str) -> FastTextKeyedVectors:
    """The word and n-gram vectors of a plain or gzipped model."""
    if path.suffix == ".gz":
        # gensim would take the compressed bytes for the matrix, and raise nothing.
        cache_folder().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache_folder()) as scratch:
            plain = Path(scratch, "model.bin")
            with gzip.open(path) as source, plain.open("wb") as target:
                shutil.copyfileobj(source, target)
            return _read_fasttext(plain, encoding)
    with path.open("rb") as file:
        header = _read_fasttext_header(file.read(4096))
    # gensim would loop for ever on a file that ends inside its vocabulary.
    if not header or path.stat().st_size < 4 * header.width * (header.buckets + header.words):
        raise ValueError("it is cut short, or quantised.")
    return load_facebook_vectors(str(path.absolute()), encoding=encoding)


def _text_lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    for number, line in read_lines(path, encoding, ENCODING_OPTION):
        if line := line.replace("\t", " ").rstrip(" "):
            yield number, line


def _text_width(path: Path, encoding: str) -> int:
    for number, line in _text_lines(path, encoding):
        header = TEXT_HEADER.fullmatch(line)
        numbers = list(takewhile(_is_number, reversed(line.split(" ")[1:])))
        if width := int(header[2]) if header else len(numbers):
            return width
        raise UserError(f"{path}, line {number}: expected a word and numbers, split by spaces.")
    raise UserError(f"{path} holds no vectors.")


def _read_text(file: VectorFile) -> KeyedVectors:
    """gensim's own parser fails on keys with a space, and names no line when a row is wrong."""
    ids: dict[str, int] = {}
    values, rows, promised = array("f"), 0, None
    for index, (number, line) in enumerate(_text_lines(file.path, file.encoding)):
        if index == 0 and (header := TEXT_HEADER.fullmatch(line)):
            promised = int(header[1])
            continue
        try:
            word, vector = _parse_row(line, file.width)
        except ValueError:
            raise UserError(
                f"{file.path}, line {number}: expected a word and {file.width} numbers, "
                "split by single spaces."
            ) from None
        rows += 1
        if word not in ids:
            ids[word] = len(ids)
            values.fromlist(vector)
    if promised not in (None, rows):
        raise UserError(f"{file.path} has {rows:,} vectors, but its first line says {promised:,}.")
    vectors = KeyedVectors(file.width)
    vectors.key_to_index, vectors.index_to_key = ids, list(ids)
    vectors.vectors = np.frombuffer(values, dtype=np.float32).reshape(-1, file.width)
    return vectors


def _parse_row(line: str, width: int) -> tuple[str, list[float]]:
    word, *numbers = line.rsplit(" ", width)
    # A key may hold spaces, as GloVe's `. . .` does, but one that ends in a number is a long row.
    if len(numbers) != width or (" " in word and _is_number(word.rpartition(" ")[2])):
        raise ValueError
    return word, list(map(float, numbers))


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
