"""Predictions that arrive in batches of any order."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor


class Predictions:
    """Gathers each member's predictions for the items of a test: its words, or its tokens."""

    def __init__(self, members: int) -> None:
        self._examples: list[Tensor] = []
        self._parts: list[list[dict[str, Tensor]]] = [[] for _ in range(members)]

    def add(self, ids: Tensor, sizes: Tensor, given: Sequence[Mapping[str, Tensor]]) -> None:
        """ids, sizes: [examples]. given: by member, then by name, [items, ...]."""
        self._examples.append(ids.repeat_interleave(sizes.cpu()))
        for parts, own in zip(self._parts, given, strict=True):
            parts.append({name: values.cpu() for name, values in own.items()})

    def in_order(self) -> list[dict[str, Tensor]]:
        """By member, as the examples stand in their split."""
        if not self._examples:
            return [{} for _ in self._parts]
        order = torch.cat(self._examples).argsort(stable=True)
        return [
            {name: torch.cat([own[name] for own in parts])[order] for name in parts[0]}
            for parts in self._parts
        ]
