"""A trained probe, with all that it needs to label new text."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from lightprobe.inference.answers import DECODERS
from lightprobe.inference.probe_file import ProbeRecord, describe_unnamed, read_probe, write_probe
from lightprobe.outcome import Record, rounded, token_record
from lightprobe_core.errors import UserError
from probes.batches import as_tensor
from probes.erasure import Eraser
from probes.metrics.thresholds import describe_shortfall, log_odds, threshold_at
from probes.networks.layers import fixed_readout, linear_weights, split_pooling, token_scores

if TYPE_CHECKING:
    from backbones.base import Backbone
    from backbones.text import Text
    from lightprobe.inference.model_check import ModelFinder
    from lightprobe.inference.texts import TextVectors
    from lightprobe.inference.watch import Watch

EDITS = "edits."
"""The names of the tensors of `ProbeEdits` begin so in a probe's file."""


def load_probe(
    path: str | Path, *, model: Any = None, tokenizer: Any = None, allow_other_weights: bool = False
) -> SavedProbe:
    """Open a `probe.safetensors`, the one in a run's folder, or a study's chosen one.

    `model` says where its model is now: a name or a folder, or a model in memory with its
    `tokenizer`. That must have the weights that the probe was trained on, unless others are
    allowed. No stored code is run, so first import any plugin that made its network or backbone.
    """
    if tokenizer is not None and (model is None or isinstance(model, str | os.PathLike)):
        raise UserError("tokenizer= goes with a model in memory.")
    record, tensors = read_probe(Path(path))
    readout = None
    if "readout.weight" in tensors:
        readout = fixed_readout(tensors["readout.weight"], tensors.get("readout.bias"))
    networks = [record.network.build() for _ in record.heads]
    probe = SavedProbe(record, networks, readout, tensors["mean"], tensors["deviation"])
    probe.edits = ProbeEdits.taken_from(tensors)
    try:
        probe.load_state_dict(tensors)
    except RuntimeError:
        raise UserError(
            f"The weights in {path} do not fit the network of probe.kind={record.network.kind}. If "
            "a plugin makes that, it must be as it was in training."
        ) from None
    probe.use_model(model, tokenizer, allow_other_weights=allow_other_weights)
    return probe.requires_grad_(False)


class SavedProbe(nn.Module):
    """What `load_probe` returns. Give its methods texts, or call it on raw vectors [words, dim] for
    logits or projected points.

    A text is a string, a list of words, a chat or a pair, as in training. A probe of a table also
    takes a table with the training columns. One that learned from marked parts needs `spans`: each
    text's part, or its start and end. It loads its model when it first reads a text, unless it is
    given a `backbone`. `classes` lists its classes, in the order of its outputs.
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
        self.heads, self.classes = record.heads, record.classes
        self.networks = nn.ModuleList(networks)
        self.readout = readout or nn.Identity()
        self.register_buffer("mean", mean)
        self.register_buffer("deviation", deviation)
        self.edits = ProbeEdits()
        self.use_model(None)
        self.eval()

    def use_model(
        self, model: Any, tokenizer: Any = None, *, allow_other_weights: bool = False
    ) -> None:
        """Read texts through this model from now on. The arguments are as in `load_probe`."""
        self._model = os.fspath(model) if isinstance(model, os.PathLike) else model, tokenizer
        self._allows_other_weights = allow_other_weights
        self._finder: ModelFinder | None = None

    def forward(self, vectors: Any, head: str | None = None) -> Tensor:
        """What calling the probe does: from raw `vectors` [words, dim] to [words, outputs].

        A probe of pairs takes two vectors joined. `head` names a position, letter or quantity,
        where it has several.
        """
        if head not in self.heads and (head is not None or len(self.heads) > 1):
            raise UserError(f"head must be one of {self.heads}, not {head!r}.")
        inputs = standardised(self, vectors)
        return read_out(self, self.networks[self.heads.index(head) if head else 0](inputs), head)

    @property
    def direction(self) -> Tensor:
        """A unit vector [dim] in the model's own coordinates, towards `classes[1]`.

        Only a linear probe of two classes has one.
        """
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
        rate = self.record.false_positive_rate
        return self._why_no_positive or (
            f"{describe_shortfall(self.record.threshold_negatives, rate)} Raise "
            "data.false_positive_rate, or give more negatives to probe.set_threshold."
        )

    def set_threshold(self, negatives: Any, rate: float, **options: Any) -> None:
        """Set the threshold anew, from texts of `classes[0]` that the probe was not trained on.

        A new text like those is then flagged with a chance of at most `rate`. The options are
        `backbone` and `spans`, as for `label`.
        """
        if reason := self._why_no_positive:
            raise UserError(reason)
        if not 0 <= rate < 1:
            raise UserError(f"A false-positive rate is at least 0 and under 1, not {rate}.")
        logits = self._each(self._logits, negatives, **options)
        odds = log_odds(torch.cat(logits))[:, 1] if logits else torch.empty(0)
        if not (found := threshold_at(odds, rate, in_sample=self.record.threshold_in_sample)):
            raise UserError(describe_shortfall(len(odds), rate))
        self.record = replace(
            self.record,
            false_positive_rate=rate,
            threshold=found.log_odds,
            threshold_negatives=found.negatives,
        )

    def label(
        self, texts: Any, backbone: Backbone | None = None, *, spans: Sequence[Any] | None = None
    ) -> list[Any]:
        """The probe's answer for each text."""
        return self._each(self._answer, texts, backbone, spans)

    def probabilities(
        self, texts: Any, backbone: Backbone | None = None, *, spans: Sequence[Any] | None = None
    ) -> Any:
        """A tensor [texts, classes]. A probe that tags words gives a list of [words, classes]."""
        found = [logits.softmax(-1) for logits in self._each(self._logits, texts, backbone, spans)]
        if self._labels_rows:
            return torch.cat(found) if found else torch.empty(0, len(self.classes))
        return found

    def predict(
        self, texts: Any, backbone: Backbone | None = None, *, spans: Sequence[Any] | None = None
    ) -> list[Record]:
        """A dict for each text, with the `predicted` label and any `probabilities`.

        With two classes it also has `score`, the log-odds of `classes[1]`, and `flagged`. That is
        None without a threshold, and `why_no_threshold` says why.
        """
        if self.record.threshold_negatives and self.record.threshold is None:
            warnings.warn(f"Nothing is flagged. {self.why_no_threshold}", stacklevel=2)
        return self._each(self._prediction, texts, backbone, spans)

    def token_scores(
        self, texts: Any, backbone: Backbone | None = None, *, spans: Sequence[Any] | None = None
    ) -> list[Record]:
        """For each text, the text as `shown` to the model, and its `tokens`.

        Each of those has its start, its end, its score and any attention.
        """
        if not self._labels_rows:
            raise UserError("Only a probe that labels a whole text or one span scores its tokens.")
        return self._each(self._by_token, texts, backbone, spans, pools=False)

    def watch(self, model: nn.Module, tokenizer: Any = None) -> AbstractContextManager[Watch]:
        """Within `with`, it scores the texts that the model reads or writes, from the same pass.

        Without a `tokenizer`, that of `load_probe` is used, or else the one saved with the model.
        """
        from lightprobe.inference.watch import ModelSource, watching

        chosen, its_tokenizer = self._model
        name = chosen if isinstance(chosen, str) else None
        source = ModelSource(name, tokenizer or its_tokenizer, self._allows_other_weights)
        return watching(self, model, source)

    def steer(self, model: nn.Module, strength: float = 1) -> AbstractContextManager[None]:
        """Within `with`, the model's tokens move towards `classes[1]` at the probe's layer.

        Strength 1 is the distance between the class means along `direction`.
        """
        if not (shift := strength * self.edits.step(self.direction)).isfinite().all():
            raise UserError("strength must be a finite number.")
        return self._editing(model, lambda states: states + shift.to(states))

    def erase(self, model: nn.Module) -> AbstractContextManager[None]:
        """Within `with`, the label is erased at the probe's layer. The run must have erased."""
        if self.edits.eraser is None:
            raise UserError("This probe has no eraser. Train it with interventions=[erase].")
        return self._editing(model, self.edits.eraser)

    def ablate(self, model: nn.Module) -> AbstractContextManager[None]:
        """Within `with`, no state of the model, at any layer, has a part along `direction`."""
        from lightprobe.inference.edits import ablating

        return ablating(model, self.record, self.edits.widths, self.direction.detach())

    def words(self, text: str | Sequence[str]) -> Text:
        """A text as `label` divides it, and as the probe's training texts were spaced."""
        from lightprobe.inference.texts import words_of

        return words_of(self.record.texts, text)

    def save(self, path: str | Path) -> None:
        """Write the probe, with its current threshold, to a file that `load_probe` opens."""
        write_probe(Path(path), self.record, self.state_dict() | self.edits.tensors())

    @property
    def _labels_rows(self) -> bool:
        return self.record.texts.unit == "row"

    @property
    def _has_softmax(self) -> bool:
        return len(self.heads) == 1 and self.record.network.outputs == len(self.classes)

    @property
    def _why_no_positive(self) -> str | None:
        if self.record.has_positive:
            return None
        if self.record.can_flag:
            return describe_unnamed(self.classes)
        return "Only a probe of two classes can have a threshold."

    def _direction_or_zeros(self) -> Tensor:
        if self.record.network.mixed_layers:
            raise UserError("This probe reads several layers, and so has no direction in any one.")
        if len(self.heads) > 1:
            raise UserError("This probe has several labels, and so no one direction.")
        weights = linear_weights(self.networks[0])
        if len(self.classes) != 2 or weights is None or weights.shape != (2, len(self.mean)):
            raise UserError("Only a linear probe of two classes has a direction.")
        slopes = (weights[1] - weights[0]) / self.deviation
        return (slopes / (slopes.norm() or 1)).float()

    def _logits(self, text: TextVectors) -> Tensor:
        if not self._has_softmax:
            raise UserError("This probe does not choose among classes. Use label.")
        return self(text.vectors).cpu()

    def _answer(self, text: TextVectors) -> object:
        record = self.record
        if record.network.inputs == 2 * text.vectors.shape[-1]:  # A text does not name a pair.
            raise UserError(
                f"A {record.task} probe needs more than a text. Call it on vectors instead."
            )
        decode = DECODERS[record.answer]
        by_head = {head: decode(self(text.vectors, head), self.classes) for head in self.heads}
        if record.texts.unit == "sentence":
            return by_head[self.heads[0]]
        answers = {head: answer for head, [answer] in by_head.items()}
        if record.answer == "yes_or_no":
            return [head for head, is_yes in answers.items() if is_yes]
        return answers.get("", answers)

    def _prediction(self, text: TextVectors) -> Record:
        line: Record = {"predicted": self._answer(text)}
        if self._labels_rows and self.classes and len(self.heads) > 1:
            yes = self.classes.index("1")
            shares = torch.cat([self(text.vectors, head) for head in self.heads]).softmax(-1)
            line["probability_of_yes"] = dict(zip(self.heads, rounded(shares[:, yes]), strict=True))
        if not self._has_softmax:
            return line
        logits = self._logits(text)
        chances = [dict(zip(self.classes, rounded(row), strict=True)) for row in logits.softmax(-1)]
        by_word: dict[str, list[Any]] = {"probabilities": chances}
        if len(self.classes) == 2:
            by_word["score"] = log_odds(logits)[:, 1].tolist()
        if self.record.threshold is not None:
            by_word["flagged"] = (log_odds(logits)[:, 1] > self.record.threshold).tolist()
        line |= {key: found[0] if self._labels_rows else found for key, found in by_word.items()}
        if self.record.can_flag:
            line.setdefault("flagged", None)
        return line

    def _by_token(self, text: TextVectors) -> Record:
        inputs, (pooling, rest) = standardised(self, text.vectors), split_pooling(self.networks[0])
        values = pooling.values(inputs) if pooling else inputs
        outputs, sizes = read_out(self, rest(values), self.heads[0]), torch.tensor([len(inputs)])
        weights = pooling.weights(inputs, sizes.to(inputs.device)) if pooling else None
        chosen = int((outputs.mean(0) if weights is None else weights @ outputs).argmax())
        return token_record(text.string, text.spans, token_scores(outputs, chosen), weights)

    @torch.no_grad()
    def _each(
        self,
        answer: Callable[[TextVectors], Any],
        texts: Any,
        backbone: Backbone | None = None,
        spans: Sequence[Any] | None = None,
        pools: bool = True,
    ) -> list[Any]:
        from backbones.base import MODEL_LOCK
        from lightprobe.inference.model_check import ModelFinder
        from lightprobe.inference.texts import TextEncoder, TextVectors, listed

        if not len(texts := listed(texts)):
            return []
        record, model = self.record, self.record.model
        if model is None:  # It learned from tensors, so each text is a vector.
            standardised(self, texts)
            return [answer(TextVectors(0, row[None])) for row in as_tensor(texts)]
        layers = record.network.mixed_layers if model.layer is None else [model.layer]
        with MODEL_LOCK:
            finder = self._finder = self._finder or ModelFinder(
                model, record.texts.unit == "token", *self._model, self._allows_other_weights
            )
            encode = TextEncoder(
                record.texts, finder.backbone(backbone), layers, finder.check_chat_template
            )
            answers = {text.place: answer(text) for text in encode(texts, spans, pools)}
        return [answers[index] for index in range(len(answers))]

    def _editing(
        self, model: nn.Module, change: Callable[[Tensor], Tensor]
    ) -> AbstractContextManager[None]:
        from lightprobe.inference.edits import editing

        return editing(model, self.record, self.edits.widths, change)


def standardised(probe: SavedProbe, vectors: Any) -> Tensor:
    """What a probe does to raw vectors [..., dim] before its networks."""
    try:
        vectors = as_tensor(vectors)
    except ValueError as error:
        raise UserError(str(error)) from None
    if vectors.shape[-1] != (width := probe.record.network.inputs):
        raise UserError(f"This probe takes vectors of width {width}, not {vectors.shape[-1]}.")
    parts = vectors.to(probe.mean).unflatten(-1, (-1, len(probe.mean)))
    return ((parts - probe.mean) / probe.deviation).flatten(-2)


def read_out(probe: SavedProbe, hidden: Tensor, head: str | None) -> Tensor:
    """What it does after the network of a head."""
    outputs = probe.readout(hidden)
    if head and not probe.classes and isinstance(probe.readout, nn.Linear):
        return outputs[..., [probe.heads.index(head)]]  # A row of the readout for each quantity.
    return outputs


@dataclass
class ProbeEdits:
    """What a probe keeps in order to steer or erase."""

    widths: Tensor | None = None
    """[layers]: those of the model that was probed."""
    mean_difference: Tensor | None = None
    """[dim]: of two classes, the second's mean training vector less the first's."""
    eraser: Eraser | None = None

    def step(self, direction: Tensor) -> Tensor:
        """[dim]: along a unit `direction`, it moves the first class's mean onto the second's."""
        if self.mean_difference is None:
            raise UserError(
                "This probe holds no class means to steer by. Train one that reads one vector "
                "for each label."
            )
        return direction.detach() * float(direction @ self.mean_difference.to(direction))

    def tensors(self) -> dict[str, Tensor]:
        found = {"widths": self.widths, "mean_difference": self.mean_difference}
        found |= vars(self.eraser) if self.eraser else {}
        return {EDITS + name: tensor for name, tensor in found.items() if tensor is not None}

    @classmethod
    def taken_from(cls, tensors: dict[str, Tensor]) -> Self:
        """Removes its tensors from those of a file."""
        names = [name for name in tensors if name.startswith(EDITS)]
        taken = {name.removeprefix(EDITS): tensors.pop(name) for name in names}
        parts = [taken[part.name] for part in fields(Eraser) if part.name in taken]
        eraser = Eraser(*parts) if parts else None
        return cls(taken.get("widths"), taken.get("mean_difference"), eraser)
