"""Pooling a batch of texts that are still growing, at a cost that does not grow with them."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from probes.networks.layers import AttentionPooling
from probes.networks.rolling import RollingAttention

State = tuple[Tensor, ...]
"""All that is kept of each text, as tensors [batch, ...]. It is empty before the first vector."""
Running = Callable[[Tensor, State], tuple[Tensor, State]]
"""It takes the next vectors [batch, n, dim] and a state. It gives the output for the text up to
each vector, [batch, n, size], and the state after 0 to n of them, as tensors [batch, 1 + n, ...].
"""
BLOCK = 64
"""So many vectors of each text are read at once, which bounds the memory of a long prompt."""


def advance(
    running: Running, vectors: Tensor, counts: Sequence[int], state: State
) -> tuple[Tensor, State]:
    """The outputs [batch, n, size], and the state after the first `counts` vectors of each text.

    The other vectors are padding, or are to be read again.
    """
    parts, kept = [], state
    for start in range(0, vectors.shape[1], BLOCK):
        outputs, states = running(vectors[:, start : start + BLOCK], state)
        parts.append(outputs)
        if start + BLOCK < vectors.shape[1]:
            state = tuple(part[:, -1] for part in states)
        if start:  # A text whose count is past stays where it was.
            states = tuple(map(_joined, kept, (part[:, 1:] for part in states)))
        places = [min(max(count - start, 0), BLOCK) for count in counts]
        # Mostly they are all alike, and a slice is several times quicker.
        at: Any = (slice(None), places[0]) if len({*places}) == 1 else (range(len(places)), places)
        kept = tuple(part[at] for part in states)
    return torch.cat(parts, 1), kept


def _mean(vectors: Tensor, state: State) -> tuple[Tensor, State]:
    total, count = state or _zeros(vectors)
    totals, counts = _joined(total, vectors).cumsum(1), _counted(count, vectors)
    return (totals / counts)[:, 1:], (totals, counts)


def _max(vectors: Tensor, state: State) -> tuple[Tensor, State]:
    [before] = state or [torch.full_like(vectors[:, 0], -math.inf)]
    highest = _joined(before, vectors).cummax(1).values
    return highest[:, 1:], (highest,)


def _first(vectors: Tensor, state: State) -> tuple[Tensor, State]:
    first, count = state or _zeros(vectors)
    firsts = first.where(count > 0, vectors[:, 0])[:, None].expand(-1, 1 + vectors.shape[1], -1)
    return firsts[:, 1:], (firsts, _counted(count, vectors))


def _last(vectors: Tensor, state: State) -> tuple[Tensor, State]:
    return vectors, state


def _attention(pooling: AttentionPooling, vectors: Tensor, state: State) -> tuple[Tensor, State]:
    """All earlier vectors count as one, with their pooled vector and the log of their weight."""
    batch, size, dim = vectors.shape
    before, logit = state or (vectors.new_zeros(batch, dim), vectors.new_full([batch], -math.inf))
    logits = _joined(logit, pooling.logits(vectors))
    is_later = logits.new_ones(size, 1 + size, dtype=torch.bool).triu(2)
    weights = torch.where(is_later, -math.inf, logits[:, None]).softmax(2)
    pooled = weights @ _joined(before, vectors)
    return pooled, (_joined(before, pooled), logits.logcumsumexp(1))


def _joined(before: Tensor, later: Tensor) -> Tensor:
    """[batch, ...] and [batch, n, ...] to [batch, 1 + n, ...]."""
    return torch.cat([before[:, None], later], 1)


def _zeros(vectors: Tensor) -> State:
    """A vector [batch, dim] and a count [batch, 1]."""
    return torch.zeros_like(vectors[:, 0]), vectors.new_zeros(len(vectors), 1)


def _counted(count: Tensor, vectors: Tensor) -> Tensor:
    """[batch, 1] to [batch, 1 + n, 1]."""
    return count[:, None] + torch.arange(1 + vectors.shape[1], device=count.device)[:, None]


RUNNING: dict[str, Running] = {
    "mean": _mean,
    "max": _max,
    "first": _first,
    "last": _last,
    "summary": _last,
}


def running_form(pooling: AttentionPooling | None) -> Running | None:
    """None for a pooling of another class, which may weigh its tokens in any way."""
    if type(pooling) is RollingAttention:
        return pooling.running
    return partial(_attention, pooling) if type(pooling) is AttentionPooling else None
