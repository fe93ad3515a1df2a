"""A backbone that reads each text, such as `0.5_-1.25`, as the vector that it spells."""

import torch

import lightprobe
from backbones import Backbone, Encoded

WIDTH = 12


class Spelt(Backbone):
    widths = (WIDTH, WIDTH)
    fingerprint = None

    def __init__(self, name):
        self.name, self.fingerprint = name, {"name": name}

    def encode(self, texts, layers, device):
        for index, text in enumerate(texts):
            vector = torch.tensor([float(number) for number in text.string.split("_")])
            yield Encoded([index], dict.fromkeys(layers, vector.repeat(len(text.words), 1)))


lightprobe.register_backbone("spelt", Spelt)

SPELT = {
    "plugins": [__file__],
    "task": "label",
    "data": {"train": "a.csv", "group_column": "kin"},
    "backbone": {"kind": "spelt", "name": "any", "layer": 0},
    "probe": {"solver": "exact"},
    "scores": [],
    "wandb": {"mode": "disabled"},
    "output": "out",
}
