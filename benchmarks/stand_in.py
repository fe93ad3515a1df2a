"""A plugin for `sites.py`: a backbone of BERT's shape, whose vectors are noise."""

from collections.abc import Iterator, Sequence

import torch

from backbones import Backbone, Encoded, Text
from lightprobe import register_backbone

TEXTS_AT_ONCE = 64


class StandIn(Backbone):
    widths = (768,) * 13
    fingerprint = None

    def __init__(self, name: str) -> None:
        self.name, self.fingerprint = name, {"stand-in": 1}

    def encode(
        self, texts: Sequence[Text], layers: Sequence[int], device: torch.device
    ) -> Iterator[Encoded]:
        for start in range(0, len(texts), TEXTS_AT_ONCE):
            indices = range(start, min(start + TEXTS_AT_ONCE, len(texts)))
            noise = torch.randn(sum(len(texts[index].words) for index in indices), 768)
            yield Encoded(indices, dict.fromkeys(layers, noise))


register_backbone("stand_in", StandIn)
