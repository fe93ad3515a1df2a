"""Where files are kept, how they are named by content, and how they are written safely."""

import hashlib
import json
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightprobe_core.errors import FormatError

# File systems tell the time coarsely, so a file this new could change again under one stamp.
SETTLED_SECONDS = 3

Stamp = tuple[int, ...]
_DIGESTS: dict[Path, tuple[Stamp, str]] = {}


def cache_folder() -> Path:
    """The home of extracted vectors and downloads."""
    if folder := os.environ.get("LIGHTPROBE_CACHE"):
        return Path(folder).expanduser()
    import platformdirs  # The GPU benchmark names its folder, and runs on hosts that lack this.

    return Path(platformdirs.user_cache_dir("lightprobe"))


def stamp(status: os.stat_result) -> Stamp:
    """What changes when a file is written or replaced."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def file_digest(path: Path) -> str:
    """The SHA-256 of a file's bytes. A process reads them again only if they may have changed."""
    with path.open("rb") as file:
        status, now = os.fstat(file.fileno()), time.time()
        if (known := _DIGESTS.get(path)) and known[0] == stamp(status):
            return known[1]
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if now - max(status.st_mtime, status.st_ctime) > SETTLED_SECONDS:
        _DIGESTS[path] = stamp(status), digest
    return digest


def value_digest(value: Any) -> str:
    """The SHA-256 of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path, for a file or a folder, that becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield partial
        partial.replace(path)
    except OSError as error:
        if error.errno and not error.filename:  # A full disk does not say which one it is.
            error.filename = str(path)
        raise
    finally:
        if partial.is_dir():
            shutil.rmtree(partial)
        partial.unlink(missing_ok=True)


def check_format(path: Path, found: object, newest: int) -> None:
    """Refuse a stored file whose format version this release does not know."""
    if found not in range(1, newest + 1):
        raise FormatError(
            f"{path} has format {found}, and this lightprobe reads formats up to {newest}. "
            "If a newer release wrote it, upgrade lightprobe."
        )
