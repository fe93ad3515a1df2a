"""Layers of noise, with each word's length planted where the backbone's name says."""

from synthetic import noise

import lightprobe
from backbones import Backbone, Encoded

LAYERS, WIDTH = 6, 24
NEURONS = {3: 1, 11: -1, 20: 1}
"""Each with its sign."""


def is_long(word):
    return len(word) > 3


class Planted(Backbone):
    """Named `4`, it has the label in three neurons of layer 4. Its layers differ in scale."""

    widths = (WIDTH,) * LAYERS
    fingerprint = None

    def __init__(self, name, init):
        self.name, self.fingerprint = name, {"name": name, "init": init}
        self.layer = int(name) if init == "pretrained" else None

    def encode(self, texts, layers, device):
        for index, text in enumerate(texts):
            vectors = noise(text.string, LAYERS * len(text.words) * WIDTH).view(LAYERS, -1, WIDTH)
            for place, word in enumerate(text.words):
                for unit, sign in NEURONS.items() if self.layer is not None else ():
                    vectors[self.layer, place, unit] += 2.5 * sign * is_long(word)
            yield Encoded([index], {n: (vectors[n] + 5) * 3**n for n in layers})


class Long(lightprobe.TaggingTask):
    def tags(self, sentence):
        return ["tall" if is_long(word) else "short" for word in sentence.words]


lightprobe.register_backbone("planted", Planted)
lightprobe.register_task("long_word", Long)

PLANTED = {
    "plugins": [__file__],
    "task": "long_word",
    "data": {"name": "sample"},
    "backbone": {"kind": "planted", "name": "4"},
    "scores": [],
    "wandb": {"mode": "disabled"},
    "output": "out",
}
