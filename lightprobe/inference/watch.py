"""A saved probe's scores for the texts that a model is reading or writing, as it runs.

Which tokens to read is worked out on the CPU, text by text. The states stay on the model's GPU,
where the whole batch is scored at once, and only the scores are copied back.
"""

import copy
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, chain, compress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.functional import embedding_bag

from backbones.base import MODEL_LOCK
from backbones.devices import to_device
from backbones.hf.in_memory import transformers_model
from backbones.hf.live_reading import ONE_TOKEN_AT_A_TIME, Step, reading_live
from datamodules.tables.locating import ATTENTION
from lightprobe.inference.saved_probe import SavedProbe, read_out, standardised
from lightprobe.inference.watched_model import ModelSource, WatchedModel, watched_model
from lightprobe_core.errors import UserError
from probes.metrics.thresholds import log_odds
from probes.networks.layers import split_pooling
from probes.networks.running import RUNNING, Running, State, advance, running_form


@contextmanager
def watching(probe: SavedProbe, model: Any, source: ModelSource) -> Iterator["Watch"]:
    model = transformers_model(model)
    with MODEL_LOCK:
        watched = watched_model(probe, model, source)
    # Apple's GPUs have no float64.
    device = model.device if model.device.type == "cuda" else torch.device("cpu")
    watch = Watch(probe, watched, _Scorer(probe, watched.pooling, device))
    with reading_live(model, watched.points, watch.read):
        yield watch


class Watch:
    """What `probe.watch` gives. It describes the last batch that the calling thread has run, or
    for a thread that has run none, the last that any has begun."""

    def __init__(self, probe: SavedProbe, model: WatchedModel, scorer: "_Scorer") -> None:
        self._threshold, self._why_no_threshold = probe.record.threshold, probe.why_no_threshold
        self._model, self._scorer = model, scorer
        self._batches: WeakKeyDictionary[threading.Thread, _Batch] = WeakKeyDictionary()
        self._latest: _Batch | None = None

    @property
    def scores(self) -> Tensor:
        """[batch, tokens]: the log-odds of `classes[1]`, or the quantity, for the text so far.

        It is NaN at padding, and before the first token that the probe reads. With more classes or
        label columns, a last axis has each one's.
        """
        return torch.from_numpy(np.concatenate(self._batch.scores, 1)).float()

    @property
    def flagged(self) -> Tensor | None:
        """[batch]: whether each text, as it stands, is above the threshold, if there is one."""
        if self._threshold is None:
            return None
        return torch.from_numpy(self._batch.latest > self._threshold)

    @property
    def stop(self) -> transformers.StoppingCriteria:
        """Among the `stopping_criteria` of `generate`, it ends each reply once that is flagged."""
        if self._why_no_threshold:
            raise UserError(self._why_no_threshold)
        return _Stop(self._stop_flagged)

    @torch.inference_mode()
    def read(self, step: Step) -> None:
        thread = threading.current_thread()
        if step.continues:
            self._batches[thread].read(step)
        else:
            batch = _Batch(self._model, self._scorer, len(step.ids))
            batch.read(step)
            self._batches[thread] = self._latest = batch

    @property
    def _batch(self) -> "_Batch":
        batch = self._batches.get(threading.current_thread(), self._latest)
        if batch is None:
            raise UserError("The watched model has not run yet. Call it inside the `with` block.")
        return batch

    def _stop_flagged(self, ids: Tensor) -> Tensor:
        batch = self._batches.get(threading.current_thread())
        # The last token has just been chosen, and the model has yet to read it.
        if batch is None or ids.shape != (len(batch.texts), batch.tokens + 1):
            raise UserError(
                "watch.stop has not read these tokens. Use it inside its `with` block, on the "
                f"watched model. {ONE_TOKEN_AT_A_TIME}"
            )
        for text in compress(batch.texts, batch.latest > self._threshold):
            text.is_stopped |= not 0 < text.units_so_far < self._scorer.window
        return to_device(np.array([text.is_stopped for text in batch.texts]), ids.device)


class _Stop(transformers.StoppingCriteria):
    def __init__(self, decide: Callable[[Tensor], Tensor]) -> None:
        self.decide = decide

    def __call__(self, input_ids: Any, scores: Any = None, **_: Any) -> Any:
        return self.decide(input_ids)


class _Units(NamedTuple):
    """The words or tokens of one text that a step scores, as in `Choice`."""

    places: Sequence[Sequence[int]] = ()
    """For each unit, those of its tokens among the batch's states."""
    settled: int = 0
    ended: Sequence[int] = ()
    """For each new token, how many of the units have ended by then."""


class _Text:
    """One row of a batch."""

    def __init__(self, model: WatchedModel) -> None:
        self.model = model
        self.held: Sequence[int] = ()
        """The places, among the batch's states, of the last tokens that may be read again."""
        self.is_stopped = False
        self.units_so_far = 0
        """How many have been read, if the last token is one of them. Otherwise 0."""
        self._tokens = self._settled = 0

    def add(self, ids: Sequence[int], places: Sequence[int]) -> _Units:
        if not ids or (self._tokens and len(ids) == 1 and self._has_ended(ids[0])):
            return _Units()
        if not self._tokens:
            self._chooser = self.model.chooser(ids)
        self._tokens, self._last_id, self.is_stopped = self._tokens + len(ids), ids[-1], False
        self.model.check_length(self._tokens)
        spans, settled, released = self._chooser.add(ids)
        tokens, stops = [*self.held, *places], [stop for _, stop in spans]
        ended = [bisect_right(stops, end) for end in range(len(self.held) + 1, len(tokens) + 1)]
        self.units_so_far = self._settled + len(spans) if stops[-1:] == [len(tokens)] else 0
        self.held, self._settled = tokens[released:], self._settled + settled
        return _Units([tokens[start:stop] for start, stop in spans], settled, ended)

    def _has_ended(self, next_id: int) -> bool:
        """`generate` pads a reply that has ended, and does not say so in the attention mask."""
        return self.is_stopped or self.model.is_filler(self._last_id, next_id)


class _Batch:
    """It keeps the states of each text's last few tokens, and nothing but `scores` grows."""

    def __init__(self, model: WatchedModel, scorer: "_Scorer", size: int) -> None:
        self.texts, self.tokens = [_Text(model) for _ in range(size)], 0
        self.scores: list[np.ndarray] = []
        """[batch, tokens, *shape] for each step."""
        self.latest = np.full((size, *scorer.shape), np.nan)
        """[batch, *shape]: the score of each text as it stands."""
        self._settled_scores = self.latest.copy()
        self._scorer, self._pooled = scorer, scorer.no_texts
        self._held = torch.empty(0, scorer.width, device=scorer.device)

    def read(self, step: Step) -> None:
        (batch, size), first = step.ids.shape, len(self._held)
        states = torch.cat([self._held, step.states.flatten(0, 1).to(self._held)])
        places, rows = range(first, len(states)), np.arange(batch)
        units = [
            text.add([*compress(ids, is_token)], [*compress(places[row * size :], is_token)])
            for row, (text, ids, is_token) in enumerate(
                zip(self.texts, step.ids.tolist(), step.is_token.tolist(), strict=True)
            )
        ]
        # A token that is not read, or lies inside a word, has the score of the units before it.
        by_unit = self._settled_scores[:, None]
        if any(text.places for text in units):
            found, self._pooled = self._scorer(states, units, self._pooled)
            by_unit = np.concatenate([by_unit, found], 1)
            self._settled_scores = by_unit[rows, [text.settled for text in units]]
        scores = np.full((batch, size, *self._scorer.shape), np.nan)
        for row, text in enumerate(units):
            if text.ended:
                scores[row, step.is_token[row]] = by_token = by_unit[row, text.ended]
                self.latest[row] = by_token[-1]
        self.scores.append(scores)
        self.tokens += size
        self._hold(states)

    def _hold(self, states: Tensor) -> None:
        held: list[int] = []
        for text in self.texts:
            held += text.held
            text.held = range(len(held) - len(text.held), len(held))
        if held or len(self._held):
            self._held = states[_indices(held, states.device)]


class _Scorer:
    """A copy of a probe that reads texts piece by piece.

    It computes in float64, which neither autocast nor TF32 rounds.
    """

    def __init__(self, probe: SavedProbe, pooling: str, device: torch.device) -> None:
        record, parts = probe.record, copy.deepcopy((list(probe.networks), probe.readout))
        self._probe = SavedProbe(record, *parts, probe.mean, probe.deviation)
        self._probe.to(device, torch.float64).requires_grad_(False)
        self._heads: list[Running] = []
        for head, network in zip(record.heads, self._probe.networks, strict=True):
            attention, rest = split_pooling(network)
            attends = record.texts.pooling == ATTENTION
            if (pool := running_form(attention) if attends else RUNNING[pooling]) is None:
                raise UserError(f"probe.kind={record.network.kind} cannot read token by token.")
            self._heads.append(partial(self._outputs, head, pool, rest))
        self._mode = "max" if pooling == "max" else "mean"
        self.device, self.width = device, record.network.inputs
        self.window: int = getattr(attention, "window", 0)
        """Of a rolling probe. A text of fewer tokens may yet score lower, and a longer one not."""
        self.no_texts: list[State] = [() for _ in record.heads]
        trial, _ = self(torch.zeros(1, self.width, device=device), [_Units([[0]])], self.no_texts)
        self.shape = trial.shape[2:]
        """Of one score."""

    def __call__(
        self, states: Tensor, units: Sequence[_Units], pooled: Sequence[State]
    ) -> tuple[np.ndarray, list[State]]:
        """From states [tokens, dim] to the score of each text up to each unit, [batch, n, *shape].

        `pooled` is each head's state. It comes back as it is after the settled units.
        """
        vectors, settled = self._vectors(states, units), [text.settled for text in units]
        heads = zip(self._heads, pooled, strict=True)
        found = [advance(head, vectors, settled, state) for head, state in heads]
        outputs = torch.cat([outputs for outputs, _ in found], 2).cpu()
        return self._scores(outputs), [state for _, state in found]

    def _vectors(self, states: Tensor, units: Sequence[_Units]) -> Tensor:
        """[batch, n, dim]. A text with fewer than n units is padded with copies of any."""
        longest = max((text.places for text in units), key=len)
        padded = ([*text.places, *longest[len(text.places) :]] for text in units)
        bags = [*chain.from_iterable(padded)]
        places = _indices([*chain.from_iterable(bags)], self.device)
        if len(places) == len(bags):
            vectors = states.index_select(0, places)
        else:
            starts = _indices([*accumulate(map(len, bags[:-1]), initial=0)], self.device)
            vectors = embedding_bag(places, states, starts, mode=self._mode)
        return vectors.view(len(units), len(longest), -1)

    def _outputs(
        self, head: str, pool: Running, rest: Callable[..., Tensor], vectors: Tensor, state: State
    ) -> tuple[Tensor, State]:
        """Vectors are standardised before they are pooled, which no pooling can tell from after."""
        pooled, states = pool(standardised(self._probe, vectors), state)
        outputs = read_out(self._probe, rest(pooled.flatten(0, 1)), head)
        return outputs.view(*vectors.shape[:2], -1), states

    def _scores(self, outputs: Tensor) -> np.ndarray:
        classes = len(self._probe.classes)
        if classes > 2:
            return log_odds(outputs.flatten(0, 1)).view_as(outputs).numpy()
        found = outputs.numpy()
        found = found[..., 1::2] - found[..., ::2] if classes == 2 else found
        return found[..., 0] if found.shape[2] == 1 else found


def _indices(values: Sequence[int], device: torch.device) -> Tensor:
    return to_device(np.array(values, np.int64), device)
