"""Where files are kept, how they are named by content, and how they are written safely."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs

from lightprobe.core.errors import UserError


def cache_folder() -> Path:
    """The home of extracted vectors and downloads."""
    folder = os.environ.get("LIGHTPROBE_CACHE") or platformdirs.user_cache_dir("lightprobe")
    return Path(folder).expanduser()


def file_digest(path: Path) -> str:
    """The SHA-256 of a file's bytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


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
        raise UserError(
            f"{path} has format {found}, and this lightprobe reads formats up to {newest}. "
            "If a newer release wrote it, upgrade lightprobe."
        )
