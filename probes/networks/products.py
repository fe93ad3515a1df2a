"""Fast ways to run networks: several as one batched product, and many pairs of few words.

Each product goes to the faster of torch's two CPU libraries. torch multiplies float32 with MKL,
which on AMD processors runs at half the rate of oneDNN.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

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


# Past this size a product keeps the device busy by itself, and stacking only copies weights.
MAX_STACKED_PARAMETERS = 1_000_000


def can_stack(networks: Sequence[Any]) -> bool:
    """Whether these are small `nn.Sequential`s of the same linear layers and ReLUs."""
    first = networks[0]
    return (
        all(is_plain(network, nn.Sequential) for network in networks)
        and type(first[0]) is nn.Linear
        and all(is_plain(layer, nn.Linear, nn.ReLU) for network in networks for layer in network)
        and all(repr(network) == repr(first) for network in networks)
        and sum(weight.numel() for weight in first.parameters()) <= MAX_STACKED_PARAMETERS
    )


def run_stacked(networks: Sequence[Any], features: Tensor, sources: Sequence[int]) -> Tensor:
    """Apply network i to `features[sources[i]]`, for networks that `can_stack`.

    features: [sources, words, dim]. Returns [networks, words, outputs].
    """
    first, *later = zip(*networks, strict=True)
    hidden = _first_layer(first, features, sources)
    for layers in later:
        hidden = _product(layers, hidden) if type(layers[0]) is nn.Linear else hidden.relu()
    return hidden


def _first_layer(layers: Sequence[nn.Linear], features: Tensor, sources: Sequence[int]) -> Tensor:
    # Neighbouring sources with equally many readers are one slice of `features`, so no vector is
    # copied. A full bank is a single such run, and it splits only as members leave.
    readers = [(source, len(list(group))) for source, group in groupby(sources)]
    runs = groupby(enumerate(readers), key=lambda item: (item[1][0] - item[0], item[1][1]))
    outputs, used = [], 0
    for (_, readers_each), run in runs:
        run_sources = [source for _, (source, _) in run]
        count = len(run_sources) * readers_each
        inputs = features[run_sources[0] : run_sources[-1] + 1]
        outputs.append(_product(layers[used : used + count], inputs))
        used += count
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _product(layers: Sequence[nn.Linear], inputs: Tensor) -> Tensor:
    """inputs: [groups, words, dim], each read by equally many layers. To [layers, words, out]."""
    groups, words, dim = inputs.shape
    weight = torch.stack([layer.weight for layer in layers]).view(groups, -1, dim)
    outputs = batched_product(weight, inputs)
    if layers[0].bias is not None:
        outputs = outputs + torch.stack([layer.bias for layer in layers]).view(groups, -1, 1)
    return outputs.view(len(layers), -1, words).mT


def run_on_pairs(network: Any, vectors: Tensor, pairs: Tensor) -> Tensor:
    """The outputs for each pair's two vectors, joined. vectors: [words, dim]. pairs: [n, 2]."""
    layers = list(network) if is_plain(network, nn.Sequential) else [network]
    first = layers[0]
    if not is_plain(first, nn.Linear) or len(vectors) >= len(pairs):
        return run_network(network, vectors[pairs].flatten(1))
    # A linear layer acts on each half alone, so it runs once per word instead of once per pair.
    left, right = first.weight.chunk(2, dim=1)
    hidden = functional.linear(vectors, left, first.bias).index_select(0, pairs[:, 0])
    hidden += functional.linear(vectors, right).index_select(0, pairs[:, 1])
    return run_network(nn.Sequential(*layers[1:]), hidden)
