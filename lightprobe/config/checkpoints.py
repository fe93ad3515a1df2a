"""What a backbone's name or revision says of when in training it was saved."""

import glob
import re
from pathlib import Path, PurePath
from typing import NamedTuple

_STEP = r"(?<![a-z])(?:(?:global_)?steps?|iter|checkpoint)[-_=]?(\d{1,12})(k?)(?![a-zA-Z\d]|\.\d)"
# Other counters move with the step, and so do not tell one run from another.
_COUNTER = rf"[-_]?(?:{_STEP}|(?<![a-z])(?:epoch|tokens)[-_=]?\d+[A-Z]?)"
_NO_NAMES = ("", "checkpoints", ".pt", ".pth", ".ckpt", ".safetensors")


class Saved(NamedTuple):
    run: str
    """The name without its step, which all the checkpoints of one training run share."""
    step: int


def saved_at(name: str, revision: str | None = None) -> Saved | None:
    """From a revision such as `step1000`, or else a name such as `out/checkpoint-500`."""
    if revision and (step := _step_in(revision)) is not None:
        stage = _without_counters(revision)
        return Saved(f"{name}@{stage}" if stage else name, step)
    if (step := _step_in(name)) is not None:
        return Saved(_without_counters(name) or "checkpoints", step)
    return None


def matching_paths(names: object) -> object:
    """A grid's names, with each `*` expanded as by a shell, and its matches in order of step."""
    if isinstance(names, list | tuple):
        return [path for name in names for path in _matches(name)]
    return _matches(names) if isinstance(names, str | Path) and "*" in str(names) else names


def _matches(name: object) -> list[object]:
    if "*" not in str(name):
        return [name]
    pattern = "*".join(map(glob.escape, str(Path(str(name)).expanduser()).split("*")))
    found = glob.glob(pattern)  # noqa: PTH207, as pathlib takes no absolute pattern.
    return [*sorted(found, key=lambda path: (saved_at(path) or (path, 0), path))] or [name]


def _step_in(text: str) -> int | None:
    found = re.findall(_STEP, text)
    return int(found[-1][0]) * (1000 if found[-1][1] else 1) if found else None


def _without_counters(text: str) -> str:
    """Only in the last part that has a step: a folder above may tell where the run began."""
    parts = list(PurePath(text).parts)
    last = max(index for index, part in enumerate(parts) if _step_in(part) is not None)
    parts[last] = re.sub(_COUNTER, "", parts[last]).strip("-_")
    kept = [part for part in parts if part not in _NO_NAMES]
    return str(PurePath(*kept)) if kept else ""
