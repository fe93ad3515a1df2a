"""A Hugging Face language model that runs queries, with or without edits, repeating little."""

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
from backbones.editor import NOWHERE, Edit, Editor, ModelInput, Query, QueryBatch
from backbones.hf.edit_points import EditPoints, find_edit_points
from backbones.hf.hooks import editing_at, state_in, with_state
from backbones.hf.sharing import MAX_PACK_TOKENS, cache_inputs, make_packs, pack_inputs
from backbones.hf.sites import Site
from backbones.hf.token_reader import HuggingFaceTokenReader
from backbones.text import Text
from lightprobe_core.errors import UserError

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
    reader: HuggingFaceTokenReader
    load: Callable[[], Any]
    """Gives the model with its language-model head."""
    max_tokens: int
    site: Site | None = None
    _replays: dict[tuple[int, bool], bool] = field(default_factory=dict, init=False)
    _shares_openings: bool = field(default=True, init=False)

    def __post_init__(self) -> None:
        self.architecture = self.reader.architecture
        if self.architecture.objective == "masked":
            self.mask_id = self.reader.tokenizer.mask_token_id
        elif not self.architecture.longest_in_tree:  # Each answer is then a sequence of its own.
            self.prompts_per_pass = 1

    @cached_property
    def window(self) -> int:
        return self.architecture.window(self.load(), self.reader.tokenizer)

    def tokenize(self, texts: Sequence[Text]) -> list[ModelInput]:
        return self.reader.model_inputs(texts)

    def answer_ids(self, answer: str, after: Text) -> list[int]:
        # Alone, an answer might gain or lose the mark of a word's start.
        ending = "\n" if after.tokens and self.mask_id is None else after.string[-200:]
        ids = self.reader.plain.ids_after(answer, ending)
        if not ids or self.reader.tokenizer.unk_token_id in ids:
            raise UserError(f"steer.answers: {self.name} has no tokens for {answer!r}.")
        self.architecture.check_ids(max(ids))
        return ids

    @torch.no_grad()
    def run(self, queries: Sequence[Query], edits: Sequence[Edit]) -> Tensor:
        if not edits:
            return self._predict(queries)[None]
        passes, is_shared = self._passes(queries, after_openings=False), False
        if self._is_worth_sharing(queries, edits):
            # The whole pass vouches for each batch: a model may mistake the padding in any way.
            with _may_be_refused():
                shorter = self._passes(queries, after_openings=True)
                if is_shared := bool((shorter.clean - passes.clean).abs().max() < ROUNDING):
                    passes = shorter
            self._shares_openings = is_shared
        self._try_replaying(queries[-TRIAL_QUERIES:], {edit.layer for edit in edits}, is_shared)
        rows = [passes.edited(edit, self._replays[edit.layer, is_shared]) for edit in edits]
        return torch.stack([passes.clean, *rows])

    def _predict(self, queries: Sequence[Query]) -> Tensor:
        """[targets], with no edit. An encoder-decoder's queries are all of one prompt."""
        model = self.load()
        longest = max(len(query.ids) for query in queries)
        if longest <= min(self.architecture.longest_in_tree, MAX_PACK_TOKENS):
            return self._predict_in_packs(queries)
        batch = QueryBatch(queries, model.device)
        inputs: dict[str, Any] = batch.inputs
        if queries[0].encoder_ids:
            ids, mask = pad_ids([queries[0].encoder_ids], model.device)
            encoded = model.get_encoder()(input_ids=ids, attention_mask=mask).last_hidden_state
            encoded = encoded.expand(len(queries), -1, -1)
            inputs = {"encoder_outputs": (encoded,), "decoder_input_ids": batch.ids}
        logits = model(**inputs, return_dict=True).logits[batch.scored]
        return batch.log_probabilities(logits, self.reader.plain.digit_ids)

    def _predict_in_packs(self, queries: Sequence[Query]) -> Tensor:
        """What the queries begin with in common is computed once."""
        model, by_query = self.load(), dict[int, Tensor]()
        for pack in make_packs([query.ids.tolist() for query in queries], MAX_PACK_TOKENS):
            places = [np.take(path, queries[n].places) for n, path in pack.paths.items()]
            targets = np.concatenate([queries[n].targets for n in pack.paths])
            as_one = Query(0, np.array(pack.ids), NOWHERE, np.concatenate(places), targets)
            batch = QueryBatch([as_one], model.device)
            ids, positions, mask = pack_inputs([pack], model)
            scored = batch.scored[1].to(model.device)
            output = model(ids, attention_mask=mask, position_ids=positions, logits_to_keep=scored)
            log_p = batch.log_probabilities(output.logits[0], self.reader.plain.digit_ids)
            by_query |= zip(pack.paths, log_p.split([*map(len, places)]), strict=True)
        return torch.cat([by_query[index] for index in range(len(queries))])

    def _passes(self, queries: Sequence[Query], after_openings: bool) -> "EditedPasses":
        return EditedPasses(
            self.load(), self._points, queries, after_openings=after_openings, narrows=self._narrows
        )

    @cached_property
    def _points(self) -> EditPoints:
        return find_edit_points(self.load(), self.architecture, self.site)

    @cached_property
    def _narrows(self) -> bool:
        """Whether the output layer is a module that can be given the scored places alone."""
        ids, places = np.arange(5), np.array([1, 3])
        queries = [Query(0, ids + n, places, places, ids[:2]) for n in range(TRIAL_QUERIES)]
        whole = EditedPasses(self.load(), self._points, queries, narrows=False).clean
        rounding = max(ROUNDING, 16 * torch.finfo(self.load().dtype).eps)
        with _may_be_refused():
            narrow = EditedPasses(self.load(), self._points, queries).clean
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
                with _may_be_refused():
                    again = passes.edited(Edit(layer, lambda states, _: states), replays=True)
                    is_same = torch.equal(again, passes.clean)
                self._replays[layer, is_shared] = is_same


class EditedPasses:
    """One batch through a model many times, each with another edit. Making one runs it unedited.

    `after_openings` has a causal model read each query's opening once, into its key-value cache.
    `narrows` gives the output layer only the places that are scored.
    """

    def __init__(
        self,
        model: Any,
        points: EditPoints,
        queries: Sequence[Query],
        *,
        after_openings: bool = False,
        narrows: bool = True,
    ) -> None:
        self.model, self.points, self.narrows = model, points, narrows
        self.blocks = [model.get_submodule(name) for name in points.blocks]
        self.batch = QueryBatch([*map(_rest, queries)] if after_openings else queries, model.device)
        self.inputs: dict[str, Any] = self.batch.inputs
        self.cache = self._read_openings(queries) if after_openings else None
        self.outputs: dict[nn.Module, Any] = {}
        with ExitStack() as hooks:
            for block in self.blocks:
                hooks.enter_context(block.register_forward_hook(self._keep, prepend=True))
            self.clean = self._score()

    def edited(self, edit: Edit, replays: bool) -> Tensor:
        """[targets]. With `replays`, the blocks under the edit only hand on their clean outputs."""
        with ExitStack() as stack:
            for block in self.blocks[: self.points.blocks_under(edit.layer)] if replays else ():
                stack.enter_context(_replaying(block, self.outputs[block]))
            point = self.points.point(edit.layer)
            stack.enter_context(editing_at(self.model, point, partial(self.batch.apply, edit)))
            return self._score()

    def _keep(self, block: nn.Module, _: object, output: Any) -> None:
        self.outputs[block] = with_state(output, state_in(output).clone())

    def _score(self) -> Tensor:
        inputs = self.inputs
        if self.cache is not None:  # A pass adds to the cache that it is given.
            inputs = inputs | cache_inputs(self.model, copy.deepcopy(self.cache))
        logits = self._forward(self.batch.scored, **inputs).logits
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
        self.inputs |= {"attention_mask": mask, "position_ids": positions[:, size:]}
        output = self._forward(
            (torch.tensor([0]), torch.tensor([0])),
            input_ids=ids,
            attention_mask=mask[:, :size],
            position_ids=positions[:, :size],
            use_cache=True,
        )
        # Its name depends on the version of transformers. A model may also keep none.
        [cache] = [value for name, value in output.items() if name in ("cache", "past_key_values")]
        return cache


def _rest(query: Query) -> Query:
    """What follows its opening."""
    size = query.opening
    return query._replace(
        ids=query.ids[size:], edited=query.edited - size, places=query.places - size
    )


@contextmanager
def _replaying(block: nn.Module, output: Any) -> Iterator[None]:
    """Within this, a block gives `output` without running."""
    placed = vars(block).get("forward")  # accelerate sets one on each module that it places.
    block.forward = lambda *_, **__: output
    try:
        yield
    finally:
        del block.forward
        if placed:
            block.forward = placed


def _may_be_refused() -> suppress:
    """A model may refuse a shortcut in any way. Real faults show again on the plain path."""
    return suppress(Exception)
