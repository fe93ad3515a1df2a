"""What a backbone offers if it predicts text: running queries, with or without an edit."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from backbones.batching import pad_ids
from backbones.ranges import Integers
from backbones.text import Text

END_OF_NUMBER = -1
"""As a target, it stands for all the tokens that do not begin with a digit."""
NOWHERE = np.empty(0, np.int64)
ROWS_AT_ONCE = 16
"""So many rows of logits stay in the processor's cache while they are normalised."""


class Edit(NamedTuple):
    layer: int
    change: Callable[[Tensor, Tensor], Tensor]
    """From states [n, dim] in float32, and the `Query.text` of each [n], to new states [n, dim]."""


class ModelInput(NamedTuple):
    """A text as the ids that a model reads."""

    prefix: Sequence[int]
    """A start token, or whatever else comes before the text."""
    ids: Integers
    suffix: Sequence[int]
    words: Integers = NOWHERE
    """[words, 2]: each word's half-open range in `ids`."""
    scored: Integers = NOWHERE
    """The places in `ids` that are text, as a chat's markers are not."""
    types: Integers | None = None
    """For each of `ids` in a pair, if the model tells its two texts apart by type."""
    encoder_ids: Sequence[int] = ()
    """What the encoder of an encoder-decoder reads. The other ids are then the decoder's."""


class Query(NamedTuple):
    """One sequence, with where to edit it and which of the model's predictions to score."""

    text: int
    """The index of the text that it is made from."""
    ids: Integers
    edited: Integers
    """Places in `ids`."""
    places: Integers
    """[targets]: the place in `ids` whose output predicts each target."""
    targets: Integers
    types: Integers | None = None
    encoder_ids: Sequence[int] = ()

    @property
    def opening(self) -> int:
        """How many of its first tokens are neither edited nor scored."""
        return int(min(self.edited.min(initial=len(self.ids)), self.places.min()))


class Editor(ABC):
    """A backbone with its language-model head. Only `run` and `window` may load weights."""

    name: str
    max_tokens: int
    mask_id: int | None = None
    """Of a model that fills masks. Any other predicts the next token."""
    prompts_per_pass: int = 16
    """How many prompts' queries `run` should be given at once where there is no edit."""

    @property
    @abstractmethod
    def window(self) -> int:
        """The most tokens that a query may have."""

    @abstractmethod
    def tokenize(self, texts: Sequence[Text]) -> list[ModelInput]:
        """The very tokens that `Backbone.encode` reads."""

    @abstractmethod
    def answer_ids(self, answer: str, after: Text) -> list[int]:
        """The ids with which an answer continues a text. Raises `UserError` if it is unknown."""

    @abstractmethod
    def run(self, queries: Sequence[Query], edits: Sequence[Edit]) -> Tensor:
        """[1 + edits, targets]: one batch's natural log-probabilities, first without an edit.

        An edit that changes no state must give exactly the first row.
        """


class QueryBatch:
    """Queries as the tensors of one forward pass, padded on the right."""

    def __init__(self, queries: Sequence[Query], device: torch.device) -> None:
        self.ids, self.mask = pad_ids([query.ids for query in queries], device)
        self.inputs = {"input_ids": self.ids, "attention_mask": self.mask}
        """The arguments of a model of transformers."""
        if any(query.types is not None for query in queries):
            types = [0 * query.ids if query.types is None else query.types for query in queries]
            self.inputs["token_type_ids"] = pad_ids(types, device)[0]
        self._edited = _rows_and_values([query.edited for query in queries])
        self._texts = torch.tensor([query.text for query in queries])[self._edited[0]]
        self._targets = _rows_and_values([query.targets for query in queries])[1]
        # Targets that are predicted at one place share its output.
        rows, columns = _rows_and_values([query.places for query in queries])
        size = self.ids.shape[1]
        distinct, self._outputs = (rows * size + columns).unique(return_inverse=True)
        self.scored = distinct // size, distinct % size
        """The rows and columns whose outputs are needed."""

    def apply(self, edit: Edit, states: Tensor) -> Tensor:
        """An edited copy of states [batch, tokens, dim]."""
        changed = states.clone()
        new = edit.change(states[self._edited].float(), self._texts.to(states.device))
        changed[self._edited] = new.to(states.dtype)
        return changed

    def log_probabilities(self, logits: Tensor, digit_ids: Sequence[int] = ()) -> Tensor:
        """From the logits [scored, vocabulary] to [targets], in float64 on the CPU.

        `digit_ids` are the tokens that `END_OF_NUMBER` leaves out.
        """
        parts = logits.split(ROWS_AT_ONCE if logits.is_cpu else len(logits))
        totals = torch.cat([part.float().logsumexp(-1) for part in parts])
        chosen = logits[self._outputs, self._targets].cpu().double()
        if (is_end := self._targets == END_OF_NUMBER).any():
            others = logits[self._outputs[is_end]].float()
            others[:, list(digit_ids)] = -torch.inf
            chosen[is_end] = others.logsumexp(-1).cpu().double()
        return chosen - totals[self._outputs].cpu().double()


def _rows_and_values(rows: list[Integers]) -> tuple[Tensor, Tensor]:
    """The values of all the rows end to end, after the row that each is in."""
    numbers = np.arange(len(rows)).repeat([len(row) for row in rows])
    return torch.from_numpy(numbers), torch.from_numpy(np.concatenate(rows)).long()
