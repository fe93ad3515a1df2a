"""`probe.safetensors`: a probe's tensors, and the record that says how to use them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from backbones.base import READING
from lightprobe.config.schema import FIELDS, Config, flatten
from lightprobe.core.errors import FormatError, UserError
from lightprobe.core.storage import atomic_write, check_format

FORMAT = 1
FILE_NAME = "probe.safetensors"


@dataclass(frozen=True)
class ProbeRecord:
    """The JSON stored beside the weights."""

    config: dict[str, Any]
    fingerprint: dict[str, Any]
    heads: list[str]
    classes: list[str]
    inputs: int
    outputs: int
    """Of the trained network, before any fixed readout."""
    marks_spans: bool = False
    reads_chats: bool = False
    threshold: float | None = None
    """Of two classes: the second is flagged where its log-odds are above this."""
    reading: int = 1
    """The version of the way that its texts were read."""
    blended_layers: Sequence[int] = ()
    """If it reads several. Its inputs are [words, dim, layers], the last two axes flattened."""


def describe_probe(config: Config, fingerprint: Mapping[str, Any], **sizes: Any) -> ProbeRecord:
    stored = json.loads(json.dumps(fingerprint))
    return ProbeRecord(flatten(config), stored, **sizes, reading=READING)


def write_probe(path: Path, record: ProbeRecord, tensors: Mapping[str, Tensor]) -> None:
    metadata = {"format": str(FORMAT), "record": json.dumps(asdict(record))}
    stored = {name: x.cpu().contiguous() for name, x in tensors.items()}
    with atomic_write(path) as partial:
        partial.write_bytes(save(stored, metadata))


def read_probe(path: Path) -> tuple[ProbeRecord, dict[str, Tensor]]:
    """From the file, or from the one in a run's folder."""
    if (cells := path / "cells").is_dir():
        raise UserError(f"{path} is a study, with a probe for each cell. Name a folder in {cells}.")
    path = path / FILE_NAME if path.is_dir() else path
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            check_format(path, int(metadata["format"]), FORMAT)
            stored = json.loads(metadata["record"])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        unknown = {*stored} - {own.name for own in fields(ProbeRecord)}
        if unknown := unknown | {*stored["config"]} - {*FIELDS}:
            raise FormatError(
                f"{path} has settings that this lightprobe does not know: "
                f"{', '.join(sorted(unknown))}. If a newer release wrote it, upgrade lightprobe."
            )
        return ProbeRecord(**stored), tensors
    except UserError:
        raise
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not a saved probe ({error}).") from None
