"""From token ids to their states: in batches of like length, in shared packs, or in windows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from backbones.batching import Result, length_bands, map_bands, map_batches
from backbones.devices import to_device
from backbones.hf.alignment import Alignment
from backbones.hf.sharing import (
    MAX_PACK_TOKENS,
    Opening,
    Pack,
    hardest_texts,
    make_packs,
    pack_size,
    shared_length,
)
from backbones.hf.states import StateReader
from backbones.hf.tokenizer import Frame
from backbones.ranges import Integers, cut_windows, members_of, sizes_of

WORTH_SHARING = 0.7
"""Texts share their openings if that leaves at most this share of their tokens to compute."""
MIN_SHARING_TOKENS = 1000
"""Fewer do not repay the two trials."""
ROUNDING = 1e-4
"""In float32, of a vector's largest entry."""
HALF_ROUNDINGS = 8
"""In half precision, how many of the dtype's own steps a vector may move by, for its length."""


class TokenStates(NamedTuple):
    """The states of every token of some whole texts, on the model's device."""

    texts: Integers
    """Which texts of the alignment these are."""
    states: dict[int, Tensor]
    """For each layer, [rows, dim] in float32."""
    rows: Integers | None = None
    """[tokens]: the row of each token, if the rows are not the texts' tokens end to end."""
    is_windowed: bool = False


@dataclass
class ForwardPasses:
    """All the passes that the texts of one `Alignment` need."""

    alignment: Alignment
    read_states: StateReader
    layers: Sequence[int]
    window: int
    max_tokens: int
    summary: Literal["first", "last"] | None = None
    """If set, every token takes the state of this position in its sequence."""

    def map(self, pool: Callable[[TokenStates], Result]) -> Iterator[Result]:
        """Call `pool` on each batch. If either runs out of memory, the batch is halved."""
        lengths = sizes_of(self.alignment.text_tokens) + len(self.alignment.added)
        short = np.flatnonzero(lengths <= self.window)
        if shared := self._plan_sharing(short):
            opening, packs = shared
            yield from map_batches(
                lambda batch: pool(self._run_packs(short, opening, [packs[n] for n in batch])),
                [len(opening.ids) + len(pack.ids) for pack in packs],
                self.max_tokens,
            )
        else:
            pads = self.read_states.architecture.quirks.trailing_pads
            yield from map_bands(
                lambda batch: pool(self._run_whole(short[batch])),
                lengths[short] + pads,
                lengths[short] if pads else length_bands(lengths[short], self.max_tokens),
                self.max_tokens,
            )
        for text in np.flatnonzero(lengths > self.window):
            yield pool(self._run_in_windows(int(text)))

    def _run_whole(self, texts: Integers) -> TokenStates:
        tokens = self.alignment.text_tokens[texts]
        return TokenStates(texts, self._run(tokens, tokens, self.alignment.added))

    def _run_in_windows(self, text: int) -> TokenStates:
        start, stop = self.alignment.text_tokens[text]
        frame, is_framed = self.alignment.frame, self.alignment.is_framed
        is_causal = self.read_states.architecture.is_causal
        windows, supplied = cut_windows(start, stop, self.window - len(frame), is_causal)

        def run(batch: list[int]) -> dict[int, Tensor]:
            added = frame
            if is_framed:  # The windows at its ends hold their special tokens already.
                first, last = windows[batch[0]]
                added = Frame(
                    [] if first == start else frame.prefix, [] if last == stop else frame.suffix
                )
            return self._run(windows[batch], supplied[batch], added)

        # The windows are of one length, so they come back in order. A batch has one frame.
        budget = self.window if is_framed else self.max_tokens
        parts = list(map_batches(run, [self.window] * len(windows), budget))
        states = {layer: torch.cat([part.pop(layer) for part in parts]) for layer in {*self.layers}}
        return TokenStates(np.array([text]), states, is_windowed=True)

    def _run_packs(self, texts: Integers, opening: Opening, packs: Sequence[Pack]) -> TokenStates:
        """The packs number their texts by their places in `texts`."""
        packed, rows_by_text = opening.run(packs)
        states = {layer: part.float() for layer, part in packed.items()}
        skipped = len(self.alignment.added.prefix)
        rows = np.concatenate([rows[skipped:] for rows in rows_by_text.values()])
        return TokenStates(texts[list(rows_by_text)], states, rows)

    def _plan_sharing(self, texts: Integers) -> tuple[Opening, list[Pack]] | None:
        """None unless sharing openings saves much, and the model is seen to read packs rightly."""
        architecture = self.read_states.architecture
        if not (len(texts) and architecture.is_causal) or self.summary:
            return None
        prefix, ranges = self.alignment.added.prefix, self.alignment.text_tokens[texts].tolist()
        sequences = [prefix + self.alignment.ids[start:stop].tolist() for start, stop in ranges]
        size, tokens = shared_length(sequences), sum(map(len, sequences))
        # A pack's mask replaces a sliding window, and coarse rounding could hide that in the trial.
        is_coarse = self.read_states.model.dtype != torch.float32
        if is_coarse and max(map(len, sequences)) > architecture.attention_span:
            return None
        rests = [ids[size:] for ids in sequences]
        if max(map(len, rests)) > MAX_PACK_TOKENS:
            return None
        packs = make_packs(rests, pack_size(rests, self.window - size))
        left = size + sum(len(pack.ids) for pack in packs)
        if tokens < MIN_SHARING_TOKENS or left > WORTH_SHARING * tokens:
            return None
        try:
            opening = Opening(sequences[0][:size], self.read_states, self.layers)
            is_right = all(
                self._is_as_alone(texts, opening, pack, index)
                for pack, index in hardest_texts(packs)
            )
        except Exception:  # A model may refuse such a mask, positions or cache in any way.
            return None
        return (opening, packs) if is_right else None

    def _is_as_alone(self, texts: Integers, opening: Opening, pack: Pack, index: int) -> bool:
        """Every token is compared, since a misreading may spare the few that are pooled."""
        packed, rows_by_text = opening.run([pack])
        rows = rows_by_text[index][len(self.alignment.added.prefix) :]
        return all(
            _is_rounding(packed[layer][rows], alone, self.read_states.model.dtype)
            for layer, alone in self._run_whole(texts[[index]]).states.items()
        )

    def _run(self, ranges: Integers, wanted: Integers, frame: Frame) -> dict[int, Tensor]:
        """Run `ranges` of tokens as a batch. Returns [tokens, dim] for a `wanted` part of each."""
        ids, mask = self._pad(ranges, self.alignment.ids, frame)
        inputs = {}
        if (types := self.alignment.types) is not None:
            untyped = Frame([0] * len(frame.prefix), [0] * len(frame.suffix))
            inputs["token_type_ids"] = self._pad(ranges, types, untyped)[0]
        rows = np.arange(len(ranges)).repeat(sizes_of(wanted))
        if self.summary is None:
            columns = members_of(wanted - ranges[:, :1]) + len(frame.prefix)
        elif self.summary == "first":
            columns = np.zeros_like(rows)
        else:
            columns = sizes_of(ranges)[rows] + len(frame) - 1
        places = to_device(rows * ids.shape[1] + columns, ids.device)
        return {
            layer: states.flatten(0, 1).index_select(0, places.to(states.device)).float()
            for layer, states in self.read_states(ids, mask, self.layers, **inputs).items()
        }

    def _pad(self, ranges: Integers, values: Integers, frame: Frame) -> tuple[Tensor, Tensor]:
        """Values and a mask [batch, tokens], padded on the right, where it shifts no position."""
        prefix, suffix = frame.prefix, frame.suffix
        pads = self.read_states.architecture.quirks.trailing_pads
        ends = sizes_of(ranges)[:, None] + len(prefix)
        columns = np.arange(max(ends.max() + len(suffix) + pads, 1))
        mask = columns < ends + len(suffix)
        ids = np.zeros(mask.shape, np.int64)  # Only CANINE sees its pads, and its pad id is 0.
        ids[:, : len(prefix)] = prefix
        ids[(columns >= len(prefix)) & (columns < ends)] = values[members_of(ranges)]
        ids[mask & (columns >= ends)] = suffix * len(ranges)
        device = self.read_states.model.device
        return to_device(ids, device), to_device(mask.astype(np.int64), device)


def _is_rounding(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Whether states [tokens, dim] that were computed in `dtype` differ by no more than that."""
    gaps, expected = found.float() - expected.float(), expected.float()
    if dtype == torch.float32:
        return bool(gaps.abs().le(ROUNDING * expected.abs().amax(1, True)).all())
    allowed = HALF_ROUNDINGS * torch.finfo(dtype).eps * expected.norm(dim=1)
    return bool(gaps.norm(dim=1).le(allowed).all())
