"""One forward pass that returns a site of the wanted layers, and ends with the last of them."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from backbones.hf.architectures import Architecture
from backbones.hf.hooks import EndOfPass
from backbones.hf.sites import Site, by_token
from backbones.hf.states import StateReader
from lightprobe.core.errors import UserError


class SiteReader(StateReader):
    """Reads a site in place of the residual stream. With `head`, only that one's part of it."""

    def __init__(
        self, model: Any, architecture: Architecture, site: Site, head: int | None = None
    ) -> None:
        super().__init__(model, architecture)
        self.site, self.head = site, head

    @torch.no_grad()
    def __call__(
        self, ids: Tensor, mask: Tensor, layers: Sequence[int], **inputs: Tensor
    ) -> dict[int, Tensor]:
        """From ids [batch, tokens] and their mask to [batch, tokens, dim] for each layer."""
        states: dict[int, Tensor] = {}
        wanted = {layer: self.site.taps[self.site.resolve_layer(layer)] for layer in layers}

        def record(layer: int, _: nn.Module, args: object, *output: object) -> None:
            state = by_token(output[0] if output else args, ids.shape, self.site.tokens_first)
            if state is not None and state.shape[-1] == wanted[layer].width:
                # A copy, since the model may go on to change it in place.
                states[layer] = state[..., self.site.columns(layer, self.head)].clone()
            if len(states) == len(wanted):
                raise EndOfPass

        with ExitStack() as hooks, suppress(EndOfPass):
            for layer, tap in wanted.items():
                module, hook = self.model.get_submodule(tap.module), partial(record, layer)
                if tap.is_input:
                    hooks.enter_context(module.register_forward_pre_hook(hook))
                else:
                    hooks.enter_context(module.register_forward_hook(hook))
            self._forward(ids, mask, **inputs)
        if missing := [tap.module for layer, tap in wanted.items() if layer not in states]:
            raise UserError(
                f"backbone.site: {missing[0]} did not handle one vector for each token."
            )
        return states
