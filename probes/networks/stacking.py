"""Running several networks of one shape as batched matrix products."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from probes.networks.products import batched_product, is_plain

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
