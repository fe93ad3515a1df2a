"""A trained probe on disk, with all that it needs to label new text."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from backbones.base import Backbone
from backbones.corpus import word_spans
from backbones.lightning_setup import choose_device
from backbones.text import Text
from datamodules.tables.pooling import locate
from datamodules.tables.rows import MARKS, Row, find_span
from lightprobe import registry
from lightprobe.building.backbones import source_of
from lightprobe.config.schema import Config, assemble, flatten
from lightprobe.core.errors import UserError
from lightprobe.core.storage import atomic_write, check_format
from probes.networks.layers import fixed_readout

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


class SavedProbe(nn.Module):
    """Call it on raw vectors [words, dim] for logits or projected points, or use `label`."""

    mean: Tensor
    deviation: Tensor

    def __init__(
        self,
        record: ProbeRecord,
        networks: Sequence[nn.Module],
        readout: nn.Module | None,
        mean: Tensor,
        deviation: Tensor,
    ) -> None:
        super().__init__()
        self.record = record
        self.config: Config = assemble(record.config)
        self.heads, self.classes = record.heads, record.classes
        self.networks = nn.ModuleList(networks)
        self.readout = readout or nn.Identity()
        self.register_buffer("mean", mean)
        self.register_buffer("deviation", deviation)
        self.eval()

    def forward(self, vectors: Tensor, head: str | None = None) -> Tensor:
        """A probe of pairs takes two vectors joined. `head` is a position, letter or quantity."""
        if head not in self.heads and (head is not None or len(self.heads) > 1):
            raise UserError(f"head must be one of {self.heads}, not {head!r}.")
        if vectors.shape[-1] != self.record.inputs:
            raise UserError(
                f"This probe takes vectors of width {self.record.inputs}, not {vectors.shape[-1]}."
            )
        parts = vectors.to(self.mean).unflatten(-1, (-1, len(self.mean)))
        network = self.networks[self.heads.index(head) if head else 0]
        outputs = self.readout(network(((parts - self.mean) / self.deviation).flatten(-2)))
        if head and not self.classes and isinstance(self.readout, nn.Linear):
            return outputs[..., [self.heads.index(head)]]  # A row of the readout for each quantity.
        return outputs

    @torch.no_grad()
    def label(
        self,
        texts: Sequence[str | Sequence[str]],
        backbone: Backbone | None = None,
        *,
        spans: Sequence[str | tuple[int, int]] | None = None,
    ) -> list[Any]:
        """The probe's answer for each text, which is a string or a list of its words.

        The backbone is built from the stored config. Pass it if its files have moved. A probe
        that learned from marked parts needs `spans`: each text's part, or its start and end.
        """
        if isinstance(texts, str):
            raise UserError("label takes a list of texts. Put a single one in brackets.")
        if self.record.marks_spans != (spans is not None) or (spans and len(spans) != len(texts)):
            needs = "one span for each text" if self.record.marks_spans else "no spans"
            raise UserError(f"This probe takes {needs}, as it did in training.")
        if backbone is None:
            if self.config.backbone.trust_remote_code:
                raise UserError("This probe's model runs its own code. Pass the backbone yourself.")
            backbone = source_of(self.config).backbone
        own, given = self.record.fingerprint, json.loads(json.dumps(backbone.fingerprint))
        if changed := sorted(key for key in own | given if own.get(key) != given.get(key)):
            raise UserError(
                f"This probe was trained on {self.config.backbone.name}, and {backbone.name} "
                f"differs from that in: {', '.join(changed)}."
            )
        task = registry.load_target(registry.task_entry(self.config.task))
        found = self._marked(texts, spans, backbone) if spans else self._vectors(texts, backbone)
        answers = {index: task.read(self, vectors) for index, vectors in found}
        return [answers[index] for index in range(len(texts))]

    def words(self, text: str | Sequence[str]) -> Text:
        """A text as `label` divides it, and as the probe's training texts were spaced."""
        task = registry.task_entry(self.config.task)
        if isinstance(text, str) and task.reads_lexicon:
            text = [text]
        spans = word_spans(text) if isinstance(text, str) else []
        words = [text[start:end] for start, end in spans] if isinstance(text, str) else text
        if not words:
            raise UserError("A text to label has no words.")
        as_written = task.reads_table or self.config.backbone.spacing == "treebank"
        if spans and as_written:
            return Text(tuple(map(str, words)), str(text), tuple(spans))
        return Text.from_words(map(str, words))

    def _vectors(self, texts: Sequence[Any], backbone: Backbone) -> Any:
        task = registry.task_entry(self.config.task)
        if task.reads_embeddings(self.config.data.level):
            table = backbone.token_table()
            rows = {token: row for row, token in enumerate(table.tokens)}
            for index, token in enumerate(texts):
                if not isinstance(token, str) or token not in rows:
                    raise UserError(f"{token!r} is not a token of {backbone.name}.")
                yield index, table.vectors[rows[token]][None]
            return
        yield from self._encode([self.words(text) for text in texts], backbone)

    def _marked(self, texts: Sequence[Any], spans: Sequence[Any], backbone: Backbone) -> Any:
        parts = []
        for number, (text, span) in enumerate(zip(texts, spans, strict=True), start=1):
            marks = [span, "", ""] if isinstance(span, str) else ["", *map(str, span)]
            string, where = self.words(text).string, f"text {number}"
            place = find_span(string, dict(zip(MARKS, marks, strict=True)), where)
            parts.append(locate([Row(string, place, "", where)]))
        for index, vectors in self._encode([part.texts[0] for part in parts], backbone):
            yield index, vectors[slice(*parts[index].words[0])]

    def _encode(self, split: Sequence[Text], backbone: Backbone) -> Any:
        layer = backbone.resolve_layer(self.config.backbone.layer)
        for encoded in backbone.encode(split, [layer], choose_device()):
            sizes = [len(split[index].words) for index in encoded.indices]
            yield from zip(encoded.indices, encoded.vectors[layer].split(sizes), strict=True)

    def save(self, path: Path) -> None:
        metadata = {"format": str(FORMAT), "record": json.dumps(asdict(self.record))}
        tensors = {name: x.cpu().contiguous() for name, x in self.state_dict().items()}
        with atomic_write(path) as partial:
            partial.write_bytes(save(tensors, metadata))


def describe_probe(config: Config, fingerprint: Mapping[str, Any], **sizes: Any) -> ProbeRecord:
    return ProbeRecord(flatten(config), json.loads(json.dumps(fingerprint)), **sizes)


def load_probe(path: str | Path) -> SavedProbe:
    """Open a `probe.safetensors`, or the one in a run's folder. No stored code is run.

    If a plugin made the probe, import that plugin first.
    """
    if (cells := Path(path) / "cells").is_dir():
        raise UserError(f"{path} is a study, with a probe for each cell. Name a folder in {cells}.")
    path = Path(path) / FILE_NAME if Path(path).is_dir() else Path(path)
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            check_format(path, int(metadata["format"]), FORMAT)
            record = ProbeRecord(**json.loads(metadata["record"]))
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except UserError:
        raise
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise UserError(f"{path} is not a saved probe ({error}).") from None
    config = assemble(record.config)
    task = registry.load_target(registry.task_entry(config.task))
    networks = [task.network(config, record.inputs, record.outputs) for _ in record.heads]
    readout = None
    if "readout.weight" in tensors:
        readout = fixed_readout(tensors["readout.weight"], tensors.get("readout.bias"))
    probe = SavedProbe(record, networks, readout, tensors["mean"], tensors["deviation"])
    probe.load_state_dict(tensors)
    return probe.requires_grad_(False)
