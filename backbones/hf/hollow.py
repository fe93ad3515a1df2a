"""Running a model that has no weights, to see the shapes of what its modules give."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from backbones.errors import cause_of
from lightprobe.core.errors import UserError

TRIAL_SHAPE = (2, 11)
"""No model has 11 heads, which could be taken for tokens."""


@torch.no_grad()
def outputs_in_trial(model: nn.Module, paths: Sequence[str]) -> dict[str, list[object]]:
    """What these modules give on each call, in the order in which they first return.

    `model` is on the meta device, where it could not run code that looks at values. It is used up.
    """
    for module in model.eval().modules():
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            setattr(module, name, nn.Parameter(_zeros_like(weight), requires_grad=False))
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            setattr(module, name, _zeros_like(buffer))
    calls: dict[str, list[object]] = {}

    def record(path: str, _: nn.Module, args: object, output: object) -> None:
        calls.setdefault(path, []).append(output)

    for path in dict.fromkeys(paths):
        model.get_submodule(path).register_forward_hook(partial(record, path))
    ids = torch.ones(TRIAL_SHAPE, dtype=torch.long)
    try:
        with _NoProducts():
            model(input_ids=ids, attention_mask=ids)
    except Exception as error:  # A model may need its weights in any way.
        raise UserError(
            f"backbone.site: a trial of this model's modules failed: {cause_of(error)}"
        ) from error
    return calls


def _zeros_like(tensor: Tensor) -> Tensor:
    """It takes the memory of one number."""
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return torch.zeros((), dtype=dtype).expand(tensor.shape)


class _NoProducts(TorchFunctionMode):
    """A product would spell its weights out in memory."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if function is nn.functional.linear and len(args) > 1:
            return args[0].new_zeros(*args[0].shape[:-1], len(args[1]))
        if function is torch.addmm and len(args) == 3:
            return args[1].new_zeros(len(args[1]), args[2].shape[1])
        if function is getattr(torch, "_grouped_mm", None):  # The experts of a mixture.
            return args[0].new_zeros(len(args[0]), args[1].shape[-1])
        return function(*args, **kwargs or {})
