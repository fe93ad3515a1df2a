"""Computing once the openings that texts share, which is sound in a causal model.

What all the texts begin with is run once, and kept in transformers' cache of keys and values. The
rest, in sorted order, make a tree of tokens. A *pack* lays a part of it out as one sequence, in
which each token keeps the position that it has in its texts, and attends to its ancestors alone.
"""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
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
MAX_PACK_TOKENS = 4096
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


def pack_size(texts: Sequence[list[int]], window: int) -> int:
    return min(max(MIN_PACK_TOKENS, TEXTS_WORTH * max(map(len, texts))), window, MAX_PACK_TOKENS)


def make_packs(texts: Sequence[list[int]], size: int) -> list[Pack]:
    """Packs of at most `size` tokens, from each text's token ids, of which none has more."""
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
    pack_of = {text: pack for pack in packs for text in pack.paths}
    paths = {text: pack.paths[text] for text, pack in pack_of.items()}
    gaps = {text: (path[-1] - path[0] - len(path), path[0]) for text, path in paths.items()}
    hardest = max(gaps, key=gaps.__getitem__), max(paths, key=lambda text: len(paths[text]))
    return [(pack_of[text], text) for text in hardest]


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
        size = len(self.ids)
        ids, positions, mask = pack_inputs(packs, self.read_states.model)
        inputs: dict[str, Any] = {"position_ids": positions + size}
        if size:
            cache = transformers.DynamicCache()
            shape = len(packs), -1, -1, -1
            for block, past in enumerate(self.past):
                cache.update(past.keys.expand(shape), past.values.expand(shape), block)
            inputs |= cache_inputs(self.read_states.model, cache)
        found = self.read_states(ids, pad(mask, (size, 0)), self.layers, **inputs)
        states = {layer: packed.flatten(0, 1) for layer, packed in found.items()}
        for layer, shared in self.states.items():
            states[layer] = torch.cat([shared[0], states[layer]])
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


def pack_inputs(packs: Sequence[Pack], model: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Ids and positions [packs, n], and a mask to add to attention, [packs, 1, n, n]."""
    size = max(len(pack.ids) for pack in packs)
    ids, positions = np.zeros((2, len(packs), size), np.int64)
    sees = np.tile(np.eye(size, dtype=bool), (len(packs), 1, 1))  # A pad sees itself.
    for row, pack in enumerate(packs):
        ids[row, : len(pack.ids)] = pack.ids
        for path in pack.paths.values():
            positions[row, path] = range(len(path))
            sees[row][np.ix_(path, path)] = np.tri(len(path), dtype=bool)
    on_device = partial(torch.as_tensor, device=model.device)
    mask = torch.where(on_device(sees), 0, torch.finfo(model.dtype).min).to(model.dtype)
    return on_device(ids), on_device(positions), mask[:, None]
