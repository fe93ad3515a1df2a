"""Named files: found in `LIGHTPROBE_DATA`, or downloaded from their makers."""

import os
from pathlib import Path

import pooch
from filelock import FileLock

from lightprobe_core.errors import UserError
from lightprobe_core.storage import cache_folder


def data_folders() -> list[Path]:
    """Where named files are looked for: `LIGHTPROBE_DATA`, then earlier downloads."""
    data = os.environ.get("LIGHTPROBE_DATA")
    return [*([Path(data).expanduser()] if data else []), cache_folder() / "downloads"]


def find_local(relative: str) -> Path | None:
    """The file, or its `.gz`, if it is on this machine already."""
    for folder in data_folders():
        for path in (folder / relative, folder / f"{relative}.gz"):
            if path.is_file():
                return path
    return None


def fetch(relative: str, url: str, sha256: str | None) -> Path:
    """Find a file locally or download it. A download must match `sha256`, where one is given."""
    if found := find_local(relative):
        return found
    target = cache_folder() / "downloads" / relative
    target.parent.mkdir(parents=True, exist_ok=True)
    pooch.get_logger().setLevel("WARNING")
    with FileLock(f"{target}.lock"):
        try:
            pooch.retrieve(url, sha256, fname=target.name, path=target.parent, progressbar=True)
        except (OSError, ValueError) as error:
            cause = "wrong checksum" if type(error) is ValueError else type(error).__name__
            raise UserError(
                f"Could not download {url} ({cause}). Save it by hand as {target}, "
                f"or as {relative} in the folder that LIGHTPROBE_DATA names."
            ) from error
    return target
