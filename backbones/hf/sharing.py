"""Computing once the openings that texts share, which is sound in a causal model.

What all the texts begin with is run once, and kept in transformers' cache of keys and values. The
rest, in sorted order, make a tree of tokens. A *pack* lays a part of it out as one sequence, in
which each token keeps the position that it has in its texts, and attends to its ancestors alone.
"""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad

from backbones.hf.states import StateReader
from backbones.ranges import Integers, common_length

# Attention costs the square of a pack's size, so a pack holds only a few texts' worth of tokens.
MIN_PACK_TOKENS = 128
TEXTS_WORTH = 4
# A shorter opening costs less to repeat in each pack than to copy from the cache.
MIN_OPENING_TOKENS = 16


@dataclass
class Pack:
    ids: list[int] = field(default_factory=list)
    paths: dict[int, list[int]] = field(default_factory=dict)
    """For each of its texts, the places of that text's tokens in `ids`."""


def shared_length(texts: Sequence[list[int]]) -> int:
    """Of the opening that is worth caching. It leaves each text a token of its own."""
    size = min(common_length(min(texts), max(texts)), min(map(len, texts)) - 1)
    return size if size >= MIN_OPENING_TOKENS else 0


def make_packs(texts: Sequence[list[int]], window: int) -> list[Pack]:
    """From each text's token ids, none more than `window`."""
    size = min(max(MIN_PACK_TOKENS, TEXTS_WORTH * max(map(len, texts))), window)
    packs: list[Pack] = []
    previous: list[int] = []
    path: list[int] = []
    for index in sorted(range(len(texts)), key=texts.__getitem__):
        ids = texts[index]
        shared = common_length(previous, ids)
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


class Opening:
    """The tokens that every text begins with, which may be none."""

    def __init__(self, ids: list[int], read_states: StateReader, layers: Sequence[int]) -> None:
        self.ids, self.read_states, self.layers = ids, read_states, layers
        self.states: dict[int, Tensor] = {}
        self.past: list[Any] = []
        if ids:
            cache = transformers.DynamicCache()
            tokens = torch.tensor([ids], device=read_states.model.device)
            inputs = cache_inputs(read_states.model, cache)
            self.states = read_states(tokens, torch.ones_like(tokens), layers, **inputs)
            self.past = list(cache.layers)

    def run(self, packs: Sequence[Pack]) -> tuple[dict[int, Tensor], dict[int, Integers]]:
        """By layer, states [rows, dim]; and for each text, the rows of all its tokens."""
        device, size = self.read_states.model.device, len(self.ids)
        ids, positions, mask = (part.to(device) for part in _pack_inputs(packs))
        inputs: dict[str, Any] = {"position_ids": positions + size}
        if size:
            cache = transformers.DynamicCache()
            for block, own in enumerate(self.past):
                keys, values = (x.expand(len(packs), -1, -1, -1) for x in (own.keys, own.values))
                cache.update(keys, values, block)
            inputs |= cache_inputs(self.read_states.model, cache)
        found = self.read_states(ids, pad(mask, (size, 0)), self.layers, **inputs)
        states = {layer: own.flatten(0, 1) for layer, own in found.items()}
        states |= {layer: torch.cat([own[0], states[layer]]) for layer, own in self.states.items()}
        places = {
            index: np.append(np.arange(size), size + row * ids.shape[1] + np.array(path, np.int64))
            for row, pack in enumerate(packs)
            for index, path in pack.paths.items()
        }
        return states, places


def cache_inputs(model: Any, cache: Any) -> dict[str, Any]:
    """Later versions of transformers have a new name for this argument."""
    is_renamed = "cache" in inspect.signature(model.forward).parameters
    return {"cache" if is_renamed else "past_key_values": cache, "use_cache": True}


def _pack_inputs(packs: Sequence[Pack]) -> tuple[Tensor, Tensor, Tensor]:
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
