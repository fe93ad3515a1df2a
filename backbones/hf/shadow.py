"""A copy of a user's model that takes no memory, on which modes, settings and hooks are ours."""

import copy
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any

import transformers
from torch import nn


def shadow_of(model: nn.Module) -> Any:
    """A copy for evaluation that shares the weights."""
    return copy.deepcopy(model, dict(_not_copied(model))).eval()


def _not_copied(model: nn.Module) -> Iterator[tuple[int, object]]:
    """By id, what stands for it in a copy: weights, and whatever the user has hung on a module."""
    copied = (nn.Module, transformers.PreTrainedConfig, dict, set, list, partial)
    for module in model.modules():
        values = vars(module).values()
        for value in chain(values, *(own.values() for own in values if isinstance(own, dict))):
            if type(value) is nn.Parameter:
                yield id(value), nn.Parameter(value.detach(), requires_grad=False)
            elif not (isinstance(value, copied) and _belongs(value, module)):
                yield id(value), value


def _belongs(value: object, module: nn.Module) -> bool:
    """A partial does if it stands for a method, as accelerate's `forward` does. A hook does not."""
    return not isinstance(value, partial) or value is vars(module).get("forward")
