"""One forward pass that returns the wanted layers or sites, and goes no deeper than it must."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from backbones.hf.architectures import Architecture
from backbones.hf.hooks import EndOfPass, state_given
from backbones.hf.sites import Site, by_token
from lightprobe_core.errors import UserError


class StateReader:
    """Reads layers as transformers numbers them in `hidden_states`."""

    def __init__(self, model: Any, architecture: Architecture) -> None:
        self.model = model
        self.architecture = architecture

    @torch.no_grad()
    def __call__(
        self, ids: Tensor, mask: Tensor, layers: Sequence[int], **inputs: Tensor
    ) -> dict[int, Tensor]:
        """From ids [batch, tokens] and their mask to [batch, tokens, dim] for each layer."""
        states: Sequence[Tensor]
        if max(layers) < len(self.architecture.widths) - 1 and self.blocks:
            states = self._block_inputs(self.blocks[: max(layers) + 1], ids, mask, **inputs)
        else:
            states = self._all_states(ids, mask, **inputs)
        return {layer: states[layer] for layer in layers}

    @cached_property
    @torch.no_grad()
    def blocks(self) -> list[nn.Module]:
        """The model's blocks, if a trial shows that the input of the nth is layer n."""
        expected = self._all_states(*self._trial)[:-1]
        for stack in self._stacks():
            found = self._block_inputs(stack, *self._trial)
            if len(found) == len(expected) and all(map(_same, found, expected)):
                return stack
        return []

    @torch.no_grad()
    def begins_after_a_block(self) -> bool:
        """Whether layer 0 is the output of the first block, where it should be the input."""
        first = self._all_states(*self._trial)[0]
        found = (self._block_inputs(stack[:2], *self._trial) for stack in self._stacks())
        return any([_same(state, first) for state in two] == [False, True] for two in found)

    @property
    def _trial(self) -> tuple[Tensor, Tensor]:
        ids = torch.arange(8, device=self.model.device).view(2, 4)
        return ids, torch.ones_like(ids)

    def _stacks(self) -> Iterator[list[nn.Module]]:
        for paths in self.architecture.stacks(self.model):
            yield [self.model.get_submodule(path) for path in paths]

    def _all_states(self, ids: Tensor, mask: Tensor, **inputs: Tensor) -> Sequence[Tensor]:
        states = self._forward(ids, mask, output_hidden_states=True, **inputs).hidden_states
        is_as_listed = self.architecture.conventions.layers_as_listed
        if self.architecture.quirks.may_omit_embeddings and not is_as_listed:
            embeddings = self.model.get_input_embeddings()(ids)
            if not _same(embeddings, states[0]):  # Then the last block is there twice.
                states = [embeddings, *states[:-2], states[-1]]
        if kept := self.architecture.quirks.states:
            states = [states[index] for index in kept]
        # Some models pad their input further, which does no harm.
        states = [state[:, : ids.shape[1]] for state in states]
        if [state.shape for state in states] != [(*ids.shape, w) for w in self.architecture.widths]:
            raise UserError(
                f"backbone.name: {self.model.config.model_type} models are not supported, because "
                "their layers do not each give one vector per token."
            )
        return states

    def _block_inputs(
        self, blocks: list[nn.Module], ids: Tensor, mask: Tensor, **inputs: Tensor
    ) -> list[Tensor]:
        """The input of each block. The last of them does not run, nor does anything above it."""
        states: list[Any] = []

        def record(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            states.append(state_given(args, kwargs))
            if len(states) == len(blocks):
                raise EndOfPass

        with ExitStack() as hooks, suppress(EndOfPass):
            for block in blocks:
                hooks.enter_context(block.register_forward_pre_hook(record, with_kwargs=True))
            self._forward(ids, mask, **inputs)
        return states

    def _forward(self, ids: Tensor, mask: Tensor, **options: bool | Tensor) -> Any:
        return self.model(input_ids=ids, attention_mask=mask, return_dict=True, **options)


class SiteReader(StateReader):
    """Reads a site in place of the residual stream."""

    def __init__(self, model: Any, architecture: Architecture, site: Site) -> None:
        super().__init__(model, architecture)
        self.site = site

    @torch.no_grad()
    def __call__(
        self, ids: Tensor, mask: Tensor, layers: Sequence[int], **inputs: Tensor
    ) -> dict[int, Tensor]:
        states: dict[int, Tensor] = {}
        wanted = {layer: self.site.modules[self.site.resolve_layer(layer)] for layer in layers}
        tokens_first = self.architecture.quirks.tokens_first

        def record(layer: int, _: nn.Module, args: object, *output: object) -> None:
            state = by_token(output[0] if output else args, ids.shape, tokens_first)
            if state is not None and state.shape[-1] == wanted[layer].width:
                # A copy, since the model may go on to change it in place.
                states[layer] = state[..., self.site.columns(layer)].clone()
            if len(states) == len(wanted):
                raise EndOfPass

        with ExitStack() as hooks, suppress(EndOfPass):
            for layer, (path, is_input, _) in wanted.items():
                module, hook = self.model.get_submodule(path), partial(record, layer)
                if is_input:
                    hooks.enter_context(module.register_forward_pre_hook(hook))
                else:
                    hooks.enter_context(module.register_forward_hook(hook))
            self._forward(ids, mask, **inputs)
        if missing := [wanted[layer].path for layer in wanted if layer not in states]:
            raise UserError(
                f"backbone.site: {missing[0]} did not handle one vector for each token."
            )
        return states


def _same(found: object, expected: Tensor) -> bool:
    return torch.is_tensor(found) and torch.equal(found.to(expected.device), expected)
