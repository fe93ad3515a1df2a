"""`probe.safetensors`: a probe's tensors, and the record that says how to use them."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from lightprobe.config.schema import FIELDS, Config, flatten
from lightprobe.inference.texts import TextOptions
from lightprobe.store.upgrade.probes import upgrade_probe
from lightprobe_core.errors import FormatError, UserError
from lightprobe_core.storage import atomic_write, check_format

FORMAT = 2
FILE_NAME = "probe.safetensors"


@dataclass(frozen=True)
class ProbeRecord:
    """The JSON stored beside the weights."""

    config: dict[str, Any]
    fingerprint: dict[str, Any]
    """Of its backbone: which weights it belongs to, and how they are read."""
    heads: list[str]
    classes: list[str]
    inputs: int
    outputs: int
    """Of the trained network, before any fixed readout."""
    marks_spans: bool = False
    reads_chats: bool = False
    threshold: float | None = None
    """Of two classes: the second is flagged where its log-odds are above this."""
    threshold_negatives: int = 0
    """How many there were to set it on. With too few for the rate, there is none."""
    text_options: TextOptions = field(default_factory=TextOptions)
    blended_layers: Sequence[int] = ()
    """If it reads several. Its inputs are [words, dim, layers], the last two axes flattened."""


def describe_probe(config: Config, fingerprint: Mapping[str, Any], **sizes: Any) -> ProbeRecord:
    stored = json.loads(json.dumps(fingerprint))
    return ProbeRecord(flatten(config), stored, **sizes)


def write_probe(path: Path, record: ProbeRecord, tensors: Mapping[str, Tensor]) -> None:
    stored = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    metadata = {"format": str(FORMAT), "record": json.dumps(asdict(record))}
    metadata["checksum"] = _checksum(metadata, stored)
    # A folder, such as a run's, means what it does to `read_probe`.
    with atomic_write(path / FILE_NAME if path.is_dir() else path) as partial:
        partial.write_bytes(save(stored, metadata))


def read_probe(path: Path) -> tuple[ProbeRecord, dict[str, Tensor]]:
    """From the file, or from the one in a run's folder."""
    if (cells := path / "cells").is_dir():
        raise UserError(f"{path} is a study, with a probe for each cell. Name a folder in {cells}.")
    path = path / FILE_NAME if path.is_dir() else path
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            check_format(path, version := int(metadata["format"]), FORMAT)
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
        has_checksum = version == FORMAT or "checksum" in metadata
        if has_checksum and metadata.get("checksum") != _checksum(metadata, tensors):
            raise FormatError(
                f"{path} is damaged: its contents do not match its checksum. Copy it again from "
                "where it came, or train the probe again."
            )
        stored = upgrade_probe(path, json.loads(metadata["record"]), tensors, version)
        unknown = {*stored} - {known.name for known in fields(ProbeRecord)}
        if unknown := unknown | {*stored["config"]} - {*FIELDS}:
            raise FormatError(
                f"{path} has settings that this lightprobe does not know: "
                f"{', '.join(sorted(unknown))}. If a newer release wrote it, upgrade lightprobe."
            )
        stored["text_options"] = TextOptions(**stored["text_options"])
        return ProbeRecord(**stored), tensors
    except UserError:
        raise
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not a saved probe, or is damaged ({error}).") from None


def _checksum(metadata: Mapping[str, str], tensors: Mapping[str, Tensor]) -> str:
    """The SHA-256 of the format, the record, and each tensor's name, type, shape and bytes."""
    digest = hashlib.sha256(f"{metadata['format']}\n{metadata['record']}".encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"\n{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        digest.update(tensor.detach().flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
