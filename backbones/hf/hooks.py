"""What a hook finds among a module's arguments and outputs, and how it ends a forward pass."""

from typing import Any

from torch import Tensor


class EndOfPass(Exception):
    """Raised by a hook once it has all that it needs, so that nothing above it runs."""


def state_given(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A module takes its state first, or by name. None if it is given neither."""
    return args[0] if args else kwargs.get("hidden_states")


def state_in(output: Any) -> Any:
    """A module gives its state alone, or first among other things."""
    return output[0] if isinstance(output, tuple | list) and output else output


def with_state(output: Any, state: Tensor) -> Any:
    return type(output)([state, *output[1:]]) if isinstance(output, tuple | list) else state
