"""Computing once the openings that texts share, which is sound in a causal model.

Texts in sorted order make a tree of tokens. A part of it is laid out as one sequence, in which each
token keeps the position that it has in its texts, and attends to its ancestors alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq

import numpy as np
import torch
from torch import Tensor

# Attention costs the square of a pack's size, so a pack holds only a few texts' worth of tokens.
MIN_PACK_TOKENS = 128
TEXTS_WORTH = 4


@dataclass
class Pack:
    ids: list[int] = field(default_factory=list)
    paths: dict[int, list[int]] = field(default_factory=dict)
    """For each of its texts, the places of that text's tokens in `ids`."""


def make_packs(texts: Sequence[list[int]], window: int) -> list[Pack]:
    """From each text's token ids, none more than `window`."""
    size = min(max(MIN_PACK_TOKENS, TEXTS_WORTH * max(map(len, texts))), window)
    packs: list[Pack] = []
    previous: list[int] = []
    path: list[int] = []
    for index in sorted(range(len(texts)), key=texts.__getitem__):
        ids = texts[index]
        shared = sum(takewhile(bool, map(eq, previous, ids)))
        if not packs or len(packs[-1].ids) + len(ids) - shared > size:
            packs.append(Pack())
            shared = 0
        pack, first = packs[-1], len(packs[-1].ids)
        pack.ids += ids[shared:]
        path = pack.paths[index] = [*path[:shared], *range(first, len(pack.ids))]
        previous = ids
    return packs


def hardest_texts(packs: Sequence[Pack]) -> list[tuple[Pack, int]]:
    """Those that a model is likeliest to misread, each with its pack.

    A recurrent model ignores the mask, and some others go by places in the pack: that shows in the
    most scattered text. A sliding window, which the mask would replace, shows in the longest.
    """
    paths = [(path, pack, index) for pack in packs for index, path in pack.paths.items()]
    scattered = max(paths, key=lambda own: (own[0][-1] - own[0][0] - len(own[0]), own[0][0]))
    return [own[1:] for own in (scattered, max(paths, key=lambda own: len(own[0])))]


def pack_inputs(packs: Sequence[Pack]) -> tuple[Tensor, Tensor, Tensor]:
    """Ids and positions [packs, n], and a mask to add to attention, [packs, 1, n, n]."""
    size = max(len(pack.ids) for pack in packs)
    ids, positions = np.zeros((2, len(packs), size), np.int64)
    sees = np.tile(np.eye(size, dtype=bool), (len(packs), 1, 1))  # A pad sees itself.
    for row, pack in enumerate(packs):
        ids[row, : len(pack.ids)] = pack.ids
        for path in pack.paths.values():
            positions[row, path] = range(len(path))
            sees[row][np.ix_(path, path)] = np.tri(len(path), dtype=bool)
    mask = torch.where(torch.from_numpy(sees), 0, torch.finfo(torch.float32).min)
    return torch.from_numpy(ids), torch.from_numpy(positions), mask[:, None]
