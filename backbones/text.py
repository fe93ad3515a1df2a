"""A text as a backbone reads it: as words, or as exactly the tokens that a model is given."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from backbones.conversation import Conversation, Part
from backbones.ranges import Integers


class Tokens(NamedTuple):
    """Exactly what a model is given for a text, special tokens and all."""

    ids: tuple[int, ...]
    of_words: tuple[tuple[int, int], ...]
    """Each word's half-open range in `ids`. Tokens outside them are context, and are not read."""
    types: tuple[int, ...] = ()
    """For each token of a pair, if the model tells the two texts apart by type."""


@dataclass(frozen=True, slots=True)
class Text:
    """Words, the running text that they make, and where each word lies in it.

    `spans[i]` is the half-open character range of `words[i]` in `string`. Words that are written
    as one token, such as French `de` + `le` = `du`, share a span.
    """

    words: tuple[str, ...]
    string: str
    spans: tuple[tuple[int, int], ...]
    tokens: Tokens | None = None
    """If given, a backbone neither tokenises `string` nor adds a token."""

    @classmethod
    def from_words(cls, words: Iterable[str]) -> Self:
        """Join words with one space between each two."""
        words = tuple(words)
        spans, start = [], 0
        for word in words:
            spans.append((start, start + len(word)))
            start += len(word) + 1
        return cls(words, " ".join(words), tuple(spans))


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
    dropped: Sequence[Part] = ()
    """The reasoning of earlier turns that the template left out."""

    def within(self, spans: Sequence[tuple[int, int]]) -> "Tokenised":
        """Keep chosen only the tokens that overlap one of these ranges of characters."""
        starts, stops = np.array(spans, np.int64).reshape(-1, 2).T
        overlaps = (self.offsets[:, :1] < stops) & (self.offsets[:, 1:] > starts)
        return self._replace(chosen=self.chosen & overlaps.any(1))


class TokenReader(Protocol):
    """A `role` is `ALL`, or that of some messages. All that they hold is then chosen."""

    def special_tokens(self, string: str) -> tuple[list[str], list[str]]:
        """Those that a string spells out: the chat template's markers, and the others."""

    def of_text(self, string: str) -> Tokenised:
        """The tokens that the model puts around a text are not chosen."""

    @property
    def separates_pairs(self) -> bool:
        """Whether it has a token that marks where one text of a pair ends, as BERT has."""

    def of_pair(self, first: str, second: str) -> Tokenised:
        """In the tokenizer's own form for pairs. `string` has a line for each."""

    def of_chat(self, chat: Conversation, role: str, prompts_reply: bool) -> Tokenised:
        """Through the chat template. `prompts_reply` adds the opening of the model's next turn."""

    def as_written(self, chat: Conversation, prompts_reply: bool) -> str:
        """The `string` of `of_chat`."""

    def pinned_template(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The chat template's text, its date and these arguments, for the record."""

    def unread(self, arguments: Iterable[str]) -> list[str]:
        """Those that the chat template does not take."""

    def is_closed(self, string: str) -> bool:
        """Whether a text with markers stops at the end of a turn, with no reply opened."""

    def of_marked(self, string: str, role: str) -> Tokenised:
        """A text that has been through the template already."""

    def spell(self, ids: Sequence[int]) -> list[str]:
        """As the vocabulary writes them."""
