"""What the vector cache holds, for listing and pruning it."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from lightprobe_core.storage import cache_folder

_ELSEWHERE: ContextVar[Path | None] = ContextVar("vectors_folder", default=None)


@dataclass(frozen=True)
class Entry:
    folder: Path
    backbone: str
    data: str
    layers: list[int]
    size: int
    used: float
    """The time of the last use."""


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


def list_entries() -> list[Entry]:
    """The most recently used first. What a killed extraction left behind is listed too."""
    entries = []
    for folder in vectors_folder().glob("*/"):
        try:
            record = json.loads((folder / "entry.json").read_bytes())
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
