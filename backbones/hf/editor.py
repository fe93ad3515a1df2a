"""A causal or masked Hugging Face model that runs on with an edit."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from backbones.batching import pad_ids
from backbones.editor import Batch, Edit, Editor, Query, Spelling
from backbones.hf.alignment import align
from backbones.hf.architectures import Architecture
from backbones.hf.edit_points import Layout, at_site, editing, find_layout
from backbones.hf.hooks import state_in, with_state
from backbones.hf.sharing import cache_inputs
from backbones.hf.sites import Site
from backbones.hf.tokenizer import Frame, PlainTokenizer, special_added_tokens
from backbones.text import Text, Tokens
from lightprobe.core.errors import UserError


class Passes:
    """Making one runs the clean pass.

    `after_openings` has a causal model read each query's opening once, into its key-value cache.
    `narrows` gives the output layer only the places that are scored.
    """

    def __init__(
        self,
        model: Any,
        layout: Layout,
        queries: Sequence[Query],
        *,
        after_openings: bool = False,
        narrows: bool = True,
    ) -> None:
        self.model, self.layout, self.narrows = model, layout, narrows
        self.blocks = [model.get_submodule(name) for name in layout.blocks]
        self.batch = Batch([*map(_rest, queries)] if after_openings else queries, model.device)
        self.inputs: dict[str, Any] = {"attention_mask": self.batch.mask}
        self.cache = self._read_openings(queries) if after_openings else None
        if any(query.types is not None for query in queries):
            types = [0 * own.ids if own.types is None else own.types for own in queries]
            self.inputs["token_type_ids"] = pad_ids(types, model.device)[0]
        self.outputs: dict[nn.Module, Any] = {}
        with ExitStack() as hooks:
            for block in self.blocks:
                hooks.enter_context(block.register_forward_hook(self._keep, prepend=True))
            self.clean = self._score()

    def edited(self, edit: Edit, replays: bool) -> Tensor:
        """[targets]. With `replays`, the blocks under the edit only hand on their clean outputs."""
        with ExitStack() as stack:
            for block in self.blocks[: self.layout.blocks_under(edit.layer)] if replays else ():
                stack.enter_context(_answering(block, self.outputs[block]))
            point = self.layout.point(edit.layer)
            stack.enter_context(editing(self.model, point, partial(self.batch.apply, edit)))
            return self._score()

    def _keep(self, block: nn.Module, _: object, output: Any) -> None:
        self.outputs[block] = with_state(output, state_in(output).clone())

    def _score(self) -> Tensor:
        inputs = self.inputs
        if self.cache is not None:  # A pass adds to the cache that it is given.
            inputs = inputs | cache_inputs(self.model, copy.deepcopy(self.cache))
        logits = self._forward(self.batch.scored, input_ids=self.batch.ids, **inputs).logits
        return self.batch.log_probabilities(
            logits[0] if self.narrows else logits[self.batch.scored]
        )

    def _forward(self, scored: tuple[Tensor, Tensor], **inputs: Any) -> Any:
        with ExitStack() as hooks:
            if self.narrows:
                head = self.model.get_output_embeddings()
                hooks.enter_context(
                    head.register_forward_pre_hook(lambda _, args: args[0][scored][None])
                )
            return self.model(**inputs, return_dict=True)

    def _read_openings(self, queries: Sequence[Query]) -> Any:
        """They are padded on the left, as for generation, so that the rest follows at once."""
        openings = [query.ids[: query.opening] for query in queries]
        ids, mask = pad_ids(openings, self.model.device, side="left")
        mask = torch.cat([mask, self.batch.mask], dim=1)
        positions, size = (mask.cumsum(1) - 1).clamp(min=0), ids.shape[1]
        self.inputs = {"attention_mask": mask, "position_ids": positions[:, size:]}
        output = self._forward(
            (torch.tensor([0]), torch.tensor([0])),
            input_ids=ids,
            attention_mask=mask[:, :size],
            position_ids=positions[:, :size],
            use_cache=True,
        )
        # Its name depends on the version of transformers. A model may also keep none.
        [cache] = [own for name, own in output.items() if name in ("cache", "past_key_values")]
        return cache


def _rest(query: Query) -> Query:
    """What follows its opening."""
    size = query.opening
    return query._replace(
        ids=query.ids[size:], edited=query.edited - size, places=query.places - size
    )


@contextmanager
def _answering(block: nn.Module, output: Any) -> Iterator[None]:
    """Within this, a block gives `output` without running."""
    own = vars(block).get("forward")  # accelerate sets one on each module that it places.
    block.forward = lambda *_, **__: output
    try:
        yield
    finally:
        del block.forward
        if own:
            block.forward = own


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
