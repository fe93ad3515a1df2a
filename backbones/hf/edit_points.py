"""Where in a model each layer can be changed. A trial finds out, and no table of names."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from backbones.hf.architectures import Architecture
from backbones.hf.hooks import HookPoint, state_given, state_in
from backbones.hf.sites import Site
from backbones.hf.states import StateReader
from lightprobe_core.errors import UserError

TRIAL_SHAPE = (2, 5)


@dataclass(frozen=True)
class EditPoints:
    points: list[HookPoint | None]
    """By layer. None where no module handles the tensor that a probe reads."""
    blocks: list[str]
    """Block n turns layer n into layer n + 1. Empty if the model is not seen to be built so."""
    model_type: str
    is_within_blocks: bool = False
    """Whether a layer's point lies in the block that makes the layer, as a site does."""

    def blocks_under(self, layer: int) -> int:
        """How many blocks an edit of this layer leaves as they were."""
        return max(layer - self.is_within_blocks, 0)

    def point(self, layer: int) -> HookPoint:
        if (point := self.points[layer]) is None:
            raise UserError(
                f"Layer {layer} of a {self.model_type} model cannot be edited: in a trial, none of "
                "its modules handed on the vectors that a probe reads there."
            )
        return point


@torch.no_grad()
def find_edit_points(
    model: Any, architecture: Architecture, site: Site | None = None
) -> EditPoints:
    """Run a model, with or without its head, and see which modules hold what a probe reads."""
    encoder, layers = architecture.encoder(model), range(len(architecture.widths))
    ids = torch.arange(TRIAL_SHAPE[0] * TRIAL_SHAPE[1], device=model.device).view(TRIAL_SHAPE)
    probed = StateReader(encoder, architecture)(ids, torch.ones_like(ids), layers)
    seen = _states_seen(model, encoder, ids)

    def holds(point: HookPoint, layer: int) -> bool:
        return point in seen and torch.equal(seen[point].to(probed[layer].device), probed[layer])

    def is_stack(names: list[str]) -> bool:
        # Stricter than `StateReader.blocks`: a list of attention modules takes the same inputs,
        # but the stream goes round them.
        hands_on = len(names) == 1 or holds(HookPoint(names[0]), 1)
        return hands_on and all(holds(HookPoint(name, True), n) for n, name in enumerate(names))

    blocks = next(filter(is_stack, architecture.stacks(model)), [])
    if site:
        points = [site.point(model, layer) if layer in site.modules else None for layer in layers]
        return EditPoints(points, blocks, model.config.model_type, is_within_blocks=True)
    inside = tuple(f"{name}." for name in blocks)
    outputs = [point for point in seen if not (point.is_input or point.module.startswith(inside))]

    def point_of(layer: int) -> HookPoint | None:
        around = [HookPoint(name) for name in blocks[max(layer - 1, 0) : layer]]
        around += [HookPoint(name, is_input=True) for name in blocks[layer : layer + 1]]
        # The first module to give the tensor made it, so all that follows has it from there.
        return next((point for point in [*around, *outputs] if holds(point, layer)), None)

    return EditPoints([*map(point_of, layers)], blocks, model.config.model_type)


def _states_seen(model: Any, encoder: nn.Module, ids: Tensor) -> dict[HookPoint, Tensor]:
    """Each state that goes into or out of a part of the encoder, in the order of time."""
    events: list[tuple[str, bool, int, Tensor]] = []
    calls: dict[tuple[str, bool], int] = {}

    def note(name: str, is_input: bool, state: object) -> None:
        call = calls[name, is_input] = calls.get((name, is_input), 0) + 1
        # Some models pad their input further, and some go on to change a state in place.
        if isinstance(state, Tensor) and state.ndim == 3 and len(state) == len(ids):
            events.append((name, is_input, call - 1, state[:, : ids.shape[1]].clone()))

    def on_input(name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        note(name, True, state_given(args, kwargs))

    def on_output(name: str, _: nn.Module, args: object, output: Any) -> None:
        note(name, False, state_in(output))

    parts = set(encoder.modules())
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if module in parts:
                before = partial(on_input, name)
                hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(partial(on_output, name)))
        model(input_ids=ids, attention_mask=torch.ones_like(ids), return_dict=True)
    return {
        HookPoint(name, side, call, calls[name, side]): state for name, side, call, state in events
    }
