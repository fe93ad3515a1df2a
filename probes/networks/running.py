"""Pooling a text that is still growing, at a cost that does not grow with it.

Each function takes the next vectors [tokens, dim] and its own last state, which is None at first.
It gives the pooled vector of the text up to each token, and a new state. No state is changed.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from probes.networks.layers import AttentionPooling
from probes.networks.rolling import RollingAttention

Advance = Callable[[Tensor, Any], tuple[Tensor, Any]]
BLOCK = 64
"""Attention reads this many tokens at once, which bounds its matrix of weights."""


def running_mean(vectors: Tensor, state: tuple[Tensor, int] | None) -> tuple[Tensor, Any]:
    total, count = state or (0.0, 0)
    totals = total + vectors.double().cumsum(0)
    counts = torch.arange(count + 1, count + len(vectors) + 1, device=vectors.device)
    return (totals / counts[:, None]).to(vectors.dtype), (totals[-1].clone(), count + len(vectors))


def running_max(vectors: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
    highest = (vectors if state is None else vectors.maximum(state)).cummax(0).values
    return highest, highest[-1].clone()


def running_first(vectors: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
    first = vectors[0].clone() if state is None else state
    return first.expand_as(vectors), first


def running_last(vectors: Tensor, state: None) -> tuple[Tensor, None]:
    return vectors, None


def _running_attention(
    pooling: AttentionPooling, vectors: Tensor, state: tuple[Tensor, Tensor] | None
) -> tuple[Tensor, Any]:
    """All earlier tokens count as one, with their pooled vector and the log of their weight."""
    logit, pooled = state or (vectors.new_full([1], -math.inf).double(), vectors[:1].double())
    parts = []
    for block in vectors.split(BLOCK):
        logits = torch.cat([logit, pooling.logits(block).double()])
        is_later = logits.new_ones(len(block), len(logits), dtype=torch.bool).triu(2)
        weights = logits.masked_fill(is_later, -math.inf).softmax(1)
        parts.append(weights @ torch.cat([pooled, block.double()]))
        logit, pooled = logits.logsumexp(0, keepdim=True), parts[-1][-1:]
    return torch.cat(parts).to(vectors.dtype), (logit, pooled)


RUNNING: dict[str, Advance] = {
    "mean": running_mean,
    "max": running_max,
    "first": running_first,
    "last": running_last,
    "summary": running_last,
}


def running_form(pooling: AttentionPooling | None) -> Advance | None:
    """None for a pooling of another class, which may weigh its tokens in any way."""
    if type(pooling) is RollingAttention:
        return pooling.advance
    return partial(_running_attention, pooling) if type(pooling) is AttentionPooling else None
