"""From aligned tokens to word vectors: batch, run, pool."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from backbones.base import Encoded
from backbones.batching import length_bands, map_bands, map_batches
from backbones.hf.alignment import Alignment
from backbones.hf.sharing import Opening, Pack, hardest_texts, make_packs, shared_length
from backbones.hf.states import StateReader
from backbones.hf.tokenizer import Frame
from backbones.ranges import Integers, cut_windows, members_of, ranges_of, sizes_of

Pooling = Literal["mean", "max", "first", "last", "summary"]

WORTH_SHARING = 0.7
"""Texts share their openings if that leaves at most this share of their tokens to compute."""
MIN_SHARING_TOKENS = 1000
"""Fewer do not repay the two trials."""
MAX_PACK_TOKENS = 4096
"""A pack's attention mask takes memory by the square of its length."""
ROUNDING = 1e-4
"""Of a vector's largest entry."""


@dataclass
class Extraction:
    """The work of turning one `Alignment` into vectors."""

    alignment: Alignment
    read_states: StateReader
    layers: Sequence[int]
    frame: Frame
    window: int
    pooling: Pooling
    max_tokens: int

    def __iter__(self) -> Iterator[Encoded]:
        lengths = sizes_of(self.alignment.text_tokens) + len(self._added)
        short = np.flatnonzero(lengths <= self.window)
        if shared := self._shared(short):
            opening, packs = shared
            yield from map_batches(
                lambda batch: self._encode_packs(short, opening, [packs[n] for n in batch]),
                [len(opening.ids) + len(pack.ids) for pack in packs],
                self.max_tokens,
            )
        else:
            yield from self._encode_in_bands(short, lengths[short])
        for text in np.flatnonzero(lengths > self.window):
            yield self._encode_long(int(text))

    def _encode_in_bands(self, texts: Integers, lengths: Integers) -> Iterator[Encoded]:
        bands = lengths if self._trailing_pads else length_bands(lengths)
        return map_bands(
            lambda batch: self._encode_short(texts[batch]),
            lengths + self._trailing_pads,
            bands,
            self.max_tokens,
        )

    def _shared(self, texts: Integers) -> tuple[Opening, list[Pack]] | None:
        """None unless sharing openings saves much, and the model is seen to read packs rightly."""
        is_exact = self.read_states.model.dtype == torch.float32
        if not (len(texts) and self._causal and is_exact) or self.pooling == "summary":
            return None
        ranges = self.alignment.text_tokens[texts].tolist()
        ids = [[*self._added.prefix, *self.alignment.ids[a:b].tolist()] for a, b in ranges]
        size, tokens = shared_length(ids), sum(map(len, ids))
        rests = [text_ids[size:] for text_ids in ids]
        if max(map(len, rests)) > MAX_PACK_TOKENS:
            return None
        packs = make_packs(rests, min(self.window - size, MAX_PACK_TOKENS))
        left = size + sum(len(pack.ids) for pack in packs)
        if tokens < MIN_SHARING_TOKENS or left > WORTH_SHARING * tokens:
            return None
        try:
            opening = Opening(ids[0][:size], self.read_states, self.layers)
            is_right = all(self._reads_rightly(texts, opening, *x) for x in hardest_texts(packs))
        except Exception:  # A model may refuse such a mask, positions or cache in any way.
            return None
        return (opening, packs) if is_right else None

    def _reads_rightly(self, texts: Integers, opening: Opening, pack: Pack, index: int) -> bool:
        """Every token is compared, since a misreading may spare the few that are pooled."""
        states, places = opening.run([pack])
        tokens = self.alignment.text_tokens[texts[[index]]]
        alone = self._token_states(tokens, tokens, self._added)
        packed = places[index][len(self._added.prefix) :]
        return all(
            (states[n][packed] - own).abs().le(ROUNDING * own.abs().amax(1, True)).all()
            for n, own in alone.items()
        )

    def _encode_packs(self, texts: Integers, opening: Opening, packs: Sequence[Pack]) -> Encoded:
        """The packs number their texts by their places in `texts`."""
        states, places = opening.run(packs)
        rows = np.concatenate([own[len(self._added.prefix) :] for own in places.values()])
        return self._pool(texts[list(places)], states, rows)

    @property
    def _added(self) -> Frame:
        return Frame([], []) if self.alignment.is_framed else self.frame

    @property
    def _causal(self) -> bool:
        return self.read_states.architecture.objective == "causal"

    @property
    def _trailing_pads(self) -> int:
        return self.read_states.architecture.quirks.trailing_pads

    @property
    def _summary_leads(self) -> bool:
        """Whether the summary is the first position, as `[CLS]` is, rather than the last."""
        return bool(self.frame.prefix) and not self._causal

    def _encode_short(self, texts: Integers) -> Encoded:
        tokens = self.alignment.text_tokens[texts]
        return self._pool(texts, self._token_states(tokens, tokens, self._added))

    def _encode_long(self, text: int) -> Encoded:
        start, stop = self.alignment.text_tokens[text]
        read, kept = cut_windows(start, stop, self.window - len(self.frame), self._causal)
        is_framed = self.alignment.is_framed

        def run(batch: list[int]) -> dict[int, Tensor]:
            frame = self.frame
            if is_framed:  # Only the windows at its ends have their special tokens.
                opens, closes = (read[batch[0]] != (start, stop)).tolist()
                frame = Frame(frame.prefix * opens, frame.suffix * closes)
            return self._token_states(read[batch], kept[batch], frame)

        # The windows are of one length, so they come back in order. A batch has one frame.
        budget = self.window if is_framed else self.max_tokens
        parts = list(map_batches(run, [self.window] * len(read), budget))
        states = {layer: torch.cat([part.pop(layer) for part in parts]) for layer in {*self.layers}}
        encoded = self._pool(np.array([text]), states)
        encoded.counts["windowed_texts"] += 1
        return encoded

    def _token_states(self, read: Integers, kept: Integers, frame: Frame) -> dict[int, Tensor]:
        """Run the ranges `read` as a batch. Returns [tokens, dim] for the ranges `kept` in them."""
        ids, mask = self._pad(read, self.alignment.ids, frame)
        rows = np.arange(len(read)).repeat(sizes_of(kept))
        if self.pooling != "summary":
            columns = members_of(kept - read[:, :1]) + len(frame.prefix)
        elif self._summary_leads:
            columns = np.zeros_like(rows)
        else:
            columns = sizes_of(read)[rows] + len(frame) - 1
        device, inputs = self.read_states.model.device, {}
        if (types := self.alignment.types) is not None:
            untyped = Frame([0] * len(frame.prefix), [0] * len(frame.suffix))
            inputs["token_type_ids"] = self._pad(read, types, untyped)[0].to(device)
        states = self.read_states(ids.to(device), mask.to(device), self.layers, **inputs)
        return _select(states, rows * ids.shape[1] + columns)

    def _pad(self, ranges: Integers, values: Integers, frame: Frame) -> tuple[Tensor, Tensor]:
        """Values and a mask [batch, tokens], padded on the right, where it shifts no position."""
        prefix, suffix = frame.prefix, frame.suffix
        ends = sizes_of(ranges)[:, None] + len(prefix)
        columns = np.arange(max(ends.max() + len(suffix) + self._trailing_pads, 1))
        mask = columns < ends + len(suffix)
        ids = np.zeros(mask.shape, np.int64)  # Only CANINE sees its pads, and its own is 0.
        ids[:, : len(prefix)] = prefix
        ids[(columns >= len(prefix)) & (columns < ends)] = values[members_of(ranges)]
        ids[mask & (columns >= ends)] = suffix * len(ranges)
        return torch.from_numpy(ids), torch.from_numpy(mask).long()

    def _pool(
        self, texts: Integers, states: dict[int, Tensor], rows: Integers | None = None
    ) -> Encoded:
        """Pool the states [tokens, dim] of these texts into [words, dim].

        `rows` [tokens] says where each token's state is, if they are not in order.
        """
        tokens, word_ranges = self.alignment.text_tokens[texts], self.alignment.text_words[texts]
        words = members_of(word_ranges)
        shifts = (ranges_of(sizes_of(tokens)) - tokens).repeat(sizes_of(word_ranges), axis=0)
        bags = self.alignment.word_tokens[words] + shifts
        if self.pooling == "first" or (self.pooling == "summary" and self._summary_leads):
            bags[:, 1] = bags[:, 0] + 1
        elif self.pooling in ("last", "summary"):
            bags[:, 0] = bags[:, 1] - 1
        members = torch.from_numpy(members_of(bags) if rows is None else rows[members_of(bags)])
        mode = "max" if self.pooling == "max" else "mean"
        offsets = torch.from_numpy(ranges_of(sizes_of(bags))[:, 0].copy())
        vectors = {
            layer: embedding_bag(
                members.to(state.device), state, offsets.to(state.device), mode=mode
            )
            for layer, state in states.items()
        }
        return Encoded(texts.tolist(), vectors, self.alignment.count(words))


def _select(states: dict[int, Tensor], places: Integers) -> dict[int, Tensor]:
    """[batch, tokens, dim] to [places, dim], where the rows of the batch are laid end to end."""
    chosen = torch.from_numpy(places)
    return {
        layer: state.flatten(0, 1).index_select(0, chosen.to(state.device)).float()
        for layer, state in states.items()
    }
