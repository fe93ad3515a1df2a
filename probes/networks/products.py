"""Matrix products by the faster of torch's two CPU libraries.

torch multiplies float32 with MKL, which on AMD processors runs at half the rate of oneDNN.
"""

from typing import Any

import torch
from torch import Tensor, nn

PREFERS_ONEDNN = (
    "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    and torch.backends.mkldnn.is_available()
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
# In multiplications. Below this, the call costs more than it saves.
MIN_ONEDNN_SIZE = 3_000_000


def is_plain(module: nn.Module, *kinds: type) -> bool:
    """Whether a shortcut may stand in for calling it. A subclass or a hook may do anything."""
    return type(module) in kinds and not (
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or "forward" in vars(module)
        or nn.modules.module._has_any_global_hook()
    )


def run_network(network: Any, inputs: Tensor) -> Tensor:
    """`network(inputs)`, for inputs [words, dim]."""
    if is_plain(network, nn.Sequential):
        for layer in network:
            inputs = run_network(layer, inputs)
        return inputs
    if is_plain(network, nn.Linear) and _suits_onednn(inputs, network.weight):
        outputs = _Product.apply(inputs, network.weight)
        return outputs if network.bias is None else outputs + network.bias
    return network(inputs)


def batched_product(left: Tensor, right: Tensor) -> Tensor:
    """[groups, m, dim] and [groups, n, dim] to [groups, m, n]."""
    if _suits_onednn(left[0], right[0]):
        return _Product.apply(left, right)
    return torch.bmm(left, right.mT)


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    return (
        PREFERS_ONEDNN
        and bool(torch.backends.mkldnn.enabled)
        and left.is_cpu
        and left.dtype == right.dtype == torch.float32
        and left.ndim == 2
        and len(left) * right.numel() >= MIN_ONEDNN_SIZE
        and not torch.is_autocast_enabled("cpu")
    )


def _multiply(left: Tensor, right: Tensor) -> Tensor:
    if left.ndim == 3:
        return torch.stack([*map(_multiply, left, right)])
    return torch.ops.mkldnn._linear_pointwise(left.contiguous(), right, None, "none", [], "")


class _Product(torch.autograd.Function):
    """`left @ right.mT`. torch has no gradient for oneDNN's product."""

    @staticmethod
    def forward(context: Any, left: Tensor, right: Tensor) -> Tensor:
        context.save_for_backward(left, right)
        return _multiply(left, right)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        left, right = context.saved_tensors
        wants_left, wants_right = context.needs_input_grad
        return (
            _multiply(gradient, right.mT) if wants_left else None,
            _multiply(gradient.mT, left.mT) if wants_right else None,
        )
