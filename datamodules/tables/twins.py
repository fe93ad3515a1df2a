"""Finding held-out rows that differ from a training row by only a word or two."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from datamodules.tables.copies import plain_text
from datamodules.tables.rows import UNSPACED, Row

MANY_TWINS = 0.25
"""The share above which a split deserves a warning."""

# Twins have most of their words in common. So do texts from one template, so twins must also be
# alike when rare words weigh most.
MIN_SHARED_WORDS = 3
MIN_SHARED_SHARE = 0.7
MIN_COSINE = 0.6

SAMPLE = 500
BLOCK = 4096

_WORD = rf"[^\W{UNSPACED}]+|\S"


class Twins(NamedTuple):
    share: float
    example: tuple[Row, Row] | None
    """A held-out row and its twin in training: a pair of middling likeness."""


def near_twins(train: Sequence[Row], held_out: Sequence[Row]) -> Twins:
    """The share of `held_out`, or of a fixed sample of it, with a near twin in `train`.

    A copy of a row of `train` does not count.
    """
    from sklearn.feature_extraction.text import HashingVectorizer

    known = {plain_text(row): row for row in train}
    rows = list(known.values())
    texts = [row.text for row in rows]
    sample = [
        held_out[index] for index in np.random.default_rng(0).permutation(len(held_out))[:SAMPLE]
    ]
    if not (new := [row for row in sample if plain_text(row) not in known]):
        return Twins(0.0, None)
    words = HashingVectorizer(token_pattern=_WORD, binary=True, norm=None, dtype=np.float32)
    ours, theirs = words.transform(row.text for row in new), words.transform(texts)
    weights = np.log((len(texts) + 1) / (theirs.getnnz(0) + 0.5), dtype=np.float32) ** 2
    weighted = ours.multiply(weights).tocsr()
    best, twins = np.zeros(len(new)), np.zeros(len(new), int)
    for start in range(0, len(texts), BLOCK):
        block = theirs[start : start + BLOCK]
        shared = (ours @ block.T).toarray()
        longer = np.maximum.outer(ours.getnnz(1), block.getnnz(1))
        cosines = (weighted @ block.T).toarray() / np.sqrt(
            np.outer(ours @ weights, block @ weights)
        )
        cosines[shared < np.maximum(MIN_SHARED_SHARE * longer, MIN_SHARED_WORDS)] = 0
        twins = np.where(cosines.max(1) > best, start + cosines.argmax(1), twins)
        best = np.maximum(best, cosines.max(1))
    if not (count := int((best >= MIN_COSINE).sum())):
        return Twins(0.0, None)
    middle = np.argsort(-best)[count // 2]
    return Twins(count / len(sample), (new[middle], rows[twins[middle]]))
