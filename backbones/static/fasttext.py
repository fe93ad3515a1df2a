"""Reading fastText's `.bin` models with gensim, around the cases that gensim gets wrong."""

import gzip
import shutil
import struct
import tempfile
from pathlib import Path
from typing import NamedTuple

from gensim.models.fasttext import FastTextKeyedVectors, load_facebook_vectors

from lightprobe.core.storage import cache_folder

MAGIC = struct.pack("<i", 793712314)
# The width, seven settings, the buckets, four more settings, and the number of words.
LAYOUT = struct.Struct("<i28xi20xi")


class Header(NamedTuple):
    width: int
    buckets: int
    words: int


def read_header(head: bytes) -> Header | None:
    """The sizes in a file's first bytes, if they are those of a fastText model."""
    if head.startswith(MAGIC):
        head = head[8:]
    header = Header(*LAYOUT.unpack_from(head.ljust(LAYOUT.size)))
    # Models from before 2017 have no magic number. No text starts with so small an integer.
    return header if 0 < header.width < 2**16 else None


def read_model(path: Path, encoding: str) -> FastTextKeyedVectors:
    """The word and n-gram vectors of a plain or gzipped model."""
    if path.suffix == ".gz":
        # gensim would take the compressed bytes for the matrix, and raise nothing.
        cache_folder().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache_folder()) as scratch:
            plain = Path(scratch, "model.bin")
            with gzip.open(path) as source, plain.open("wb") as target:
                shutil.copyfileobj(source, target)
            return read_model(plain, encoding)
    with path.open("rb") as file:
        header = read_header(file.read(4096))
    # gensim would loop for ever on a file that ends inside its vocabulary.
    if not header or path.stat().st_size < 4 * header.width * (header.buckets + header.words):
        raise ValueError("it is cut short, or quantised.")
    return load_facebook_vectors(str(path.absolute()), encoding=encoding)
