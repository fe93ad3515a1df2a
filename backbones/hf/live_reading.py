"""Reading the states of a model that the user holds and calls, also while it generates."""

import inspect
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from backbones.base import MODEL_LOCK
from backbones.hf.architectures import Architecture
from backbones.hf.edit_points import find_edit_points
from backbones.hf.hooks import HookPoint, cache_among, cached_tokens, state_given
from backbones.hf.in_memory import copy_sharing_weights
from backbones.hf.open_blocks import open_block
from backbones.hf.sites import Site, by_token
from backbones.hf.states import StateReader
from backbones.ranges import Integers
from lightprobe_core.errors import UserError

ONE_TOKEN_AT_A_TIME = (
    "A watch follows greedy or sampled decoding. It cannot follow beam search, assisted decoding "
    "or guidance."
)


class Step(NamedTuple):
    """The new tokens of one forward pass."""

    ids: Integers
    """[batch, tokens]"""
    is_token: NDArray[np.bool_]
    """[batch, tokens]: false where the attention mask shows padding."""
    states: Tensor
    """[batch, tokens, dim * layers], with the layers last, on the model's device."""
    continues: bool
    """Whether they follow the tokens of this thread's last step."""


class ReadingPoints(NamedTuple):
    points: list[HookPoint]
    needs_positions: bool
    """Whether left padding changes the states, unless the model is given `position_ids`."""


def find_reading_points(model: Any, layers: Sequence[int], site: Site | None) -> ReadingPoints:
    """By trials on a copy that shares the weights, which leave nothing behind in the model."""
    copy = copy_sharing_weights(model)
    architecture = Architecture(copy.config)
    found = find_edit_points(copy, architecture, site).points
    points = [point for layer in layers if (point := found[layer])]
    if len(points) < len(layers):
        raise UserError(
            f"This {copy.config.model_type} model cannot be watched: in a trial, none of its "
            "modules handed on the vectors that the probe reads."
        )
    ids = torch.tensor([[1, 2, 3, 0, 0], [0, 0, 1, 2, 3]], device=copy.device)
    read = StateReader(architecture.encoder(copy), architecture)
    right, left = read(ids, (ids > 0).long(), [1])[1].float()
    rounding = max(4 * torch.finfo(copy.dtype).eps, 1e-4)
    return ReadingPoints(points, bool((right[2] - left[4]).norm() > rounding * right[2].norm()))


@contextmanager
def reading_live(model: Any, where: ReadingPoints, read: Callable[[Step], None]) -> Iterator[None]:
    """Within this, `read` gets each forward pass, on the thread that made it."""
    with open_block(model, "watch") as block:
        add, caches = block.hooks.enter_context, weakref.WeakSet[Any]()
        block.hooks.callback(lambda: [vars(cache).pop("reorder_cache", None) for cache in caches])
        passes = _Passes(model, where, block.holds_here, caches, read)
        with MODEL_LOCK:
            # These come after any edit's hooks, so that the edited states are read.
            for index, point in enumerate(where.points):
                module = model.get_submodule(point.module)
                if point.is_input:
                    hook = partial(passes.note_input, index)
                    add(module.register_forward_pre_hook(hook, with_kwargs=True))
                else:
                    add(module.register_forward_hook(partial(passes.note_output, index)))
            for part in passes.parameters:
                add(part.register_forward_pre_hook(passes.enter, with_kwargs=True))
                add(part.register_forward_hook(passes.leave, always_call=True))
        yield


@dataclass
class _Pass:
    module: nn.Module
    ids: Integers
    is_token: NDArray[np.bool_]
    earlier: int
    """How many tokens of these texts have been read before."""
    known: int
    """How many of those come again in `ids`, as they do without a cache."""
    states: dict[int, list[Tensor | None]] = field(default_factory=dict)
    """By point, for each call of its module."""


class _Passes(threading.local):
    """Follows one thread's forward passes. Hooks also run in copies of the model, to no effect."""

    def __init__(
        self,
        model: Any,
        where: ReadingPoints,
        holds_here: Callable[[], bool],
        caches: weakref.WeakSet[Any],
        read: Callable[[Step], None],
    ) -> None:
        architecture = Architecture(model.config)
        self.model, self.where, self.holds_here, self.read = model, where, holds_here, read
        self.caches, self.tokens_first = caches, architecture.quirks.tokens_first
        # The user may call the model, or only the part of it under its head.
        parts = model, architecture.encoder(model)
        self.parameters = {part: [*inspect.signature(part.forward).parameters] for part in parts}
        self.open: _Pass | None = None
        self.rows = self.tokens = 0
        self.cache: Callable[[], object] = lambda: None
        self.uncached_ids: Integers | None = None

    def enter(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None
    ) -> None:
        is_inner = self.open is not None and module is not self.model
        if kwargs is None or is_inner or module not in self.parameters or not self.holds_here():
            return
        call = dict(zip(self.parameters[module], args, strict=False)) | kwargs
        if (ids := call.get("input_ids")) is None:
            raise UserError("A watch needs input_ids. Embeddings do not say which tokens to read.")
        ids, cache = ids.cpu().numpy(), cache_among(call.values())
        cached = 0 if cache is None else self._cached_tokens(cache, len(ids))
        is_token = _tokens_shown(call.get("attention_mask"), ids, cached)
        is_shifted = self.where.needs_positions and call.get("position_ids") is None
        if is_shifted and (is_token[:, 1:] > is_token[:, :-1]).any():
            raise UserError(
                "Left padding moves this model's positions, and with them its states. Pad on the "
                "right, or pass position_ids=(attention_mask.cumsum(1) - 1).clamp(min=0)."
            )
        last = self.uncached_ids
        is_repeat = cache is None and last is not None and np.array_equal(ids[:, :-1], last)
        known = self.tokens if is_repeat else 0
        self.open = _Pass(module, ids, is_token, cached or known, known)

    def note_input(
        self, index: int, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None
    ) -> None:
        self.note_output(index, _, args, state_given(args, kwargs or {}))

    def note_output(self, index: int, _: nn.Module, args: object, output: object) -> None:
        if self.open is None:
            return
        columns = self.where.points[index].columns
        state = by_token(output, self.open.ids.shape, self.tokens_first and bool(columns))
        if state is not None:  # It is copied, since the model may go on to change it in place.
            state = state.detach()[:, self.open.known :, columns or slice(None)].clone()
        self.open.states.setdefault(index, []).append(state)

    def leave(self, module: nn.Module, args: object, output: Any) -> None:
        done = self.open
        if done is None or done.module is not module:
            return
        self.open, self.cache, self.uncached_ids = None, lambda: None, None
        if output is None:  # The pass failed.
            return
        states = []
        for index, point in enumerate(self.where.points):
            calls = done.states.get(index, [])
            if len(calls) != point.calls or (state := calls[point.call]) is None:
                raise UserError(f"{point.module} did not handle one vector for each token.")
            states.append(state)
        new = slice(done.known, None)
        vectors = torch.stack([state.to(states[0].device) for state in states], -1).flatten(2)
        self.read(Step(done.ids[:, new], done.is_token[:, new], vectors, done.earlier > 0))
        self.rows, self.tokens = len(done.ids), done.earlier + vectors.shape[1]
        if (cache := cache_among(output.values() if isinstance(output, dict) else output)) is None:
            self.uncached_ids = done.ids.copy()
        else:
            self.cache = weakref.ref(cache)
            # Nothing in the next pass would show that the texts have changed places.
            cache.reorder_cache = _refuse_reordering
            self.caches.add(cache)

    def _cached_tokens(self, cache: Any, rows: int) -> int:
        is_followed = cache is self.cache() and rows == self.rows
        if (tokens := cached_tokens(cache)) is None:
            tokens = self.tokens if is_followed else -1
        if tokens and not (is_followed and tokens == self.tokens):
            raise UserError(
                "The cache does not hold just the tokens that this watch has read. Fill it inside "
                f"the same `with` block, with no other pass in between. {ONE_TOKEN_AT_A_TIME}"
            )
        return tokens


def _refuse_reordering(*_: object) -> NoReturn:
    raise UserError(ONE_TOKEN_AT_A_TIME)


def _tokens_shown(mask: Any, ids: Integers, cached: int) -> NDArray[np.bool_]:
    """[batch, tokens]: which of the new `ids` are not padding."""
    size = ids.shape[1]
    mask = next(iter(mask.values())) if isinstance(mask, dict) else mask
    if isinstance(mask, Tensor) and mask.ndim == 2 and mask.shape[1] == cached + size:
        return mask[:, cached:].bool().cpu().numpy()
    is_square = isinstance(mask, Tensor) and mask.ndim == 4
    if mask is None or (is_square and size == 1):
        return np.ones_like(ids, bool)
    if is_square and mask.shape[-1] >= cached + size:  # As `generate` makes for a static cache.
        sees_itself = mask[:, 0].diagonal(cached, 1, 2).cpu().expand(ids.shape)
        return (sees_itself if mask.dtype == torch.bool else sees_itself == 0).numpy()
    raise UserError(
        "A watch needs an attention mask [batch, tokens] that covers the cache and the new tokens, "
        "and a cache that is a transformers.Cache."
    )
