"""Which tokens belong to which word, for many texts at once."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from backbones.hf.tokenizing import PlainTokenizer
from backbones.ranges import Integers, ranges_of
from backbones.text import Text


@dataclass(frozen=True)
class Alignment:
    """The tokens of several texts, end to end. Every range is half-open."""

    ids: Integers
    """[tokens]"""
    text_tokens: Integers
    """[texts, 2]: each text's range of tokens."""
    text_words: Integers
    """[texts, 2]: each text's range of words."""
    word_tokens: Integers
    """[words, 2]: each word's range of tokens, which is never empty."""
    flags: dict[str, NDArray[np.bool_]]
    """[words] for each cause that is counted."""

    def count(self, words: Integers) -> Counter[str]:
        """How many of these words each cause applies to. Causes that never do are left out."""
        return +Counter({cause: int(flag[words].sum()) for cause, flag in self.flags.items()})


def align(texts: Sequence[Text], tokenizer: PlainTokenizer) -> Alignment:
    """Give each word the tokens whose characters overlap its own, or else a stand-in token."""
    text_ids, text_offsets = tokenizer.ids_and_offsets(texts)
    ids = np.fromiter(chain.from_iterable(text_ids), np.int64)
    token_counts = np.array([len(each) for each in text_ids])
    word_counts = np.array([len(text.spans) for text in texts])

    # On one axis of characters, a single search aligns all the texts.
    origins = ranges_of(np.array([len(text.string) + 1 for text in texts]))[:, :1]
    offsets = _pairs(text_offsets) + origins.repeat(token_counts, axis=0)
    spans = _pairs(text.spans for text in texts) + origins.repeat(word_counts, axis=0)
    offsets = np.maximum.accumulate(offsets)  # Normalisation can reorder combining marks.
    first = np.searchsorted(offsets[:, 1], spans[:, 0], side="right")
    stop = np.searchsorted(offsets[:, 0], spans[:, 1], side="left")

    unknowns_before = np.concatenate([[0], np.cumsum(ids == tokenizer.unknown_id)])
    unknown = unknowns_before[stop] > unknowns_before[first]

    empty = stop <= first
    ids = np.insert(ids, first[empty], tokenizer.stand_in_id)
    inserted = np.cumsum(empty)
    first, stop = first + inserted - empty, np.maximum(first, stop) + inserted
    text_of_word = np.arange(len(texts)).repeat(word_counts)
    token_counts += np.bincount(text_of_word[empty], minlength=len(texts))

    shared = np.zeros_like(empty)
    shares_with_next = stop[:-1] > first[1:]
    shared[:-1] |= shares_with_next
    shared[1:] |= shares_with_next
    return Alignment(
        ids,
        ranges_of(token_counts),
        ranges_of(word_counts),
        np.stack([first, stop], axis=1),
        {"unknown_words": unknown, "stand_in_words": empty, "shared_subword_words": shared},
    )


def _pairs(groups: Iterable[Iterable[tuple[int, int]]]) -> Integers:
    return np.fromiter(chain.from_iterable(chain.from_iterable(groups)), np.int64).reshape(-1, 2)
