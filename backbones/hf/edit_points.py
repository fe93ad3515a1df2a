"""Where in a model each layer can be changed. A trial finds out, and no table of names."""

import copy
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from backbones.hf.architectures import Architecture
from backbones.hf.hooks import state_given, state_in, with_state
from backbones.hf.sites import RESIDUAL, Site, find_site
from backbones.hf.states import StateReader
from lightprobe.core.errors import UserError

TRIAL_SHAPE = (2, 5)


class Point(NamedTuple):
    """The input or the output of a module, on one of the calls that a forward pass makes to it."""

    module: str
    is_input: bool = False
    call: int = 0
    calls: int = 1
    columns: tuple[int, int] | None = None
    """At a site, the range of each token's numbers that is changed."""


@dataclass(frozen=True)
class Layout:
    points: list[Point | None]
    """By layer. None where no module handles the tensor that a probe reads."""
    blocks: list[str]
    """Block n turns layer n into layer n + 1. Empty if the model is not seen to be built so."""
    model_type: str
    is_within_blocks: bool = False
    """Whether a layer's point lies in the block that makes the layer, as a site does."""

    def blocks_under(self, layer: int) -> int:
        """How many blocks an edit of this layer leaves as they were."""
        return max(layer - self.is_within_blocks, 0)

    def point(self, layer: int) -> Point:
        if (point := self.points[layer]) is None:
            raise UserError(
                f"Layer {layer} of a {self.model_type} model cannot be edited: in a trial, none of "
                "its modules handed on the vectors that a probe reads there."
            )
        return point


@contextmanager
def editing(
    model: nn.Module,
    point: Point,
    change: Callable[[Tensor], Tensor],
    holds_here: Callable[[], bool] = lambda: True,
) -> Iterator[None]:
    """Within this, the model runs on with `change` of its states [batch, tokens, dim] there.

    `holds_here` says whether the calling thread is to be edited.
    """
    module = model.get_submodule(point.module)
    calls: dict[threading.Thread, Iterator[int]] = defaultdict(count)

    def edited(state: Tensor) -> Tensor:
        if point.columns:
            return _change_columns(state, point, slice(*point.columns), change)
        is_the_call = next(calls[threading.current_thread()]) % point.calls == point.call
        return change(state) if is_the_call else state

    # torch gives no `kwargs` to a hook that another thread is just adding or removing.
    def on_input(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None) -> Any:
        if kwargs is None or not holds_here():
            return None
        if args:
            return (edited(args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": edited(kwargs["hidden_states"])}

    def on_output(_: nn.Module, args: object, output: Any) -> Any:
        return with_state(output, edited(state_in(output))) if holds_here() else None

    # It goes first, so that hooks which only watch, as `output_hidden_states` has, see the edit.
    if point.is_input:
        handle = module.register_forward_pre_hook(on_input, with_kwargs=True, prepend=True)
    else:
        handle = module.register_forward_hook(on_output, prepend=True)
    with handle:
        yield


def _change_columns(
    state: Tensor, point: Point, columns: slice, change: Callable[[Tensor], Tensor]
) -> Tensor:
    if state.ndim < 3:
        raise UserError(
            f"backbone.site: {point.module} cannot be edited, because it takes the tokens of all "
            "the texts in one row."
        )
    changed = state.flatten(2).clone()
    changed[..., columns] = change(state.flatten(2)[..., columns])
    return changed.view_as(state)


@torch.no_grad()
def find_layout(model: Any, architecture: Architecture) -> Layout:
    """Run a model, with or without its head, and see which modules hold what a probe reads."""
    encoder, layers = architecture.encoder(model), range(len(architecture.widths))
    ids = torch.arange(TRIAL_SHAPE[0] * TRIAL_SHAPE[1], device=model.device).view(TRIAL_SHAPE)
    read = StateReader(encoder, architecture)(ids, torch.ones_like(ids), layers)
    seen = _watch(model, encoder, ids)

    def holds(point: Point, layer: int) -> bool:
        return point in seen and torch.equal(seen[point].to(read[layer].device), read[layer])

    def is_stack(names: list[str]) -> bool:
        # Stricter than `StateReader.blocks`: a list of attention modules takes the same inputs,
        # but the stream goes round them.
        hands_on = len(names) == 1 or holds(Point(names[0]), 1)
        return hands_on and all(holds(Point(name, True), n) for n, name in enumerate(names))

    blocks = next(filter(is_stack, architecture.stacks(model)), [])
    inside = tuple(f"{name}." for name in blocks)
    outputs = [point for point in seen if not (point.is_input or point.module.startswith(inside))]

    def point_of(layer: int) -> Point | None:
        around = [Point(name) for name in blocks[max(layer - 1, 0) : layer]]
        around += [Point(name, is_input=True) for name in blocks[layer : layer + 1]]
        # The first module to give the tensor made it, so all that follows has it from there.
        return next((point for point in [*around, *outputs] if holds(point, layer)), None)

    return Layout([*map(point_of, layers)], blocks, model.config.model_type)


def _watch(model: Any, encoder: nn.Module, ids: Tensor) -> dict[Point, Tensor]:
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
    return {Point(name, side, call, calls[name, side]): x for name, side, call, x in events}


def site_point(model: Any, site: Site, layer: int, head: int | None) -> Point:
    """`model` may have its language-model head."""
    tap, columns = site.taps[layer], site.columns(layer, head)
    module = Architecture(model.config).encoder(model).get_submodule(tap.module)
    path = next(name for name, own in model.named_modules() if own is module)
    return Point(path, tap.is_input, columns=(columns.start, columns.stop))


def at_site(layout: Layout, model: Any, site: Site, head: int | None) -> Layout:
    """The layout of a model's residual stream, with the points of a site in place of its own."""
    layers = range(site.top + 1)
    points = [site_point(model, site, n, head) if n in site.taps else None for n in layers]
    return replace(layout, points=points, is_within_blocks=True)


def site_of(model: Any, name: str) -> Site | None:
    """In a model that the user holds. None for the residual stream."""
    if name == RESIDUAL:
        return None
    config = copy.deepcopy(model.config)
    return find_site(lambda _: type(model)(config), Architecture(config), name)
