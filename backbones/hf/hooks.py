"""Hooks: what they find in a module's call, how they edit it, and how they end a pass."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple

import transformers
from torch import Tensor, nn

from lightprobe_core.errors import UserError


class EndOfPass(Exception):
    """Raised by a hook once it has all that it needs, so that nothing above it runs."""


class HookPoint(NamedTuple):
    """The input or the output of a module, on one of the calls that a forward pass makes to it."""

    module: str
    is_input: bool = False
    call: int = 0
    calls: int = 1
    columns: slice | None = None
    """At a site, the range of each token's numbers that is changed."""


@contextmanager
def editing_at(
    model: nn.Module,
    point: HookPoint,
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
            return _change_columns(state, point, point.columns, change)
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


def state_given(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A module takes its state first, or by name. None if it is given neither."""
    return args[0] if args else kwargs.get("hidden_states")


def state_in(output: Any) -> Any:
    """A module gives its state alone, or first among other things."""
    return output[0] if isinstance(output, tuple | list) and output else output


def with_state(output: Any, state: Tensor) -> Any:
    return type(output)([state, *output[1:]]) if isinstance(output, tuple | list) else state


def cache_among(values: Iterable[Any]) -> Any:
    """Of a call's arguments or outputs. Its name differs between models and versions."""
    return next((value for value in values if isinstance(value, transformers.Cache)), None)


def cached_tokens(cache: Any) -> int | None:
    """How many earlier passes have put in it. None if some have, but it only holds a recurrent
    state, which does not count them."""
    layers = [] if cache is None else cache.layers
    if counting := [layer for layer in layers if hasattr(layer, "get_seq_length")]:
        return next(filter(None, (int(layer.get_seq_length()) for layer in counting)), 0)
    return None if layers and cache.has_previous_state() else 0


def _change_columns(
    state: Tensor, point: HookPoint, columns: slice, change: Callable[[Tensor], Tensor]
) -> Tensor:
    if state.ndim < 3:
        raise UserError(
            f"backbone.site: {point.module} cannot be edited, because it takes the tokens of all "
            "the texts in one row."
        )
    changed = state.flatten(2).clone()
    changed[..., columns] = change(state.flatten(2)[..., columns])
    return changed.view_as(state)
