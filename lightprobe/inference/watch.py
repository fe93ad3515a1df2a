"""A saved probe's scores for the texts that a model is reading or writing, as it runs."""

import math
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import compress
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
import transformers
from torch import Tensor

from backbones.base import MODEL_LOCK
from backbones.hf.in_memory import transformers_model
from backbones.hf.live_reading import ONE_TOKEN_AT_A_TIME, Step, reading_live
from datamodules.tables.locating import ATTENTION
from lightprobe.inference.probe_file import ProbeRecord
from lightprobe.inference.watched_model import ModelSource, WatchedModel, watched_model
from lightprobe_core.errors import UserError
from probes.metrics.thresholds import log_odds
from probes.networks.layers import split_pooling
from probes.networks.running import RUNNING, Advance, running_form

if TYPE_CHECKING:
    from lightprobe.inference.saved_probe import SavedProbe

Outputs = tuple[Callable[[Tensor], Tensor], Callable[[Tensor, str], Tensor]]
"""What a probe does before its networks, and what it does after that of a head."""


@dataclass(frozen=True)
class Scorer:
    """A probe in the form that reads a text piece by piece."""

    advance: Advance
    """From raw vectors [units, dim] to the scores [units, *shape] of the text up to each."""
    shape: tuple[int, ...]
    window: int
    """A text of fewer tokens may yet score lower, where a longer one cannot. 0 if any may."""


class _Text:
    """One row of a batch. It holds the states of its last few tokens, and nothing else grows."""

    def __init__(self, model: WatchedModel, scorer: Scorer, opening: Sequence[int]) -> None:
        self.model, self.scorer = model, scorer
        self.chooser = model.chooser(opening)
        self.score = torch.full(scorer.shape, math.nan, dtype=torch.float64)
        self.tokens, self.last_id = 0, -1
        self.is_stopped = False
        self.is_tentative = False
        """Whether it is being read, and has yet to fill the window of a rolling probe."""
        self._held: Tensor | None = None
        self._state: Any = None
        self._settled = 0

    def read(self, ids: Sequence[int], states: Tensor) -> Tensor:
        """From states [tokens, dim] to the scores [tokens, *shape] of the text up to each."""
        self.tokens, self.last_id = self.tokens + len(ids), ids[-1]
        self.model.check_length(self.tokens)
        states = states if self._held is None else torch.cat([self._held, states])
        units, settled, released = self.chooser.add(ids)
        self._held = states[released:].clone() if released < len(states) else None
        scores = [self.score[None]]
        if settled:
            vectors = self.model.pool_units(states, units[:settled])
            found, self._state = self.scorer.advance(vectors, self._state)
            scores.append(found)
        if units[settled:]:
            vectors = self.model.pool_units(states, units[settled:])
            scores.append(self.scorer.advance(vectors, self._state)[0])
        stops = [stop for _, stop in units]
        is_read = stops[-1:] == [len(states)]
        self.is_tentative = is_read and self._settled + len(units) < self.scorer.window
        self._settled += settled
        # A token that is not read, or lies inside a word, repeats the score before it.
        ends = range(len(states) - len(ids) + 1, len(states) + 1)
        places, by_unit = [bisect_right(stops, end) for end in ends], torch.cat(scores)
        by_token = by_unit[places] if len(places) > 1 else by_unit.narrow(0, places[0], 1)
        self.score = by_token[-1]
        return by_token


@dataclass
class _Batch:
    texts: list[_Text | None]
    """None while a row has had nothing but padding."""
    scores: list[Tensor] = field(default_factory=list)
    """[batch, tokens, *shape] for each step."""
    tokens: int = 0


class Watch:
    """What `probe.watch` gives. It describes the last batch that the calling thread has run, or
    for a thread that has run none, the last that any has begun."""

    def __init__(
        self, record: ProbeRecord, why_no_threshold: str | None, model: WatchedModel, scorer: Scorer
    ) -> None:
        self._threshold, self._why_no_threshold = record.threshold, why_no_threshold
        self._model, self._scorer = model, scorer
        self._batches: WeakKeyDictionary[threading.Thread, _Batch] = WeakKeyDictionary()
        self._latest: _Batch | None = None

    @property
    def scores(self) -> Tensor:
        """[batch, tokens]: the log-odds of `classes[1]`, or the quantity, for the text so far.

        It is NaN at padding, and before the first token that the probe reads. With more classes or
        label columns, a last axis has each one's.
        """
        return torch.cat(self._batch.scores, 1).float()

    @property
    def flagged(self) -> Tensor | None:
        """[batch]: whether each text, as it stands, is above the threshold, if there is one."""
        if self._threshold is None:
            return None
        return torch.tensor([*map(self._is_flagged, self._batch.texts)])

    @property
    def stop(self) -> transformers.StoppingCriteria:
        """Among the `stopping_criteria` of `generate`, it ends each reply once that is flagged."""
        if self._why_no_threshold:
            raise UserError(self._why_no_threshold)
        return _Stop(self._stop_flagged)

    @property
    def _batch(self) -> _Batch:
        batch = self._batches.get(threading.current_thread(), self._latest)
        if batch is None:
            raise UserError("The watched model has not run yet. Call it inside the `with` block.")
        return batch

    def _is_flagged(self, text: _Text | None) -> bool:
        threshold = self._threshold
        return text is not None and threshold is not None and float(text.score) > threshold

    def _stop_flagged(self, ids: Tensor) -> Tensor:
        batch = self._batches.get(threading.current_thread())
        # The last token has just been chosen, and the model has yet to read it.
        if batch is None or ids.shape != (len(batch.texts), batch.tokens + 1):
            raise UserError(
                "watch.stop has not read these tokens. Use it inside its `with` block, on the "
                f"watched model. {ONE_TOKEN_AT_A_TIME}"
            )
        for text in filter(None, batch.texts):
            text.is_stopped |= self._is_flagged(text) and not text.is_tentative
        stopped = [text is not None and text.is_stopped for text in batch.texts]
        return torch.tensor(stopped, device=ids.device)

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def read(self, step: Step) -> None:
        thread = threading.current_thread()
        batch = self._batches[thread] if step.continues else _Batch([None] * len(step.ids))
        scores = torch.full((*step.ids.shape, *self._scorer.shape), math.nan, dtype=torch.float64)
        rows = zip(batch.texts, step.ids.tolist(), step.is_token.tolist(), strict=True)
        for row, (text, given, is_token) in enumerate(rows):
            ids = [*compress(given, is_token)]
            if not ids or (text and len(ids) == 1 and self._has_ended(text, ids[0])):
                continue
            text = batch.texts[row] = text or _Text(self._model, self._scorer, ids)
            text.is_stopped = False
            tokens = row if all(is_token) else (row, step.is_token[row])
            scores[tokens] = text.read(ids, step.states[tokens])
        batch.scores.append(scores)
        batch.tokens += step.ids.shape[1]
        if not step.continues:
            self._batches[thread] = self._latest = batch

    def _has_ended(self, text: _Text, next_id: int) -> bool:
        """`generate` pads a reply that has ended, and does not say so in the attention mask."""
        return text.is_stopped or self._model.is_filler(text.last_id, next_id)


class _Stop(transformers.StoppingCriteria):
    def __init__(self, decide: Callable[[Tensor], Tensor]) -> None:
        self.decide = decide

    def __call__(self, input_ids: Any, scores: Any = None, **_: Any) -> Any:
        return self.decide(input_ids)


@contextmanager
def watching(
    probe: "SavedProbe", outputs: Outputs, model: Any, source: ModelSource
) -> Iterator[Watch]:
    model = transformers_model(model)
    with MODEL_LOCK:
        watched = watched_model(probe, model, source)
    watch = Watch(probe.record, probe.why_no_threshold, watched, _scorer(probe, outputs, watched))
    with reading_live(model, watched.points, watch.read):
        yield watch


def _scorer(probe: "SavedProbe", outputs: Outputs, watched: WatchedModel) -> Scorer:
    """Vectors are standardised before they are pooled, which no pooling can tell from after."""
    record, (standardised, read_out) = probe.record, outputs
    poolings, rests = zip(*map(split_pooling, probe.networks), strict=True)
    attends = record.texts.pooling == ATTENTION
    forms = [running_form(found) if attends else RUNNING[watched.pooling] for found in poolings]
    if None in forms:
        raise UserError(f"probe.kind={record.network.kind} cannot read a text token by token.")

    def advance(vectors: Tensor, states: Sequence[Any] | None) -> tuple[Tensor, Any]:
        inputs, by_head, kept = standardised(vectors), [], []
        for index, form in enumerate(filter(None, forms)):
            pooled, state = form(inputs, states and states[index])
            by_head.append(read_out(rests[index](pooled), record.heads[index]))
            kept.append(state)
        found = torch.cat(by_head, 1).cpu().double()
        if len(record.classes) == 2:
            return (found[:, 1::2] - found[:, ::2]).squeeze(1), kept
        return log_odds(found) if record.classes else found.squeeze(1), kept

    shape = advance(torch.zeros(1, record.network.inputs), None)[0].shape[1:]
    return Scorer(advance, tuple(shape), getattr(poolings[0], "window", 0))
