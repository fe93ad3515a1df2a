"""A plugin that stops at a chosen place, so that a test can kill its process there."""

import os
import time
from pathlib import Path

from synthetic import noise
from torch import nn, stack

from backbones import Backbone, Encoded
from lightprobe import register_backbone, register_probe


def pause(place):
    """Wait for good if the test asked for it, once, and say which process is waiting."""
    try:
        Path(f"pause-{place}").rename(f"taken-{place}")
    except FileNotFoundError:
        return
    Path("pid").write_text(str(os.getpid()))
    Path("pid").rename(f"paused-{place}")
    time.sleep(600)


class Words(Backbone):
    widths, fingerprint = (16, 16), None

    def __init__(self, name):
        self.name, self.fingerprint = name, {"name": name}

    def encode(self, texts, layers, device):
        with Path("passes").open("a") as file:
            file.write(f"{self.name} {len(texts)}\n")
        for index, text in enumerate(texts):
            if index == 20:
                pause(f"extracting-{self.name}")
            yield Encoded(
                [index], {n: stack([noise(f"{n}{w}", 16) for w in text.words]) for n in layers}
            )


class Linear(nn.Linear):
    def forward(self, inputs):
        if self.training:
            pause(f"training-{self.seed}")
        return super().forward(inputs)


def linear(inputs, outputs, seed):
    network = Linear(inputs, outputs)
    network.seed = seed
    return network


register_backbone("pausing", Words)
register_probe("pausing", linear)
