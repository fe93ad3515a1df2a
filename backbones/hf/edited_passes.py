"""One batch through a model many times, each with another edit, repeating as little as it can."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from backbones.batching import pad_ids
from backbones.editing.base import Edit, Query
from backbones.editing.batch import Batch
from backbones.hf.edit_points import Layout, editing
from backbones.hf.hooks import state_in, with_state
from backbones.hf.sharing import cache_inputs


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
