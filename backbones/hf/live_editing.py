"""Editing a layer of a model that the user holds and calls, also while it generates."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from backbones.base import MODEL_LOCK
from backbones.hf.architectures import Architecture
from backbones.hf.edit_points import EditPoints, find_edit_points
from backbones.hf.hooks import HookPoint, cache_among, cached_tokens, editing_at
from backbones.hf.in_memory import copy_sharing_weights
from backbones.hf.open_blocks import open_block
from backbones.hf.sites import Site, site_of
from backbones.hf.tokenizer import ids_named_by
from lightprobe_core.errors import UserError


@contextmanager
def editing_live(
    model: Any,
    layer: int,
    change: Callable[[Tensor], Tensor],
    site: Site | None = None,
    spares_first_token: bool = False,
) -> Iterator[None]:
    """Within this, `change` maps a layer's states [batch, tokens, dim], but for a start token's.

    With `spares_first_token`, whatever token opens a text counts as one, as a chat's does.
    """
    architecture = _editable(model)
    starts = _StartTokens(model, architecture, spares_first_token)

    def change_the_rest(states: Tensor) -> Tensor:
        return torch.where(starts.among(states)[..., None], states, change(states))

    with open_block(model, "edit") as edit:
        with MODEL_LOCK:
            point = site.point(model, layer) if site else _find_points(model).point(layer)
            add = edit.hooks.enter_context
            # The user may call the model, or only the part of it under its head.
            for part in dict.fromkeys([model, architecture.encoder(model)]):
                add(part.register_forward_pre_hook(starts.enter, with_kwargs=True))
                add(part.register_forward_hook(starts.leave, always_call=True))
            add(editing_at(model, point, change_the_rest, edit.holds_here))
        yield


@contextmanager
def editing_stream(model: Any, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Within this, `change` maps every token's state at every layer, and all that a block adds.

    `change` must be a linear projection. What the MLP adds is then changed with the block's output.
    """
    _editable(model)
    with open_block(model, "edit") as edit:
        with MODEL_LOCK:
            for point in _stream_points(model):
                edit.hooks.enter_context(editing_at(model, point, change, edit.holds_here))
        yield


def _editable(model: Any) -> Architecture:
    if (architecture := Architecture(model.config)).objective not in ("causal", "masked"):
        raise UserError(f"Only a causal or masked model can be edited, not {type(model).__name__}.")
    return architecture


def _stream_points(model: Any) -> list[HookPoint]:
    found = _find_points(model)
    points = [found.point(layer) for layer in range(len(found.points))]
    points += map(HookPoint, found.blocks[-1:])  # The final norm reads it.
    with suppress(UserError):  # A block without attention adds to the stream only once.
        if attention := site_of(model, "attention", None):
            points += [attention.point(model, layer) for layer in attention.modules]
    return points


def _find_points(model: Any) -> EditPoints:
    """On a copy that shares the weights, since transformers would leave hooks of its own behind."""
    copy = copy_sharing_weights(model)
    return find_edit_points(copy, Architecture(copy.config))


class _StartTokens(threading.local):
    """Tells, from the arguments of this thread's call, which positions hold a start token."""

    def __init__(self, model: Any, architecture: Architecture, is_any_token: bool) -> None:
        # A masked model's first token is always special, and its config does not name it.
        self.is_any_token = is_any_token or not architecture.is_causal
        configs = (architecture.text_config, getattr(model, "generation_config", None))
        self.ids = sorted(ids_named_by(configs, "bos_token_id", "eos_token_id"))
        self.model = model
        self.calls: list[dict[str, Any]] = []

    def enter(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None
    ) -> None:
        names = inspect.signature(module.forward).parameters
        call = dict(zip(names, args, strict=False)) | (kwargs or {})
        # The pass will add to its cache, so what that holds is noted now.
        self.calls.append(call | {"continues": cached_tokens(cache_among(call.values())) != 0})

    def leave(self, *_: object) -> None:
        del self.calls[-1:]

    def among(self, states: Tensor) -> Tensor:
        """[batch, tokens], for states [batch, tokens, dim]."""
        found = torch.zeros(states.shape[:2], dtype=torch.bool, device=states.device)
        mask, positions = map(self._given, ("attention_mask", "position_ids"))
        if (is_start := self._are_start_tokens()) is None:
            return found
        length = is_start.shape[1]
        if mask is not None:  # With a cache, it covers the earlier tokens too.
            is_first = (mask.long().cumsum(1) <= 1)[:, -length:]
        elif self.calls[0]["continues"]:
            return found
        else:
            is_first = (torch.arange(length) if positions is None else positions) == 0
        found[:, :length] = is_first.to(is_start.device) & (is_start | self.is_any_token)
        return found

    def _are_start_tokens(self) -> Tensor | None:
        """[batch, tokens], by the call's ids or else its embeddings, wherever they stand."""
        if (ids := self._given("input_ids")) is not None:
            return torch.isin(ids, ids.new_tensor(self.ids))
        if (embeddings := self._given("inputs_embeds", dimensions=3)) is None:
            return None
        table = self.model.get_input_embeddings()
        known = [id_ for id_ in self.ids if 0 <= id_ < table.num_embeddings]
        # Its `forward` is called directly, since a call of the module would set off the edit.
        starts = table.forward(torch.tensor(known, dtype=torch.long, device=embeddings.device))
        return torch.isclose(embeddings[:, :, None], starts.to(embeddings)).all(-1).any(-1)

    def _given(self, name: str, dimensions: int = 2) -> Tensor | None:
        values = (call.get(name) for call in self.calls)
        tensors = (value for value in values if isinstance(value, Tensor))
        return next((tensor for tensor in tensors if tensor.ndim == dimensions), None)
