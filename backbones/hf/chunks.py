"""Tokenising any number of texts, a chunk at a time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby

import numpy as np

from backbones.base import Pieces
from backbones.hf.alignment import Alignment, align
from backbones.hf.architectures import Architecture
from backbones.hf.tokenizing import Frame, PlainTokenizer
from backbones.ranges import sizes_of
from backbones.text import Text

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
