"""A table whose label is planted in each layer as strongly as the backbone's name says."""

import zlib
from pathlib import Path

from synthetic import noise

import lightprobe
from backbones import Backbone, Encoded

WIDTH = 4
PLANTED_ROWS = f"plugins={__file__} backbone.kind=planted_rows text_only=false wandb.mode=disabled"


def is_positive(text):
    """No word or character shows it."""
    return float(noise(f"label {text}", 1)) > 0


def write_rows(path, count, source="row"):
    texts = [f"{source}{zlib.crc32(str(n).encode())}" for n in range(count)]
    lines = [f"{text},{'yes' if is_positive(text) else 'no'}\n" for text in texts]
    Path(path).write_text("text,label\n" + "".join(lines))


class PlantedRows(Backbone):
    """Named `seed_1_2:0`, its classes are 1 deviation apart at layer 0, and 2 at layer 1.

    What follows a colon holds for the rows of the source `other`.
    """

    widths = ()
    fingerprint = None

    def __init__(self, name):
        self.name, self.fingerprint = name, {"name": name}
        self.gaps = [[*map(float, layer.split(":"))] for layer in name.split("_")[1:]]
        self.widths = (WIDTH,) * len(self.gaps)

    def encode(self, texts, layers, device):
        for index, text in enumerate(texts):
            vectors = noise(self.name + text.string, sum(self.widths)).view(-1, 1, WIDTH)
            for layer, gaps in enumerate(self.gaps):
                gap = gaps[-1] if text.string.startswith("other") else gaps[0]
                vectors[layer, 0, 0] += gap * is_positive(text.string)
            yield Encoded([index], {layer: vectors[layer] for layer in layers})


lightprobe.register_backbone("planted_rows", PlantedRows)
