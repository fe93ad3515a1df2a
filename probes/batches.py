"""What a bank of probes reads and returns: batches, the members that read them, and losses."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

Batch = Mapping[str, Any]
"""Some examples (sentences, words or pairs), with their words laid end to end.

features: [sources, words, dim], one source per model layer.
labels: [label sets, words].
lengths: the words in each example, and ids: its position in the split; both [examples], on the CPU.
groups, optional: examples that are not independent share one, and are resampled together.
pairs, optional: [examples, 2]. Each example is then two rows of `features`, joined.
bags, optional: [examples]. Each example is then this many rows of `features`, with one label.
"""
HOST_KEYS = ("lengths", "ids", "groups")


def groups_of_words(batch: Batch) -> Tensor:
    """[words]: the group of each word's example."""
    return batch.get("groups", batch["ids"]).repeat_interleave(batch["lengths"])


@dataclass(frozen=True)
class Member:
    """One network of a bank, with the source and the label set that it reads."""

    network: nn.Module
    source: int | tuple[int, ...] = 0
    """A place in the DataModule's `sources`. Several are joined into one longer vector."""
    labels: int = 0
    """What the DataModule's `label_set` gives: 0 for the real labels."""
    lr: float = 0.001
    weight_decay: float = 0.0
    columns: tuple[int, ...] | None = None
    """The only features of its one source that it reads, if not all."""

    def read(self, features: Tensor) -> Tensor:
        """[sources, words, dim] to this member's inputs."""
        if isinstance(self.source, int):
            vectors = features[self.source]
            return vectors if self.columns is None else vectors[..., list(self.columns)]
        return torch.cat([features[source] for source in self.source], dim=-1)

    def inputs(self, batch: Batch) -> Tensor:
        """[words, dim]: what its network is given, with the two vectors of each pair joined."""
        vectors = self.read(batch["features"])
        return vectors[batch["pairs"]].flatten(1) if "pairs" in batch else vectors


class Output(NamedTuple):
    """What one member gave for a batch, [words, size], with its labels, [words]."""

    values: Tensor
    labels: Tensor
    batch: Batch


class Code(NamedTuple):
    """The bits that send some targets, with the probe's help and without it."""

    bits: Tensor
    uniform_bits: Tensor


class Losses(NamedTuple):
    """Summed losses, and how many targets they cover. Both are [members]."""

    total: Tensor
    targets: Tensor

    @property
    def mean(self) -> Tensor:
        return self.total / self.targets.clamp(min=1)

    @classmethod
    def sum(cls, parts: Iterable["Losses"]) -> "Losses":
        totals, counts = zip(*parts, strict=True)
        return cls(torch.stack(totals).double().sum(0), torch.stack(counts).double().sum(0))


def as_tensor(values: Any) -> Tensor:
    """From a tensor, an array, a DataFrame, or a list or Series of vectors. Raises `ValueError`."""
    if isinstance(values, Tensor):
        return values
    try:
        if hasattr(values, "columns") or getattr(values, "dtype", object) != object:  # noqa: E721
            return torch.from_numpy(np.array(values, np.float32))
        rows = list(values)
        if rows and isinstance(rows[0], Tensor):
            return torch.stack([row.detach().cpu() for row in rows])
        return torch.from_numpy(np.array(rows, np.float32))
    except (TypeError, ValueError, RuntimeError, AttributeError) as error:
        raise ValueError(
            f"vectors must be numbers, equally many for each example: {error}"
        ) from None
