"""Editing a layer of a model that the user holds and calls, also while it generates."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from backbones.hf.architectures import Architecture
from backbones.hf.edit_points import Point, editing, find_layout
from backbones.hf.shadow import shadow_of
from backbones.hf.site_edits import site_point
from backbones.hf.sites import Site
from lightprobe.core.errors import UserError


@contextmanager
def editing_live(
    model: Any,
    layer: int,
    change: Callable[[Tensor], Tensor],
    site: Site | None = None,
    head: int | None = None,
) -> Iterator[None]:
    """Within this, `change` maps a layer's states [batch, tokens, dim], but for a start token's."""
    architecture = Architecture(model.config)
    if architecture.objective not in ("causal", "masked"):
        raise UserError(f"Only a causal or masked model can be edited, not {type(model).__name__}.")
    point = site_point(model, site, layer, head) if site else _find_point(model, layer)
    starts = _StartTokens(model, architecture)

    def change_the_rest(states: Tensor) -> Tensor:
        return torch.where(starts.among(states)[..., None], states, change(states))

    with ExitStack() as hooks:
        # What was compiled before would run on without the hooks, in silence.
        hooks.enter_context(torch.compiler.set_stance("force_eager"))
        # The user may call the model, or only the part of it under its head.
        for part in dict.fromkeys([model, architecture.encoder(model)]):
            hooks.enter_context(part.register_forward_pre_hook(starts.enter, with_kwargs=True))
            hooks.enter_context(part.register_forward_hook(starts.leave, always_call=True))
        hooks.enter_context(editing(model, point, change_the_rest))
        yield


def _find_point(model: Any, layer: int) -> Point:
    """On a copy that shares the weights, since transformers would leave hooks of its own behind."""
    twin = shadow_of(model)
    return find_layout(twin, Architecture(twin.config)).point(layer)


class _StartTokens:
    """Tells, from the arguments of the call in progress, which positions hold a start token."""

    def __init__(self, model: Any, architecture: Architecture) -> None:
        # A masked model's first token is always special, and its config does not name it.
        self.is_causal = architecture.objective == "causal"
        configs = (architecture.text_config, getattr(model, "generation_config", None))
        named = [getattr(own, f"{end}_token_id", None) for own in configs for end in ("bos", "eos")]
        self.ids = [id_ for own in named for id_ in (own if isinstance(own, list) else [own])]
        self.calls: list[dict[str, Any]] = []

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        names = inspect.signature(module.forward).parameters
        self.calls.append(dict(zip(names, args, strict=False)) | kwargs)

    def leave(self, *_: object) -> None:
        del self.calls[-1:]

    def among(self, states: Tensor) -> Tensor:
        """[batch, tokens], for states [batch, tokens, dim]."""
        found = torch.zeros(states.shape[:2], dtype=torch.bool, device=states.device)
        ids, mask, positions = map(self._given, ("input_ids", "attention_mask", "position_ids"))
        if ids is None:  # Of embeddings, nothing tells which is a start token's.
            return found
        if mask is not None:  # With a cache, it covers the earlier tokens too.
            is_first = (mask.long().cumsum(1) <= 1)[:, -ids.shape[1] :]
        else:
            is_first = (torch.arange(ids.shape[1]) if positions is None else positions) == 0
        is_start = torch.isin(ids, ids.new_tensor([id_ for id_ in self.ids if id_ is not None]))
        found[:, : ids.shape[1]] = is_first.to(ids.device) & (is_start | (not self.is_causal))
        return found

    def _given(self, name: str) -> Tensor | None:
        values = (call.get(name) for call in self.calls)
        return next((own for own in values if isinstance(own, Tensor) and own.ndim == 2), None)
