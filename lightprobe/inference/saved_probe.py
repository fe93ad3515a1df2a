"""A trained probe, with all that it needs to label new text."""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from backbones.base import MODEL_LOCK, Backbone
from backbones.text import Text
from lightprobe.config import registry
from lightprobe.config.schema import Config, assemble
from lightprobe.inference.edits import ProbeEdits
from lightprobe.inference.from_config import can_flag, describe_unnamed, has_positive
from lightprobe.inference.model_check import TrainedOn, warn_of_adapter
from lightprobe.inference.probe_file import ProbeRecord, read_probe, write_probe
from lightprobe.inference.texts import Read, TextReader, listed, needs_spans, words_of
from lightprobe.models import Loaded, blend_of
from lightprobe.outcome import Record, rounded, token_record
from lightprobe_core.errors import UserError
from probes.batches import as_tensor
from probes.metrics.ranking import describe_shortfall, log_odds, threshold_at
from probes.networks.layers import fixed_readout, linear_weights, split_pooling, token_scores


class SavedProbe(nn.Module):
    """Call it on raw vectors [words, dim] for logits or projected points, or give it texts.

    A text is a string, a list of words, a chat or a pair, as in training. A probe of a table also
    takes a table with the training columns. One that learned from marked parts needs `spans`: each
    text's part, or its start and end. The backbone is built from the stored config. Pass it if its
    files have moved.
    """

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
        self.edits = ProbeEdits()
        self.loaded: Loaded | None = None
        """A model in memory, which then reads the texts."""
        self._trained_on = TrainedOn(self.config, record.fingerprint)
        self.eval()

    def forward(self, vectors: Any, head: str | None = None) -> Tensor:
        """A probe of pairs takes two vectors joined. `head` is a position, letter or quantity."""
        if head not in self.heads and (head is not None or len(self.heads) > 1):
            raise UserError(f"head must be one of {self.heads}, not {head!r}.")
        inputs = self._standardised(vectors)
        return self._read_out(self.networks[self.heads.index(head) if head else 0](inputs), head)

    @property
    def direction(self) -> Tensor:
        """[dim], of length 1, in the model's own coordinates, towards `classes[1]`."""
        if not (direction := self._direction_or_zeros()).any():
            raise UserError(
                "Nothing was found: this probe gives every text the same score, and so has no "
                "direction."
            )
        return direction

    @property
    def steering_step(self) -> Tensor:
        """[dim]: what `steer` adds at strength 1. It is zero if the probe found nothing."""
        return self.edits.step(self._direction_or_zeros())

    @property
    def threshold(self) -> float | None:
        """The probability of `classes[1]` above which a text is flagged, if there is one."""
        odds = self.record.threshold
        return None if odds is None else (1 + math.tanh(odds / 2)) / 2

    @property
    def why_no_threshold(self) -> str | None:
        """Why this probe flags nothing, and what would mend that. None if it has a threshold."""
        if self.record.threshold is not None:
            return None
        rate = self.config.data.false_positive_rate
        return self._why_no_positive or (
            f"{describe_shortfall(self.record.threshold_negatives, rate)} Raise "
            "data.false_positive_rate, or give more negatives to probe.set_threshold."
        )

    def set_threshold(self, negatives: Any, rate: float, **options: Any) -> None:
        """Set it anew from texts of `classes[0]` that it was not trained on.

        A new text like those is then flagged with a chance of at most `rate`.
        """
        if reason := self._why_no_positive:
            raise UserError(reason)
        if not 0 <= rate < 1:
            raise UserError(f"A false-positive rate is at least 0 and under 1, not {rate}.")
        logits = self._each(self._logits, negatives, **options)
        odds = log_odds(torch.cat(logits))[:, 1] if logits else torch.empty(0)
        if not (found := threshold_at(odds, rate, in_sample=self.config.protocol == "paper")):
            raise UserError(describe_shortfall(len(odds), rate))
        self.record = replace(
            self.record, threshold=found.log_odds, threshold_negatives=found.negatives
        )

    def label(
        self, texts: Any, backbone: Backbone | None = None, *, spans: Sequence[Any] | None = None
    ) -> list[Any]:
        """The probe's answer for each text."""
        return self._each(lambda own: self._task.read(self, own.vectors), texts, backbone, spans)

    def probabilities(
        self, texts: Any, backbone: Backbone | None = None, *, spans: Sequence[Any] | None = None
    ) -> Any:
        """[texts, classes]. A probe that tags words gives a list of [words, classes]."""
        found = [own.softmax(-1) for own in self._each(self._logits, texts, backbone, spans)]
        if self._labels_rows:
            return torch.cat(found) if found else torch.empty(0, len(self.classes))
        return found

    def predict(
        self, texts: Any, backbone: Backbone | None = None, *, spans: Sequence[Any] | None = None
    ) -> list[Record]:
        """For each text: `predicted`, any `probabilities`, and with two classes, `flagged`.

        That is None without a threshold, and `why_no_threshold` says why.
        """
        if self.record.threshold_negatives and self.record.threshold is None:
            warnings.warn(f"Nothing is flagged. {self.why_no_threshold}", stacklevel=2)
        return self._each(self._prediction, texts, backbone, spans)

    def token_scores(
        self, texts: Any, backbone: Backbone | None = None, *, spans: Sequence[Any] | None = None
    ) -> list[Record]:
        """For each text, `shown` and its `tokens`: start, end, score, and any attention."""
        if not self._labels_rows:
            raise UserError("Only a probe that labels a whole text or one span scores its tokens.")
        return self._each(self._by_token, texts, backbone, spans, pools=False)

    def steer(self, model: nn.Module, strength: float = 1) -> AbstractContextManager[None]:
        """Within `with`, the model's tokens move towards `classes[1]` at the probe's layer.

        Strength 1 is the distance between the class means along `direction`.
        """
        warn_of_adapter(model, self.record.fingerprint)
        shift = strength * self.edits.step(self.direction)
        return self.edits.steer(model, self.config, shift, self._spares_first_token)

    def erase(self, model: nn.Module) -> AbstractContextManager[None]:
        """Within `with`, the label is erased at the probe's layer. The run must have erased."""
        warn_of_adapter(model, self.record.fingerprint)
        return self.edits.erase(model, self.config, self._spares_first_token)

    def words(self, text: str | Sequence[str]) -> Text:
        """A text as `label` divides it, and as the probe's training texts were spaced."""
        return words_of(self.config, text)

    @property
    def _task(self) -> Any:
        return registry.task_of(self.config.task)

    @property
    def _labels_rows(self) -> bool:
        return registry.task_entry(self.config.task).labels_rows

    @property
    def _spares_first_token(self) -> bool:
        return self.record.reads_chats and not self.record.text_options.pools_first_token

    @property
    def _has_softmax(self) -> bool:
        return len(self.heads) == 1 and self.record.outputs == len(self.classes)

    @property
    def _flags(self) -> bool:
        return self._has_softmax and (can_flag(self.classes) or self.record.threshold is not None)

    @property
    def _why_no_positive(self) -> str | None:
        if has_positive(self.config, self.classes):
            return None
        if can_flag(self.classes):
            return describe_unnamed(self.classes)
        return "Only a probe of two classes can have a threshold."

    def _direction_or_zeros(self) -> Tensor:
        if self.record.blended_layers:
            raise UserError("This probe reads several layers, and so has no direction in any one.")
        weights = linear_weights(self.networks[0])
        if len(self.classes) != 2 or weights is None or weights.shape != (2, len(self.mean)):
            raise UserError("Only a linear probe of two classes has a direction.")
        slopes = (weights[1] - weights[0]) / self.deviation
        return (slopes / (slopes.norm() or 1)).float()

    def _standardised(self, vectors: Any) -> Tensor:
        try:
            vectors = as_tensor(vectors)
        except ValueError as error:
            raise UserError(str(error)) from None
        if vectors.shape[-1] != self.record.inputs:
            raise UserError(
                f"This probe takes vectors of width {self.record.inputs}, not {vectors.shape[-1]}."
            )
        parts = vectors.to(self.mean).unflatten(-1, (-1, len(self.mean)))
        return ((parts - self.mean) / self.deviation).flatten(-2)

    def _read_out(self, hidden: Tensor, head: str | None) -> Tensor:
        outputs = self.readout(hidden)
        if head and not self.classes and isinstance(self.readout, nn.Linear):
            return outputs[..., [self.heads.index(head)]]  # A row of the readout for each quantity.
        return outputs

    def _logits(self, read: Read) -> Tensor:
        if not self._has_softmax:
            raise UserError("This probe does not choose among classes. Use label.")
        return self(read.vectors).cpu()

    def _prediction(self, read: Read) -> Record:
        line: Record = {"predicted": self._task.read(self, read.vectors)}
        if self._has_softmax:
            logits = self._logits(read)
            chances = [dict(zip(self.classes, rounded(x), strict=True)) for x in logits.softmax(-1)]
            found: dict[str, list[Any]] = {"probabilities": chances}
            if self.record.threshold is not None:
                found["flagged"] = (log_odds(logits)[:, 1] > self.record.threshold).tolist()
            line |= {name: own[0] if self._labels_rows else own for name, own in found.items()}
            if self._flags:
                line.setdefault("flagged", None)
        return line

    def _by_token(self, read: Read) -> Record:
        inputs, (pooling, rest) = self._standardised(read.vectors), split_pooling(self.networks[0])
        outputs, sizes = self._read_out(rest(inputs), self.heads[0]), torch.tensor([len(inputs)])
        weights = pooling.weights(inputs, sizes.to(inputs.device)) if pooling else None
        chosen = int((outputs.mean(0) if weights is None else weights @ outputs).argmax())
        return token_record(read.string, read.spans, token_scores(outputs, chosen), weights)

    @torch.no_grad()
    def _each(
        self,
        answer: Callable[[Read], Any],
        texts: Any,
        backbone: Backbone | None = None,
        spans: Sequence[Any] | None = None,
        pools: bool = True,
    ) -> list[Any]:
        if not len(texts := listed(texts)):
            return []
        if self.config.backbone.name is None:  # It learned from tensors, so each text is a vector.
            self._standardised(texts)
            return [answer(Read(0, row[None])) for row in as_tensor(texts)]
        if spans is not None and not (self.record.marks_spans and len(spans) == len(texts)):
            raise needs_spans(self.record.marks_spans)
        spans = None if spans is None else list(spans)
        with MODEL_LOCK:
            reads = self._reader(backbone)(texts, spans, pools)
            answers = {read.place: answer(read) for read in reads}
        return [answers[index] for index in range(len(answers))]

    def _reader(self, given: Backbone | None) -> TextReader:
        record, backbone = self.record, self._trained_on.backbone(given, self.loaded)
        return TextReader(
            self.config, backbone, record.marks_spans, record.reads_chats, record.text_options
        )

    def save(self, path: str | Path) -> None:
        """Write it to this file, which `load_probe` opens."""
        write_probe(Path(path), self.record, self.state_dict() | self.edits.tensors())


def load_probe(path: str | Path, *, model: Any = None, tokenizer: Any = None) -> SavedProbe:
    """Open a `probe.safetensors`, or the one in a run's folder. No stored code is run.

    With a `model` and its `tokenizer`, it reads texts through those and loads no other. If a plugin
    made the probe, import that plugin first.
    """
    record, tensors = read_probe(Path(path))
    config = assemble(record.config)
    task = registry.task_of(config.task)
    inputs, layers = record.inputs // max(len(record.blended_layers), 1), record.blended_layers
    networks = [
        blend_of(config).under(task.network(config, inputs, record.outputs), layers)
        for _ in record.heads
    ]
    readout = None
    if "readout.weight" in tensors:
        readout = fixed_readout(tensors["readout.weight"], tensors.get("readout.bias"))
    probe = SavedProbe(record, networks, readout, tensors["mean"], tensors["deviation"])
    probe.edits = ProbeEdits.taken_from(tensors)
    try:
        probe.load_state_dict(tensors)
    except RuntimeError:
        raise UserError(
            f"The weights in {path} do not fit the network of probe.kind={config.probe.kind}. If a "
            "plugin makes that, it must be as it was in training."
        ) from None
    probe.loaded = None if model is None else Loaded(model, tokenizer)
    return probe.requires_grad_(False)
