"""The vector cache on disk: writing its entries, reading them, and pruning them.

An *entry* is a folder that one extraction wrote, and that nothing else ever adds to. It has a flat
file of vectors for each layer, and an index with a line for each *chunk*. A line follows the
vectors that it names, so whatever the index names is whole, however the writer ended.

A model's answers to `ask.prompt` are an entry too, with one array in place of layers and index.
"""

import errno
import json
import os
import shutil
import sys
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from filelock import FileLock, Timeout

from lightprobe_core.errors import UserError
from lightprobe_core.storage import atomic_write, cache_folder

if TYPE_CHECKING:  # `lightprobe cache` starts without torch.
    from numpy import ndarray
    from torch import Tensor

RECORD, INDEX, ANSWERS = "entry.json", "index.jsonl", "answers.npy"
SUFFIXES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}
MAX_OPEN_FILES = 10_240
_ELSEWHERE: ContextVar[Path | None] = ContextVar("vectors_folder", default=None)


def vectors_folder() -> Path:
    return _ELSEWHERE.get() or cache_folder() / "vectors"


@contextmanager
def vectors_in(folder: Path) -> Iterator[None]:
    """Keep this thread's vectors there for a while. Downloads stay in the cache."""
    token = _ELSEWHERE.set(folder)
    try:
        yield
    finally:
        _ELSEWHERE.reset(token)


def check_room(size: int) -> None:
    """Refuse to begin on so many bytes of vectors unless the disk has them free."""
    folder = vectors_folder().absolute()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if size > (free := shutil.disk_usage(existing).free):
        raise UserError(
            f"The vectors need {size / 1e9:,.1f} GB, and {existing} has "
            f"{free / 1e9:,.1f} GB free. Set LIGHTPROBE_CACHE, or run lightprobe cache prune."
        )


@contextmanager
def taking_turns(name: str) -> Iterator[None]:
    """Wait for any process that is at the same work. It spares effort, and guards no file."""
    path = vectors_folder() / f"{name}.lock"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        held = FileLock(path).acquire()
    except OSError as error:
        if error.errno not in (errno.EROFS, errno.EACCES, errno.EPERM):
            raise
        raise UserError(
            f"The cache in {vectors_folder()} lacks some of these vectors, and cannot be written "
            f"to ({error.strerror}). Set LIGHTPROBE_CACHE to a folder that can."
        ) from None
    try:
        with held:
            yield
    finally:
        with suppress(OSError):
            path.unlink()


@dataclass(frozen=True)
class Record:
    """What an entry holds."""

    backbone: str
    data: str
    dtype: str
    layers: list[int]

    def file(self, folder: Path, layer: int) -> Path:
        return folder / f"layer-{layer}.{SUFFIXES[self.dtype]}"


class Item(NamedTuple):
    """The vectors of one text's words, or the one vector of a span."""

    key: str
    start: int
    """Its first row in each layer's file."""
    counts: Mapping[str, int]
    """What the backbone replaced or cut in its text."""


class EntryWriter:
    """Makes a new entry with the first chunk, and holds it against pruning until `close`."""

    def __init__(self, prefix: str, record: Record) -> None:
        # Names sort by age. Of two entries with one text, readers then keep to the older.
        self.folder = vectors_folder() / f"{prefix}-{time.time_ns():x}{uuid.uuid4().hex[:6]}"
        self.record, self.rows = record, 0
        self._lock = FileLock(self.folder / "lock", thread_local=False)

    def commit(self, items: Sequence[Item], vectors: Mapping[int, Sequence["Tensor"]]) -> None:
        """`vectors` are on the CPU, in pieces [rows, dim], and `items` count from their start."""
        import torch

        if not self.rows:
            self.folder.mkdir()
            self._lock.acquire()
            with atomic_write(self.folder / RECORD) as partial:
                partial.write_text(json.dumps(asdict(self.record)))
        for layer, pieces in vectors.items():
            raw = [piece.view(torch.uint8).numpy().data for piece in pieces]
            _append(self.record.file(self.folder, layer), raw)
        placed = [(key, self.rows + start, counts) for key, start, counts in items]
        self.rows += sum(map(len, next(iter(vectors.values()))))
        line = json.dumps({"rows": self.rows, "items": placed}, separators=(",", ":"))
        _append(self.folder / INDEX, [f"{line}\n".encode()])

    def close(self) -> None:
        self._lock.release()


def _append(path: Path, pieces: Sequence[bytes | memoryview]) -> None:
    """Closing the file shows it to other hosts. A writable map would meet a full disk as SIGBUS."""
    try:
        with path.open("ab") as file:
            file.writelines(pieces)
    except OSError as error:
        error.filename = str(path)  # A full disk does not say which one it is.
        raise


@dataclass(frozen=True, eq=False)
class OpenEntry:
    """An entry as far as it is committed. Reading takes no lock, so a disk may be read-only."""

    folder: Path
    record: Record
    rows: int
    items: dict[str, Item]

    def holds(self, layer: int, row_bytes: int) -> bool:
        """A file that was cut short counts as absent."""
        with suppress(OSError):
            return self.record.file(self.folder, layer).stat().st_size >= self.rows * row_bytes
        return False

    def mapped(self, layer: int, width: int) -> "Tensor":
        """[rows, width], never to be written to. A writable map could not be larger than memory."""
        import numpy as np
        import torch

        _allow_open_files()
        dtype = getattr(torch, self.record.dtype)
        shape = (self.rows, width * dtype.itemsize)
        raw = np.memmap(self.record.file(self.folder, layer), np.uint8, "r", shape=shape)
        with warnings.catch_warnings(action="ignore"):  # That torch has no read-only tensors.
            return torch.from_numpy(raw).view(dtype)

    def mark_used(self) -> None:
        with suppress(OSError):  # `lightprobe cache prune` goes by the time of last use.
            os.utime(self.folder / RECORD)
            # The kernel's time is too coarse to order two splits, but only an owner may set one.
            os.utime(self.folder / RECORD, ns=(time.time_ns(),) * 2)


def _allow_open_files() -> None:
    """Each map holds its file open, and 33 layers of 3 splits from 8 GPUs near the usual limit."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, MAX_OPEN_FILES)), hard))


def open_entries(prefix: str, keys: set[str], layers: set[int]) -> Iterator[OpenEntry]:
    """Those with any of these keys at any of these layers, the oldest first."""
    for folder in sorted(vectors_folder().glob(f"{prefix}-*/")):
        rows, items = 0, dict[str, Item]()
        # An entry may be damaged or in the middle of being pruned, and its last line unfinished.
        with suppress(FileNotFoundError, ValueError):
            record = Record(**json.loads((folder / RECORD).read_bytes()))
            if layers.isdisjoint(record.layers):
                continue
            for chunk in map(json.loads, (folder / INDEX).read_bytes().splitlines()):
                rows = chunk["rows"]
                items.update((item[0], Item(*item)) for item in chunk["items"] if item[0] in keys)
        if items:
            yield OpenEntry(folder, record, rows, items)


def kept_answers(key: str, backbone: str, data: str, run: Callable[[], "ndarray"]) -> "ndarray":
    """What `run` gives, which only the first caller with this key waits for."""
    import numpy as np

    folder = vectors_folder() / f"answers-{key}"
    with ExitStack() as stack:
        with suppress(OSError):  # The cache may be read-only.
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / "lock"))
            with atomic_write(folder / RECORD) as partial:  # This also marks it as used.
                partial.write_text(json.dumps({"backbone": backbone, "data": data}))
        with suppress(OSError, ValueError, EOFError):
            return np.load(folder / ANSWERS)
        found = run()
        with (
            suppress(OSError),
            atomic_write(folder / ANSWERS) as partial,
            partial.open("wb") as file,
        ):
            np.save(file, found)
        return found


@dataclass(frozen=True)
class Entry:
    """As `lightprobe cache` shows it."""

    folder: Path
    backbone: str
    data: str
    layers: list[int]
    size: int
    used: float
    """The time of the last use."""


def list_entries() -> list[Entry]:
    """The most recently used first. What a killed extraction left behind is listed too."""
    entries = []
    for folder in vectors_folder().glob("*/"):
        try:
            record = json.loads((folder / RECORD).read_bytes())
        except (OSError, ValueError):
            record = {"backbone": "(unfinished)", "data": ""}
        files = [file.stat() for file in folder.iterdir()] or [folder.stat()]
        layers = sorted(int(file.stem.removeprefix("layer-")) for file in folder.glob("layer-*"))
        size, used = sum(file.st_size for file in files), max(file.st_mtime for file in files)
        entries.append(Entry(folder, record["backbone"], record["data"], layers, size, used))
    return sorted(entries, key=lambda entry: -entry.used)


def remove_entry(entry: Entry) -> bool:
    """An entry that is being written stays."""
    try:
        with FileLock(entry.folder / "lock", blocking=False):
            shutil.rmtree(entry.folder, ignore_errors=True)
    except Timeout:
        return False
    return True
