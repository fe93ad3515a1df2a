"""Which tokens belong to which word, for many texts at once."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from backbones.hf.tokenizer import NO_FRAME, Frame, PlainTokenizer
from backbones.ranges import Integers, members_of, ranges_of, sizes_of
from backbones.text import Text, Tokens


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
    frame: Frame
    """The special tokens that the model wants around a sequence."""
    is_framed: bool = False
    """Whether `ids` hold them already."""
    types: Integers | None = None
    """[tokens], if the texts are pairs and the model tells their parts apart."""

    @property
    def added(self) -> Frame:
        """What is still to be put around each whole text."""
        return NO_FRAME if self.is_framed else self.frame

    def count(self, words: Integers) -> Counter[str]:
        """How many of these words each cause applies to. Causes that never do are left out."""
        return +Counter({cause: int(flag[words].sum()) for cause, flag in self.flags.items()})

    def count_by_text(self, texts: Integers) -> list[Counter[str]]:
        """As `count`, for the words of each of these texts."""
        ranges, counts = self.text_words[texts], [Counter[str]() for _ in texts]
        words, owners = members_of(ranges), np.arange(len(texts)).repeat(sizes_of(ranges))
        for cause, flag in self.flags.items():
            for text in owners[flag[words]].tolist():
                counts[text][cause] += 1
        return counts


def align(texts: Sequence[Text], tokenizer: PlainTokenizer, frame: Frame = NO_FRAME) -> Alignment:
    """Give each word the tokens whose characters overlap its own, or else a stand-in token.

    Either all the texts bring their own `tokens`, or none does.
    """
    if given := [text.tokens for text in texts if text.tokens]:
        return _as_given(given, tokenizer.unknown_id, frame)
    text_ids, text_offsets = tokenizer.ids_and_offsets(texts)
    ids = np.fromiter(chain.from_iterable(text_ids), np.int64)
    token_counts = np.array([*map(len, text_ids)])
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
        frame,
    )


def _as_given(texts: Sequence[Tokens], unknown_id: int | None, frame: Frame) -> Alignment:
    ids = np.fromiter(chain.from_iterable(text.ids for text in texts), np.int64)
    tokens = ranges_of(np.array([len(text.ids) for text in texts]))
    word_counts = np.array([len(text.of_words) for text in texts])
    words = _pairs(text.of_words for text in texts) + tokens[:, :1].repeat(word_counts, axis=0)
    # A word here can be a whole message, which one unknown token does not make unknown.
    unknowns = sizes_of(np.concatenate([[0], np.cumsum(ids == unknown_id)])[words])
    flags = {"unknown_words": 2 * unknowns > sizes_of(words)}
    types = None
    if any(text.types for text in texts):
        types = np.concatenate([text.types or (0,) * len(text.ids) for text in texts])
    return Alignment(ids, tokens, ranges_of(word_counts), words, flags, frame, True, types)


def _pairs(groups: Iterable[Iterable[tuple[int, int]]]) -> Integers:
    return np.fromiter(chain.from_iterable(chain.from_iterable(groups)), np.int64).reshape(-1, 2)
