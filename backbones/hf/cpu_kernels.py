"""Faster float32 kernels for a frozen model on a CPU, with the same results up to rounding."""

import math
import platform
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from backbones.hf.architectures import TANH_GELUS, is_transposed

CACHED_NUMBERS = 2**17
"""So many stay in a core's cache from one operation to the next."""
GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


def use_fast_cpu_kernels(model: nn.Module) -> None:
    """Replace the `forward` of slow modules. Weights stay in place for code that reads them."""
    # torch's default matrix product is MKL's, which runs at half oneDNN's rate on AMD processors.
    onednn = (
        platform.machine() in ("x86_64", "AMD64")
        and torch.backends.mkldnn.is_available()
        and torch.backends.mkldnn.enabled
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    )
    for module in model.modules():
        if type(module).__name__ in TANH_GELUS:
            module.forward = _tanh_gelu
        elif onednn and (weight := _linear_weight(module)) is not None:
            if not weight.is_contiguous():  # oneDNN reads a transposed weight at half the rate.
                weight = weight.detach().contiguous()
                module.get_parameter("weight").data = weight.T
            module.forward = partial(_onednn_linear, weight, module.bias)


def _tanh_gelu(inputs: Tensor) -> Tensor:
    """As x sigmoid(2u) for x (1 + tanh u) / 2, since torch's tanh is several times slower."""
    if inputs.dtype != torch.float32 or inputs.requires_grad:
        return nn.functional.gelu(inputs, approximate="tanh")
    outputs, size = inputs.new_empty(inputs.shape), CACHED_NUMBERS * torch.get_num_threads()
    slope = inputs.new_tensor(GELU_SLOPE)
    for part, out in zip(inputs.reshape(-1).split(size), outputs.view(-1).split(size), strict=True):
        torch.addcmul(slope, part, part, value=0.044715 * GELU_SLOPE, out=out)
        out.mul_(part).sigmoid_().mul_(part)
    return outputs


def _linear_weight(module: nn.Module) -> Tensor | None:
    """[out, in], if the module is a plain float32 linear layer. Subclasses may do anything."""
    if type(module) is nn.Linear:
        weight: Tensor = module.weight
    elif is_transposed(module):
        weight = module.get_parameter("weight").T
    else:
        return None
    return weight if weight.dtype == torch.float32 else None


def _onednn_linear(weight: Tensor, bias: Any, inputs: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
