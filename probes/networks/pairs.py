"""Running a network on many pairs that are made of few words."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from probes.networks.products import is_plain, run_network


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
