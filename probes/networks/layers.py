"""The networks that probes train: plain `nn.Sequential`s."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn


class Noisy(nn.Module):
    """A layer with a generator of its own, so that it draws the same in any bank."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.seed = seed
        self._generators: dict[torch.device, torch.Generator] = {}

    def generator(self, device: torch.device) -> torch.Generator:
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self.seed)
        return self._generators[device]


class Dropout(Noisy):
    def __init__(self, share: float, seed: int) -> None:
        super().__init__(seed)
        self.share = share

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.training:
            return inputs
        draws = torch.empty_like(inputs).uniform_(generator=self.generator(inputs.device))
        return inputs * draws.ge_(self.share).div_(1 - self.share)


def feed_forward(
    sizes: Sequence[int], seed: int = 0, *, dropout: float = 0, bottleneck: int | None = None
) -> nn.Sequential:
    """Map [..., sizes[0]] to [..., sizes[-1]]. Two sizes give a linear probe, more an MLP.

    `dropout` acts on the input of each layer. `bottleneck` bounds the rank of the first.
    """
    generator = torch.Generator().manual_seed(seed)
    layers: list[nn.Module] = []
    for depth, (inputs, outputs) in enumerate(pairwise(sizes)):
        if dropout:
            layers.append(Dropout(dropout, seed + depth + 1))
        if bottleneck and depth == 0:
            layers.append(_linear(inputs, bottleneck, inputs**-0.5, generator, bias=False))
            inputs = bottleneck
        layers += [_linear(inputs, outputs, inputs**-0.5, generator), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def projection(dim: int, rank: int = 64, seed: int = 0, *, dropout: float = 0) -> nn.Sequential:
    """The matrix B of Hewitt and Manning (2019): [..., dim] to [..., rank], with no bias."""
    matrix = _linear(dim, rank, 0.05, torch.Generator().manual_seed(seed), bias=False)
    return nn.Sequential(*([Dropout(dropout, seed + 1)] if dropout else []), matrix)


class Readout(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        # In bfloat16, a year near 2000 would be rounded to a multiple of 8.
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input.to(self.weight.dtype))


def fixed_readout(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    """A last layer that is never trained. weight: [outputs, inputs]. bias: [outputs]."""
    layer = Readout(weight.shape[1], weight.shape[0], bias=bias is not None, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias, requires_grad=False)
    return layer


def _linear(
    inputs: int, outputs: int, bound: float, generator: torch.Generator, bias: bool = True
) -> nn.Module:
    layer = nn.utils.skip_init(nn.Linear, inputs, outputs, bias=bias)
    for parameter in layer.parameters():
        nn.init.uniform_(parameter, -bound, bound, generator=generator)
    return layer
