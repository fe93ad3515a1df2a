"""What a backbone offers if it can run on with an edit."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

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
