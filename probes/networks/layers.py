"""The networks that probes train: plain `nn.Sequential`s, and the layers that they are made of.

A network may begin with `AttentionPooling`, a learned choice among an example's tokens, or with
the `ScalarMix` of Peters et al. (2018), as Tenney et al. (2019) read it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

from probes.batches import Member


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
        if not (self.training and self.share):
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
    layer = _zero_linear(inputs, outputs, bias)
    for parameter in layer.parameters():
        nn.init.uniform_(parameter, -bound, bound, generator=generator)
    return layer


def _zero_linear(inputs: int, outputs: int, bias: bool) -> nn.Linear:
    """It draws nothing from the global generator. `skip_init` would import sympy, which is slow."""
    layer = nn.Linear(inputs, outputs, bias=bias, device="meta")
    zeros = {name: torch.zeros(weight.shape) for name, weight in layer.named_parameters()}
    layer.load_state_dict(zeros, assign=True)
    return layer


class AttentionPooling(nn.Module):
    """The mean of an example's vectors h, weighted by the softmax of q . h for a learned q.

    It maps [tokens, dim], and the examples' `sizes`, to [examples, dim]. Examples lie end to end,
    so nothing is padded. q starts at zero, where this is the plain mean.
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.query = _zero_linear(dim, 1, bias=False)

    def logits(self, vectors: Tensor) -> Tensor:
        """[tokens, dim] to q . h, [tokens]."""
        return self.query(vectors).squeeze(-1).to(vectors.dtype)

    def values(self, vectors: Tensor) -> Tensor:
        """[tokens, dim] to what is pooled of each token."""
        return vectors

    def weights(self, vectors: Tensor, sizes: Tensor) -> Tensor:
        """vectors: [tokens, dim]. sizes: [examples]. Returns [tokens], summing to 1 in each."""
        logits = self.logits(vectors)
        owners = torch.repeat_interleave(sizes, output_size=len(vectors))
        highest = torch.segment_reduce(logits.detach(), "max", lengths=sizes, unsafe=True)
        odds = (logits - highest[owners]).exp()
        return odds / odds.new_zeros(len(sizes)).index_add(0, owners, odds)[owners]

    def forward(self, vectors: Tensor, sizes: Tensor | None = None) -> Tensor:
        """To [examples, dim]. Without `sizes`, all the vectors are one example's."""
        sizes = torch.tensor([len(vectors)], device=vectors.device) if sizes is None else sizes
        tokens, weights = torch.arange(len(vectors)).to(sizes), self.weights(vectors, sizes)
        starts = sizes.cumsum(0) - sizes
        return embedding_bag(tokens, vectors, starts, mode="sum", per_sample_weights=weights)


def split_pooling(network: nn.Module) -> tuple[AttentionPooling | None, nn.Module]:
    """The pooling that a network begins with, if any, and all that follows it."""
    if isinstance(network, AttentionPooling):
        return network, nn.Identity()
    if not isinstance(network, nn.Sequential):
        return None, network
    first, *later = network
    pooling, rest = split_pooling(first)
    return pooling, nn.Sequential(rest, *later) if pooling else network


def run_on_bags(network: nn.Module, vectors: Tensor, sizes: Tensor) -> Tensor:
    """vectors: [tokens, dim]. sizes: [examples]. Returns [examples, outputs]."""
    pooling, rest = _attending(network)
    return rest(pooling(vectors, sizes))


def by_token(network: nn.Module, vectors: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Weights [tokens] and outputs [tokens, outputs]. Their products sum to an example's output."""
    pooling, rest = _attending(network)
    return pooling.weights(vectors, sizes), rest(pooling.values(vectors)).to(vectors.dtype)


def _attending(network: nn.Module) -> tuple[AttentionPooling, nn.Module]:
    pooling, rest = split_pooling(network)
    if pooling is None:
        raise ValueError("A network that reads every token must begin with an AttentionPooling.")
    return pooling, rest


def token_scores(outputs: Tensor, chosen: int) -> Tensor:
    """[tokens, outputs] to [tokens]: a quantity, or how far one class leads the others' mean.

    Of two classes that is always the second, and so the score is its log-odds.
    """
    size = outputs.shape[1]
    score = outputs[:, size - 1 if size <= 2 else chosen]
    return score if size == 1 else score - (outputs.sum(1) - score) / (size - 1)


# Adam moves a number by about its rate in a step. Unscaled, the weights would still be nearly equal
# when the probe above them stops, and every centre of gravity would be the middle of the model.
LOGIT_SCALE = 20


class ScalarMix(nn.Module):
    """A learned mix of layers, from [..., dim, layers] to [..., dim]. It starts as their mean.

    It gives gamma x the sum over layers l of softmax(a)_l x h_l. `layers` are the numbers of those
    that it mixes.
    """

    def __init__(self, layers: Sequence[int]) -> None:
        super().__init__()
        self.layers = list(layers)
        self.logits = nn.Parameter(torch.zeros(len(layers)))
        self.gamma = nn.Parameter(torch.ones(()))

    @property
    def weights(self) -> Tensor:
        """[layers], summing to 1."""
        return (LOGIT_SCALE * self.logits).softmax(0)

    @property
    def centre_of_gravity(self) -> float:
        weights = self.weights.detach().double()
        return float(weights @ weights.new_tensor(self.layers))

    def forward(self, inputs: Tensor) -> Tensor:
        """[..., dim, layers] to [..., dim]. The last two axes may come flattened into one."""
        if inputs.shape[-1] != len(self.layers):
            inputs = inputs.unflatten(-1, (-1, len(self.layers)))
        return torch.tensordot(self.gamma * self.weights, inputs.movedim(-1, 0), dims=1)


def mix_in(network: nn.Module) -> ScalarMix | None:
    return next((layer for layer in network.modules() if isinstance(layer, ScalarMix)), None)


@dataclass(frozen=True)
class MixingMember(Member):
    """A `Member` whose network begins with a `ScalarMix` of the sources."""

    source: tuple[int, ...] = ()

    def read(self, features: Tensor) -> Tensor:
        """[sources, words, dim] to [words, dim, layers]. Neighbouring sources are not copied."""
        run = range(self.source[0], self.source[0] + len(self.source))
        is_run = self.source == tuple(run)
        layers = features[run.start : run.stop] if is_run else features[list(self.source)]
        return layers.movedim(0, -1)


def linear_weights(network: nn.Module) -> Tensor | None:
    """[outputs, dim] in float64, or None. Of an attention probe, those that score each token."""
    weights = None
    for layer in network.modules():
        if type(layer) is nn.Linear and not _is_query(layer, network):
            matrix = layer.weight.detach().double()
            weights = matrix if weights is None else matrix @ weights
        elif isinstance(layer, AttentionPooling):
            continue
        elif type(layer) not in (nn.Sequential, nn.Linear, Dropout):
            return None
    return weights


def _is_query(layer: nn.Module, network: nn.Module) -> bool:
    return any(
        isinstance(part, AttentionPooling) and part.query is layer for part in network.modules()
    )
