"""A backbone of your own: layer N is a random code of each word's last N + 1 characters.

lightprobe train --config pos_lstm plugins=examples/suffix_backbone.py backbone.kind=suffix
"""

import zlib
from collections.abc import Iterator, Sequence

import torch

from backbones import Backbone, Encoded, Text
from lightprobe import register_backbone


class SuffixBackbone(Backbone):
    widths = (64, 64, 64)
    fingerprint = None

    def __init__(self, name: str, init: str, init_seed: int) -> None:
        self.name, self.is_random = name, init != "pretrained"
        self.fingerprint = {"version": 1, "init": init, "seed": init_seed}  # The cache's key.

    def encode(
        self, texts: Sequence[Text], layers: Sequence[int], device: torch.device
    ) -> Iterator[Encoded]:
        for index, text in enumerate(texts):
            codes = {n: torch.stack([self.code(word, n) for word in text.words]) for n in layers}
            yield Encoded([index], codes)

    def code(self, word: str, layer: int) -> torch.Tensor:
        key = word if self.is_random else word[-layer - 1 :]  # The twin ignores spelling.
        seed = zlib.crc32(f"{self.fingerprint} {key}".encode())
        return torch.randn(64, generator=torch.Generator().manual_seed(seed))


register_backbone("suffix", SuffixBackbone)
