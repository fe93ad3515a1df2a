"""The one matrix that a network without a nonlinearity comes down to."""

from torch import Tensor, nn

from probes.networks.attention import AttentionPooling
from probes.networks.layers import Dropout


def linear_weights(network: nn.Module) -> Tensor | None:
    """[outputs, dim] in float64, or None. Of an attention probe, those that score each token."""
    weights = None
    for layer in network.modules():
        if type(layer) is nn.Linear and not _is_query(layer, network):
            own = layer.weight.detach().double()
            weights = own if weights is None else own @ weights
        elif type(layer) not in (nn.Sequential, nn.Linear, Dropout, AttentionPooling):
            return None
    return weights


def _is_query(layer: nn.Module, network: nn.Module) -> bool:
    return any(
        isinstance(own, AttentionPooling) and own.query is layer for own in network.modules()
    )
