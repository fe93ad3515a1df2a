"""Reading a text token by token, as a chat or a pair must be read."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from backbones.ranges import Integers
from backbones.text import Message

ALL = "all"
"""In place of a role, it chooses every token."""


class Tokenised(NamedTuple):
    """All that a model is given for one text."""

    string: str
    ids: list[int]
    offsets: Integers
    """[tokens, 2]: each one's characters in `string`. Those of an added token are empty."""
    chosen: NDArray[np.bool_]
    """[tokens]"""
    types: tuple[int, ...] = ()
    """As in `Tokens`."""
    is_chat: bool = False
    """Whether `string` is the output of a chat template."""

    def within(self, spans: Sequence[tuple[int, int]]) -> "Tokenised":
        """Keep chosen only the tokens that overlap one of these ranges of characters."""
        starts, stops = np.array(spans, np.int64).reshape(-1, 2).T
        overlaps = (self.offsets[:, :1] < stops) & (self.offsets[:, 1:] > starts)
        return self._replace(chosen=self.chosen & overlaps.any(1))


class TokenReader(Protocol):
    """A `role` is `ALL`, or that of some messages, whose content alone is then chosen."""

    def special_tokens(self, string: str) -> tuple[list[str], list[str]]:
        """Those that a string spells out: the chat template's markers, and the others."""

    def of_text(self, string: str) -> Tokenised:
        """The tokens that the model puts around a text are not chosen."""

    def of_pair(self, first: str, second: str) -> Tokenised:
        """In the tokenizer's own form for pairs. `string` has a line for each."""

    def of_chat(self, messages: Sequence[Message], role: str, prompts_reply: bool) -> Tokenised:
        """Through the chat template. `prompts_reply` adds the opening of the model's next turn."""

    def of_marked(self, string: str, role: str) -> Tokenised:
        """A text that has been through the template already."""

    def spell(self, ids: Sequence[int]) -> list[str]:
        """As the vocabulary writes them."""
