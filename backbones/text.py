"""A sentence as a backbone reads it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

Message = dict[str, Any]
"""A turn of a chat: its `role`, its `content`, and whatever else the model's template reads."""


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
