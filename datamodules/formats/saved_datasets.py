"""The folder that Hugging Face's `save_to_disk` writes, read with Arrow alone."""

import json
from pathlib import Path
from typing import Any

from datamodules.formats.frames import sheet_of_arrow
from datamodules.formats.sheets import Sheet
from lightprobe_core.errors import UserError
from lightprobe_core.lines import check_unpacked_size, content_digest, opened
from lightprobe_core.storage import value_digest

SPLITS_FILE, STATE_FILE, INFO_FILE = "dataset_dict.json", "state.json", "dataset_info.json"


def saved_splits(folder: Path) -> dict[str, Path]:
    """The folders of a `DatasetDict`, by the names that it gave them. Empty for any other path."""
    if not (folder / SPLITS_FILE).is_file():
        return {}
    return {name: folder / name for name in _names(folder / SPLITS_FILE, "splits")}


def saved_digest(folder: Path) -> str:
    folder = _one_split(folder)
    shards = _shards(folder)
    digests = list(map(content_digest, shards))
    check_unpacked_size(folder, sum(shard.stat().st_size for shard in shards))
    return value_digest([digests, _features(folder)])


def read_saved(folder: Path) -> Sheet | None:
    """None if it has no rows."""
    import pyarrow

    part, batches, size = _one_split(folder), [], 0
    try:
        for shard in _shards(part):
            with opened(shard, "rb") as file:
                for batch in pyarrow.ipc.open_stream(file):
                    check_unpacked_size(folder, size := size + batch.nbytes)
                    batches.append(batch)
        if not batches:
            return None
        (table := pyarrow.Table.from_batches(batches)).validate(full=True)
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise UserError(f"{folder} holds a damaged Arrow file: {error}") from None
    described = json.dumps({"info": {"features": _features(part)}})
    return sheet_of_arrow(table.replace_schema_metadata({"huggingface": described}), folder)


def _one_split(folder: Path) -> Path:
    if len(splits := saved_splits(folder)) > 1:
        raise UserError(
            f"{folder} has the splits {', '.join(splits)}. Name one, as in "
            f"{next(iter(splits.values()))}."
        )
    return next(iter(splits.values()), folder)


def _shards(folder: Path) -> list[Path]:
    if not (folder / STATE_FILE).is_file():
        raise UserError(f"{folder} is a folder, and not one that save_to_disk wrote. Name a file.")
    return [folder / name for name in _names(folder / STATE_FILE, "_data_files")]


def _features(folder: Path) -> Any:
    return _read(folder / INFO_FILE).get("features") or {}


def _names(path: Path, key: str) -> list[str]:
    """Of files or folders beside `path`."""
    try:
        names = [item if isinstance(item, str) else item["filename"] for item in _read(path)[key]]
        if all(Path(name).name == name != ".." for name in names):
            return names
    except (KeyError, TypeError):
        pass
    raise UserError(f"{path} is damaged. Save the data set again.")


def _read(path: Path) -> dict[str, Any]:
    with opened(path, "rb") as file:
        try:
            if isinstance(found := json.load(file), dict):
                return found
        except ValueError:
            pass
    raise UserError(f"{path} is damaged. Save the data set again.")
