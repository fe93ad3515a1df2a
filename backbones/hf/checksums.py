"""Telling models in memory apart by their weights, without copying them."""

import torch
from torch import Tensor, nn

from lightprobe.core.storage import value_digest

CHECKSUM_CHUNK = 2**24
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int32}


def weights_digest(model: nn.Module) -> str:
    """A pooler is left out: it is not read, and a model with a head may have none."""
    return value_digest(
        {
            name: _checksum(tensor)
            for name, tensor in model.state_dict().items()
            if torch.is_tensor(tensor) and not tensor.is_meta and "pooler" not in name
        }
    )


def _checksum(tensor: Tensor) -> list[int]:
    """Fletcher's sums of its bits, which are the same on any device, and take no copy off it."""
    bits = tensor.detach().reshape(-1).view(_INTEGERS[tensor.element_size()])
    sums = (
        chunk.cumsum(0, dtype=torch.int64) for chunk in bits.split(CHECKSUM_CHUNK) if len(chunk)
    )
    return [*tensor.shape, *(int(x) for own in sums for x in (own[-1], own.sum()))]
