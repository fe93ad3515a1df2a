"""Small data with a known answer, and quick settings, for tests of every package."""

import itertools
import zlib
from pathlib import Path
from string import ascii_lowercase

import numpy as np
import torch

from backbones import Backbone, Encoded, TokenTable
from backbones.lightning_setup import quiet_trainer
from datamodules import TensorDataModule

REPOSITORY = Path(__file__).parents[2]
SAMPLE = REPOSITORY / "datamodules" / "sample"
CPU = torch.device("cpu")
QUICK = {
    "plugins": [str(REPOSITORY / "examples" / "suffix_backbone.py")],
    "data": {"name": "sample"},
    "backbone": {"kind": "suffix", "name": "suffixes"},
    "trainer": {"max_epochs": 3, "min_steps": 1, "lr": 0.02, "batch_size": 64},
    "scores": [],
    "wandb": {"mode": "disabled"},
}


SOLVED = QUICK | {"trainer": None, "probe": {"solver": "exact"}}


def trainer(*callbacks, epochs=3, device=CPU, **options):
    return quiet_trainer(device, max_epochs=epochs, callbacks=list(callbacks), **options)


def blobs(signal, count=600, dim=8, classes=4, seed=0, **options):
    """Vectors that are noise, plus `signal` on the coordinate of their class."""
    generator = torch.Generator().manual_seed(seed)
    vectors, labels = {}, {}
    for split, size in (("train", count), ("dev", 200), ("test", 400)):
        ids = torch.randint(classes, (size,), generator=generator)
        vectors[split] = torch.randn(size, dim, generator=generator) + signal * torch.eye(dim)[ids]
        labels[split] = [f"c{index}" for index in ids]
    return TensorDataModule(vectors, labels, **{"batch_size": 50, "min_steps": 1} | options)


def all_trees(n):
    """Every spanning tree of n words as a set of edges, by trying every set of n - 1 edges."""
    for edges in itertools.combinations(itertools.combinations(range(n), 2), n - 1):
        reached = {0}
        for _ in range(n):
            reached |= {end for edge in edges if reached & set(edge) for end in edge}
        if len(reached) == n:
            yield set(edges)


def conllu(*sentences):
    """Each sentence is a list of (form, UPOS, head)."""
    blocks = [
        "".join(
            f"{n}\t{form}\t_\t{tag}\t_\t_\t{head}\tdep\t_\t_\n"
            for n, (form, tag, head) in enumerate(words, start=1)
        )
        for words in sentences
    ]
    return "\n".join(blocks) + "\n"


def noise(key, width):
    return torch.randn(width, generator=torch.Generator().manual_seed(zlib.crc32(key.encode())))


class NoiseLayers(Backbone):
    widths = (4,) * 12
    fingerprint = None

    def __init__(self, name):
        self.name, self.fingerprint = name, {"name": name}

    def encode(self, texts, layers, device):
        for index, text in enumerate(texts):
            vectors = noise(self.name + text.string, 48 * len(text.words)).view(12, -1, 4)
            yield Encoded([index], {layer: vectors[layer] for layer in layers})


class TreeOracle(Backbone):
    """Vectors whose squared distances and norms are exactly those of the sample's gold trees."""

    widths = (32,)
    fingerprint = None

    def __init__(self, name, init):
        from datamodules import load_treebank

        self.name, self.fingerprint = name, {"init": init}
        sentences = [s for split in load_treebank("sample").splits.values() for s in split]
        self.heads = {s.words: [int(head) - 1 for head in s.heads] for s in sentences}

    def encode(self, texts, layers, device):
        for index, text in enumerate(texts):
            heads, vectors = self.heads[text.words], torch.zeros(len(text.words), 32)
            for word in range(len(heads)):
                above = word
                while heads[above] >= 0:  # One coordinate for each edge on the way to the root.
                    vectors[word, above], above = 1, heads[above]
            if self.fingerprint["init"] != "pretrained":
                vectors = noise(text.string, vectors.numel()).view_as(vectors)
            yield Encoded([index], {0: vectors})


class SpellingOracle(Backbone):
    """A vocabulary over four letters whose vectors spell each token out, from both ends.

    Under the name `runs` the tokens are runs of the alphabet, spelled by which letters they hold.
    """

    LETTERS, LONGEST = "abcd", 6
    widths = (2 * LONGEST * len(LETTERS),)
    fingerprint = None

    def __init__(self, name, init):
        self.name, self.fingerprint = name, {"init": init, "name": name}

    def encode(self, texts, layers, device):
        raise NotImplementedError

    def token_table(self):
        random = np.random.default_rng(0)
        drawn = (
            "".join(random.choice([*self.LETTERS], random.integers(2, 7))) for _ in range(2500)
        )
        words = list(dict.fromkeys([*self.LETTERS, *drawn]))
        vectors = torch.zeros(len(words), 2, self.LONGEST, len(self.LETTERS))
        for row, word in enumerate(words):
            for end, spelling in enumerate((word, word[::-1])):
                for place, letter in enumerate(spelling):
                    vectors[row, end, place, self.LETTERS.index(letter)] = 1
        vectors = vectors.flatten(1)
        if self.name == "runs":
            words = [ascii_lowercase[a:b] for a, b in itertools.combinations(range(27), 2)]
            vectors = torch.tensor([[float(c in word) for c in ascii_lowercase] for word in words])
        if self.fingerprint["init"] != "pretrained":
            vectors = noise("table", vectors.numel()).view_as(vectors)
        return TokenTable(words, words, vectors, {})
