"""Saving finished fits on disk, so that a bank that is killed goes on where it stopped."""

import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from lightprobe_core.storage import atomic_write, value_digest
from probes import ProbeBank

FORMAT = 3
# A fit is worth less than the results and vectors that may need the room.
MAX_SHARE_OF_FREE_DISK = 0.1
BANK_ATTRIBUTES = ("active", "train_losses", "dev_losses")

State = dict[str, Any]
"""Numbers, text, None and tensors, in lists, tuples, sets and dicts."""


@dataclass(frozen=True)
class FitFile:
    """The file of one fit. Without a path, nothing is saved."""

    path: Path | None
    check_inputs: Callable[[], None]

    def load(self) -> State:
        """Empty if the file is missing, damaged or of another format. The fit then runs again."""
        if self.path is None:
            return {}
        with (
            suppress(OSError, SafetensorError, LookupError, ValueError, TypeError),
            safe_open(self.path, "pt") as file,
        ):
            if file.metadata()["format"] == str(FORMAT):
                return _decoded(json.loads(file.metadata()["state"]), file.get_tensor)
        return {}

    def save(self, state: State) -> None:
        """Neither a full disk nor a plugin's state that is not plain data ends a run."""
        if self.path is None:
            return
        self.check_inputs()
        tensors: dict[str, Tensor] = {}
        with suppress(OSError, TypeError), atomic_write(self.path) as partial:
            text = json.dumps(_encoded(state, tensors))
            room = MAX_SHARE_OF_FREE_DISK * shutil.disk_usage(partial.parent).free
            if sum(tensor.nbytes for tensor in tensors.values()) > room:
                raise OSError
            partial.write_bytes(save(tensors, {"format": str(FORMAT), "state": text}))


@dataclass(frozen=True)
class SavedFits:
    """Hands out a file for each fit, in the order in which they run."""

    folder: Path | None = None
    key: str = ""
    """Stands for all that decides the fits."""
    check_inputs: Callable[[], None] = lambda: None
    """Raises if the inputs are no longer those of the key."""
    numbers: Iterator[int] = field(default_factory=count)

    def part(self, *key: object) -> "SavedFits":
        """For one fold of one bank, say. `key` must be JSON."""
        return replace(self, key=value_digest([self.key, key]), numbers=count())

    def next_file(self) -> FitFile:
        name = f"{value_digest([self.key, next(self.numbers)])[:24]}.safetensors"
        return FitFile(self.folder / name if self.folder else None, self.check_inputs)


def can_save(recorders: Sequence[Callback]) -> bool:
    """Whether each defines `state_dict`. A subclass may record more, so it must define it anew."""
    return all("state_dict" in vars(type(recorder)) for recorder in recorders)


def state_of(bank: ProbeBank, recorders: Sequence[Callback]) -> State:
    """What a fit leaves behind in a bank, and in the callbacks that recorded it."""
    return {
        "weights": dict(bank.state_dict()),
        "bank": {name: getattr(bank, name) for name in BANK_ATTRIBUTES},
        "recorders": [recorder.state_dict() for recorder in recorders],
    }


def restore(state: State, bank: ProbeBank, recorders: Sequence[Callback]) -> None:
    bank.load_state_dict(state["weights"])
    for name, value in state["bank"].items():
        setattr(bank, name, value)
    for recorder, recorded in zip(recorders, state["recorders"], strict=True):
        recorder.load_state_dict(recorded)


_CONTAINERS = {"list": list, "tuple": tuple, "set": set, "dict": dict}


def _encoded(value: Any, tensors: dict[str, Tensor]) -> Any:
    """JSON, with each container's kind beside it. Tensors move into `tensors`."""
    if isinstance(value, Tensor):
        tensors[name := str(len(tensors))] = value.detach().to("cpu", copy=True).contiguous()
        return {"tensor": name}
    if type(value) in _CONTAINERS.values():
        items = value.items() if isinstance(value, dict) else value
        return {type(value).__name__: [_encoded(item, tensors) for item in items]}
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"{type(value).__name__} is not plain data.")


def _decoded(value: Any, tensor: Callable[[str], Tensor]) -> Any:
    if not isinstance(value, dict):
        return value
    [(kind, content)] = value.items()
    if kind == "tensor":
        return tensor(content)
    return _CONTAINERS[kind](_decoded(item, tensor) for item in content)
