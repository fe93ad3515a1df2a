"""Texts of which only the pooled vectors of some spans are wanted."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from backbones.devices import to_device
from backbones.ranges import Integers, members_of, ranges_of, sizes_of
from backbones.text import Text


@dataclass(frozen=True)
class PooledTexts(Sequence[Text]):
    """Where these stand for a list of texts, the cache gives a vector for each span, not word."""

    texts: Sequence[Text]
    spans: Sequence[tuple[int, int, int]]
    """A text's place in `texts`, and a half-open range of its words."""
    pooling: str

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: Any) -> Any:
        return self.texts[index]

    def __iter__(self) -> Iterator[Text]:
        return iter(self.texts)


def word_weights(texts: Sequence[Text]) -> Integers:
    """[words]: each one's weight in a mean. A run of tokens counts as its tokens do."""
    return np.concatenate(
        [
            sizes_of(np.array(text.tokens.of_words)) if text.tokens else [1] * len(text.words)
            for text in texts
        ]
    )


class SpanPooling:
    """Pools `spans` [n, 2], which are ranges among the words of `texts` laid end to end."""

    def __init__(self, texts: Sequence[Text], spans: Integers, pooling: str) -> None:
        if pooling in ("first", "last"):
            word = spans[:, 0] if pooling == "first" else spans[:, 1] - 1
            spans = np.stack([word, word + 1], axis=1)
        members, starts = members_of(spans), ranges_of(sizes_of(spans))[:, 0].copy()
        self._bags: list[np.ndarray] = [members, starts]
        self._on_device: dict[torch.device, list[Tensor]] = {}
        self._mode = "max" if pooling == "max" else "mean"
        if pooling != "max" and any(text.tokens for text in texts):
            weights = word_weights(texts)[members]
            shares = weights / np.add.reduceat(weights, starts).repeat(sizes_of(spans))
            self._bags.append(shares.astype(np.float32))
            self._mode = "sum"

    def __call__(self, vectors: Tensor) -> Tensor:
        """[words, dim] to [n, dim] in float32, on the same device."""
        if (device := vectors.device) not in self._on_device:
            self._on_device[device] = [to_device(part, device) for part in self._bags]
        members, starts, *shares = self._on_device[device]
        weights = shares[0] if shares else None
        return embedding_bag(
            members, vectors.float(), starts, mode=self._mode, per_sample_weights=weights
        )
