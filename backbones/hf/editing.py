"""A causal or masked Hugging Face model that runs on with an edit."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from backbones.editing.base import Edit, Editor, Query, Spelling
from backbones.hf.alignment import align
from backbones.hf.architectures import Architecture
from backbones.hf.edit_points import Layout, find_layout
from backbones.hf.edited_passes import Passes
from backbones.hf.site_edits import at_site
from backbones.hf.sites import Site
from backbones.hf.tokenizing import Frame, PlainTokenizer, special_added_tokens
from backbones.text import Text, Tokens
from lightprobe.core.errors import UserError

WORTH_SHARING = 0.6
"""Openings are read once if that leaves at most this share of the tokens to run for each edit."""
MIN_SHARING_EDITS = 4
"""Fewer do not repay the check."""
ROUNDING = 2e-3
"""Of a natural log-probability in float32."""
TRIAL_QUERIES = 2


@dataclass
class HuggingFaceEditor(Editor):
    """Each shortcut is taken only where a trial shows that it leaves the answers as they are."""

    name: str
    architecture: Architecture
    tokenizer: PlainTokenizer
    frame: Frame
    load: Callable[[], Any]
    """Gives the model with its head."""
    max_tokens: int
    site: Site | None = None
    head: int | None = None
    _replays: dict[tuple[int, bool], bool] = field(default_factory=dict, init=False)
    _shares_openings: bool = field(default=True, init=False)

    def __post_init__(self) -> None:
        objective = self.architecture.objective
        if objective == "masked":
            self.mask_id = self.tokenizer.tokenizer.mask_token_id
        if objective != "causal" and self.mask_id is None:
            reason = {
                "seq2seq": "is an encoder-decoder, whose encoder predicts no token",
                "masked": "has no mask token",
            }.get(objective, "is neither a causal nor a masked language model")
            raise UserError(f"interventions: {self.name} {reason}, so it has no loss to measure.")

    @cached_property
    def window(self) -> int:
        return self.architecture.window(self.load(), self.tokenizer.tokenizer)

    def spell(self, texts: Sequence[Text]) -> list[Spelling]:
        plain = iter(self._spell_plain([text for text in texts if text.tokens is None]))
        spellings = [self._spell_exact(own.tokens) if own.tokens else next(plain) for own in texts]
        self.architecture.check_ids(max(int(own.ids.max(initial=0)) for own in spellings))
        return spellings

    def spell_answer(self, answer: str, after: Text) -> list[int]:
        # Alone, an answer might gain or lose the mark of a word's start.
        ending = "\n" if after.tokens and self.mask_id is None else after.string[-200:]
        ids = self.tokenizer.ids_after(answer, ending)
        if not ids or self.tokenizer.tokenizer.unk_token_id in ids:
            raise UserError(f"steer.answers: {self.name} has no tokens for {answer!r}.")
        self.architecture.check_ids(max(ids))
        return ids

    @torch.no_grad()
    def run(self, queries: Sequence[Query], edits: Sequence[Edit]) -> Tensor:
        passes, is_shared = self._passes(queries, after_openings=False), False
        if self._is_worth_sharing(queries, edits):
            # The whole pass vouches for each batch: a model may mistake the padding in any way.
            with _trial():
                shorter = self._passes(queries, after_openings=True)
                if is_shared := bool((shorter.clean - passes.clean).abs().max() < ROUNDING):
                    passes = shorter
            self._shares_openings = is_shared
        self._try_replaying(queries[-TRIAL_QUERIES:], {edit.layer for edit in edits}, is_shared)
        rows = [passes.edited(edit, self._replays[edit.layer, is_shared]) for edit in edits]
        return torch.stack([passes.clean, *rows])

    def _passes(self, queries: Sequence[Query], after_openings: bool) -> Passes:
        return Passes(
            self.load(), self._layout, queries, after_openings=after_openings, narrows=self._narrows
        )

    @cached_property
    def _layout(self) -> Layout:
        layout = find_layout(self.load(), self.architecture)
        return at_site(layout, self.load(), self.site, self.head) if self.site else layout

    @cached_property
    def _narrows(self) -> bool:
        """Whether the output layer is a module that can be given the scored places alone."""
        ids, places = np.arange(5), np.array([1, 3])
        queries = [Query(0, ids + n, places, places, ids[:2]) for n in range(TRIAL_QUERIES)]
        whole = Passes(self.load(), self._layout, queries, narrows=False).clean
        rounding = max(ROUNDING, 16 * torch.finfo(self.load().dtype).eps)
        with _trial():
            narrow = Passes(self.load(), self._layout, queries).clean
            return bool((narrow - whole).abs().max() < rounding)
        return False

    def _is_worth_sharing(self, queries: Sequence[Query], edits: Sequence[Edit]) -> bool:
        is_possible = self.mask_id is None and all(query.opening for query in queries)
        rest = max(len(query.ids) - query.opening for query in queries)
        return (
            self._shares_openings
            and is_possible
            and self.load().dtype == torch.float32
            and len(edits) >= MIN_SHARING_EDITS
            and rest <= WORTH_SHARING * max(len(query.ids) for query in queries)
        )

    def _try_replaying(self, queries: Sequence[Query], layers: set[int], is_shared: bool) -> None:
        """Blocks cannot be left out where those above need more of them than their outputs."""
        if untried := [layer for layer in layers if (layer, is_shared) not in self._replays]:
            passes = self._passes(queries, is_shared)
            for layer in untried:
                is_same = False
                with _trial():
                    again = passes.edited(Edit(layer, lambda states, _: states), replays=True)
                    is_same = torch.equal(again, passes.clean)
                self._replays[layer, is_shared] = is_same

    def _spell_plain(self, texts: Sequence[Text]) -> list[Spelling]:
        if not texts:
            return []
        found, frame = align(texts, self.tokenizer), self.frame
        return [
            Spelling(
                frame.prefix,
                found.ids[start:stop],
                frame.suffix,
                found.word_tokens[first:last] - start,
                np.arange(stop - start),
            )
            for (start, stop), (first, last) in zip(
                found.text_tokens, found.text_words, strict=True
            )
        ]

    def _spell_exact(self, tokens: Tokens) -> Spelling:
        """No token is added. Those that stand where the frame would are taken for it."""
        ids, prefix, suffix = list(tokens.ids), self.frame.prefix, self.frame.suffix
        start = len(prefix) * (ids[: len(prefix)] == prefix)
        stop = len(ids) - len(suffix) * (ids[len(ids) - len(suffix) :] == suffix)
        own = np.array(ids[start:stop], np.int64)
        return Spelling(
            ids[:start],
            own,
            ids[stop:],
            np.clip(tokens.of_words, start, stop) - start,
            np.flatnonzero(~np.isin(own, self._markers)),
            np.array(tokens.types[start:stop]) if tokens.types else None,
        )

    @cached_property
    def _markers(self) -> list[int]:
        special = special_added_tokens(self.tokenizer.tokenizer)
        return [id_ for id_ in special if id_ != self.tokenizer.unknown_id]


def _trial() -> suppress:
    """A model may refuse a shortcut in any way. Real faults show again on the plain path."""
    return suppress(Exception)
