"""What a backbone offers if it can run on with an edit."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from backbones.batching import pad_ids
from backbones.ranges import Integers
from backbones.text import Text


class Edit(NamedTuple):
    layer: int
    change: Callable[[Tensor, Tensor], Tensor]
    """From states [n, dim] in float32, and the `owner` of each [n], to new states [n, dim]."""


class Spelling(NamedTuple):
    """A text as the ids that a model reads."""

    prefix: Sequence[int]
    """A start token, or whatever else comes before the text."""
    ids: Integers
    suffix: Sequence[int]
    words: Integers
    """[words, 2]: each word's half-open range in `ids`."""
    scored: Integers
    """The places in `ids` that are text, as a chat's markers are not."""
    types: Integers | None = None
    """For each of `ids` in a pair, if the model tells its two texts apart by type."""


class Query(NamedTuple):
    """One sequence, with where to edit it and which of the model's predictions to score."""

    owner: int
    ids: Integers
    edited: Integers
    """Places in `ids`."""
    places: Integers
    """[targets]: the place in `ids` whose output predicts each target."""
    targets: Integers
    types: Integers | None = None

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

    @property
    @abstractmethod
    def window(self) -> int:
        """The most tokens that a query may have."""

    @abstractmethod
    def spell(self, texts: Sequence[Text]) -> list[Spelling]:
        """The very tokens that `Backbone.encode` reads."""

    @abstractmethod
    def spell_answer(self, answer: str, after: Text) -> list[int]:
        """The ids with which an answer continues a text. Raises `UserError` if it is unknown."""

    @abstractmethod
    def run(self, queries: Sequence[Query], edits: Sequence[Edit]) -> Tensor:
        """[1 + edits, targets]: one batch's natural log-probabilities, first without an edit.

        An edit that changes no state must give exactly the first row.
        """


# Rows of logits that stay in the processor's cache while they are normalised.
ROWS_AT_ONCE = 16


class Batch:
    """Padded on the right. Queries that have the same place to score share its output."""

    def __init__(self, queries: Sequence[Query], device: torch.device) -> None:
        def flat(parts: list[np.ndarray]) -> tuple[Tensor, Tensor]:
            rows = np.arange(len(parts)).repeat([len(part) for part in parts])
            return torch.from_numpy(rows), torch.from_numpy(np.concatenate(parts)).long()

        self.ids, self.mask = pad_ids([query.ids for query in queries], device)
        size = self.ids.shape[1]
        self.edited = flat([query.edited for query in queries])
        self.owners = torch.tensor([query.owner for query in queries])[self.edited[0]]
        rows, columns = flat([query.places for query in queries])
        distinct, self._outputs = (rows * size + columns).unique(return_inverse=True)
        self.scored = distinct // size, distinct % size
        """The rows and columns whose outputs are needed."""
        self._targets = flat([query.targets for query in queries])[1]

    def apply(self, edit: Edit, states: Tensor) -> Tensor:
        """An edited copy of states [batch, tokens, dim]."""
        changed = states.clone()
        new = edit.change(states[self.edited].float(), self.owners.to(states.device))
        changed[self.edited] = new.to(states.dtype)
        return changed

    def log_probabilities(self, logits: Tensor) -> Tensor:
        """From the logits [scored, vocabulary] to [targets], in float64 on the CPU."""
        parts = logits.split(ROWS_AT_ONCE if logits.is_cpu else len(logits))
        totals = torch.cat([part.float().logsumexp(-1) for part in parts])
        chosen = logits[self._outputs, self._targets]
        return chosen.cpu().double() - totals[self._outputs].cpu().double()
