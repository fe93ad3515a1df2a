"""Which tokens belong to which word, for many texts at once."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, groupby

import numpy as np
from numpy.typing import NDArray

from backbones.base import Pieces
from backbones.hf.architectures import Architecture
from backbones.hf.tokenizer import Frame, PlainTokenizer
from backbones.ranges import Integers, ranges_of, sizes_of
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
    is_framed: bool = False
    """Whether `ids` hold the model's special tokens already."""
    types: Integers | None = None
    """[tokens], if the texts are pairs and the model tells their parts apart."""

    def count(self, words: Integers) -> Counter[str]:
        """How many of these words each cause applies to. Causes that never do are left out."""
        return +Counter({cause: int(flag[words].sum()) for cause, flag in self.flags.items()})


def align(texts: Sequence[Text], tokenizer: PlainTokenizer) -> Alignment:
    """Give each word the tokens whose characters overlap its own, or else a stand-in token.

    Either all the texts bring their own `tokens`, or none does.
    """
    if given := [text.tokens for text in texts if text.tokens]:
        return _as_given(given, tokenizer.unknown_id)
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


def _as_given(texts: Sequence[Tokens], unknown_id: int | None) -> Alignment:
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
    return Alignment(ids, tokens, ranges_of(word_counts), words, flags, True, types)


def _pairs(groups: Iterable[Iterable[tuple[int, int]]]) -> Integers:
    return np.fromiter(chain.from_iterable(chain.from_iterable(groups)), np.int64).reshape(-1, 2)


CHUNK_CHARACTERS = 2_000_000
"""How much text is tokenised and sorted at a time, which bounds memory on any corpus."""


def aligned_chunks(
    texts: Sequence[Text], architecture: Architecture, tokenizer: PlainTokenizer, frame: Frame
) -> Iterator[tuple[list[int], Alignment]]:
    """Indices into `texts`, with those texts' tokens. An id that has no embedding is refused."""
    for chunk in _chunks(texts):
        alignment = align([texts[index] for index in chunk], tokenizer)
        highest = int(alignment.ids.max(initial=0))
        architecture.check_ids(max([highest, *frame.prefix, *frame.suffix]))
        yield chunk, alignment


def pieces_of(
    texts: Sequence[Text], architecture: Architecture, tokenizer: PlainTokenizer, frame: Frame
) -> Pieces:
    """The tokens of each word, as the vocabulary writes them."""
    found: dict[int, list[list[str]]] = {}
    counts, window = Counter[str](), architecture.window(None, tokenizer.tokenizer)
    for chunk, alignment in aligned_chunks(texts, architecture, tokenizer, frame):
        ids, places = np.unique(alignment.ids, return_inverse=True)
        spellings = np.array(tokenizer.tokenizer.convert_ids_to_tokens(ids.tolist()), object)
        tokens = spellings[places].tolist()
        words = [tokens[start:stop] for start, stop in alignment.word_tokens.tolist()]
        for index, (start, stop) in zip(chunk, alignment.text_words.tolist(), strict=True):
            found[index] = words[start:stop]
        counts += alignment.count(np.arange(len(alignment.word_tokens)))
        sizes = sizes_of(alignment.text_tokens) + len(frame) * (not alignment.is_framed)
        counts += Counter(windowed_texts=int((sizes > window).sum()))
    return Pieces([word for index in range(len(texts)) for word in found[index]], counts)


def _chunks(texts: Sequence[Text]) -> Iterator[list[int]]:
    """Runs of indices into `texts`, each of about `CHUNK_CHARACTERS`.

    Texts that bring their own tokens are kept apart from the others.
    """
    ends = list(accumulate(len(text.string) for text in texts))
    for _, run in groupby(range(len(texts)), key=lambda index: ends[index] // CHUNK_CHARACTERS):
        indices = sorted(run, key=lambda index: texts[index].tokens is None)
        for _, own in groupby(indices, key=lambda index: texts[index].tokens is None):
            yield list(own)
