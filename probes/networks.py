"""The networks that probes train: plain `nn.Sequential`s of linear layers and ReLUs."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn


def feed_forward(sizes: Sequence[int], seed: int = 0) -> nn.Sequential:
    """Map [..., sizes[0]] to [..., sizes[-1]]. Two sizes give a linear probe, more an MLP."""
    generator = torch.Generator().manual_seed(seed)
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes):
        layers += [_linear(inputs, outputs, inputs**-0.5, generator), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def projection(dim: int, rank: int = 64, seed: int = 0) -> nn.Sequential:
    """The matrix B of Hewitt and Manning (2019): [..., dim] to [..., rank], with no bias."""
    return nn.Sequential(_linear(dim, rank, 0.05, torch.Generator().manual_seed(seed), bias=False))


def fixed_readout(class_vectors: Tensor) -> nn.Linear:
    """An untrained layer that scores its input against `class_vectors` [classes, dim]."""
    classes, dim = class_vectors.shape
    layer = nn.Linear(dim, classes, bias=False, device="meta")
    layer.weight = nn.Parameter(class_vectors, requires_grad=False)
    return layer


def _linear(
    inputs: int, outputs: int, bound: float, generator: torch.Generator, bias: bool = True
) -> nn.Module:
    layer = nn.utils.skip_init(nn.Linear, inputs, outputs, bias=bias)
    for parameter in layer.parameters():
        nn.init.uniform_(parameter, -bound, bound, generator=generator)
    return layer
