"""A sentence as a backbone reads it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True, slots=True)
class Text:
    """Words, the running text that they make, and where each word lies in it.

    `spans[i]` is the half-open character range of `words[i]` in `string`. Words that are written
    as one token, such as French `de` + `le` = `du`, share a span.
    """

    words: tuple[str, ...]
    string: str
    spans: tuple[tuple[int, int], ...]

    @classmethod
    def from_words(cls, words: Iterable[str]) -> Self:
        """Join words with one space between each two."""
        words = tuple(words)
        spans, start = [], 0
        for word in words:
            spans.append((start, start + len(word)))
            start += len(word) + 1
        return cls(words, " ".join(words), tuple(spans))
