"""`probe.safetensors`: a probe's tensors, and the record that says how to use them.

docs/probes.md gives the layout.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from lightprobe.inference.answers import Answer
from lightprobe.inference.networks import Network
from lightprobe.store.upgrade.probes import refuse_unknown, upgrade_probe
from lightprobe_core.errors import FormatError, UserError
from lightprobe_core.storage import atomic_write, check_format

FORMAT = 2
FILE_NAME = "probe.safetensors"
Unit = Literal["row", "sentence", "word", "token"]


@dataclass(frozen=True)
class TextSettings:
    """How a probe reads a text. The backbone's part in that, such as its window, is in `Model`."""

    unit: Unit
    """What it is given: a table's row, which gets one answer; a sentence, which gets one for each
    word; a lone word; or a token of the model's table of embeddings."""
    spacing: str = "spaces"
    pooling: str = "mean"
    """Of a row's words or tokens. `attention` leaves that to the network."""
    tokens: str | None = None
    """Those of a row that are read: `all` or a role's. None reads a plain text by words."""
    generation_prompt: bool = False
    chat: bool = False
    """As in `Locator`, like the next two. The template itself is in the model's `identity`."""
    system: str | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    columns: dict[str, Any] | None = None
    """Of the training table, if there was one, as arguments of `read_unlabelled`."""
    marks_spans: bool = False
    reads_chats: bool = False
    """Whether every training text was a chat."""
    pools_first_token: bool = False
    """Of a chat, as in `Locator`."""
    content_only: bool = False
    """Give the template a chat's messages as they are, and take `content` for all of each."""
    glues_pairs: bool = False
    """Read a pair in the tokenizer's form, even if that puts nothing between the two."""
    by_words: bool = False
    """Read every text word by word, with a chat's JSON and markers as ordinary text."""
    spans_inside_words: bool = False
    """Let a span that occurs once be a part of a word."""

    @property
    def spares_first_token(self) -> bool:
        """Whether an edit leaves a text's first token alone, even if that is no start token."""
        return self.reads_chats and not self.pools_first_token


@dataclass(frozen=True)
class Model:
    """The model that a probe belongs to, and where in it the probe reads."""

    kind: str
    options: dict[str, Any]
    """The backbone's arguments, such as `name`, `site` and `window`."""
    layer: int | None
    """It may count from the top. None if the network mixes layers."""
    fingerprint: dict[str, Any]
    """The backbone's. The model is checked by this if there is no `identity`."""
    identity: dict[str, Any] | None = None
    """Of a Hugging Face model: its weights, tokenizer and chat template."""

    @property
    def name(self) -> str:
        return str(self.options.get("name"))


@dataclass(frozen=True)
class ProbeRecord:
    """The JSON stored beside the weights."""

    task: str
    answer: Answer
    heads: list[str]
    """The name of each network: a position, a letter or a quantity. A lone one has `""`."""
    classes: list[str]
    network: Network
    texts: TextSettings
    model: Model | None
    """None if it learned from tensors."""
    can_flag: bool = False
    """Whether it has two classes, which are not the tags of spans."""
    has_positive: bool = False
    """Whether `classes[1]` is known to be the one to flag."""
    false_positive_rate: float = 0.01
    threshold: float | None = None
    """The second class is flagged where its log-odds are above this."""
    threshold_negatives: int = 0
    """How many there were to set it on. With too few for the rate, there is none."""
    threshold_in_sample: bool = False
    """As in `threshold_at`."""


def describe_unnamed(classes: Sequence[str]) -> str:
    first, second = classes
    return (
        f"The labels do not say whether {first!r} or {second!r} is the class to flag. Train with "
        "data.positive_class set to that one."
    )


def write_probe(path: Path, record: ProbeRecord, tensors: Mapping[str, Tensor]) -> None:
    stored = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    metadata = {"format": str(FORMAT), "record": json.dumps(asdict(record))}
    metadata["checksum"] = _checksum(metadata, stored)
    # A folder, such as a run's, means what it does to `read_probe`.
    with atomic_write(path / FILE_NAME if path.is_dir() else path) as partial:
        partial.write_bytes(save(stored, metadata))


def read_probe(path: Path) -> tuple[ProbeRecord, dict[str, Tensor]]:
    """From the file, from the one in a run's folder, or from a study's chosen cell."""
    if (cells := path / "cells").is_dir():
        if (path / FILE_NAME).exists():
            raise UserError(f"{path} has several probes. Name {FILE_NAME}, or a folder in {cells}.")
        from lightprobe.store.study import Study  # It loads pandas, which a lone file does without.

        study = Study(path)
        path = study.folders[study.best_cell]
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
        stored = json.loads(metadata["record"])
        if version < FORMAT:
            stored = upgrade_probe(path, stored, tensors)
        return _record_of(path, stored), tensors
    except UserError:
        raise
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not a saved probe, or is damaged ({error}).") from None


def _record_of(path: Path, stored: Mapping[str, Any]) -> ProbeRecord:
    def part(kind: Any, values: Mapping[str, Any]) -> Any:
        refuse_unknown(path, {*values} - {known.name for known in fields(kind)})
        return kind(**values)

    parts = {
        "network": part(Network, stored["network"]),
        "texts": part(TextSettings, stored["texts"]),
        "model": stored["model"] and part(Model, stored["model"]),
    }
    return part(ProbeRecord, {**stored, **parts})


def _checksum(metadata: Mapping[str, str], tensors: Mapping[str, Tensor]) -> str:
    """The SHA-256 of the format, the record, and each tensor's name, type, shape and bytes."""
    digest = hashlib.sha256(f"{metadata['format']}\n{metadata['record']}".encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"\n{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        digest.update(tensor.detach().flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
