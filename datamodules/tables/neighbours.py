"""Texts that are alike: mutual nearest neighbours, and near duplicates of training rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from datamodules.tables.rows import UNSPACED, Row, plain_text

LARGEST_FAMILY = 8
CLEAR_GAP = 1.3
"""In a family of over two, each member's cosine with the others is this many times any outside."""

HASHES = 32
SORT_DEPTH = 6
"""How many hashes one ordering of the texts looks at."""
# In each ordering a text meets the next few. Few texts can afford to meet more.
MEETINGS = 50_000
MAX_REACH = 32
CANDIDATES = 10
"""For each text, the fewest others that have their cosine with it worked out."""
BLOCK_ENTRIES = 2_000_000

_WORD = rf"[^\W{UNSPACED}]+|[{UNSPACED}]"

MANY_NEAR_DUPLICATES = 0.25
"""The share above which a split deserves a warning."""

# Near duplicates have most of their words in common. So do texts from one template, so they must
# also be alike when rare words weigh most.
MIN_SHARED_WORDS = 3
MIN_SHARED_SHARE = 0.7
MIN_COSINE = 0.6

SAMPLED_ROWS = 500
BLOCK_ROWS = 4096

_WORD_OR_MARK = rf"[^\W{UNSPACED}]+|\S"


def families(texts: Sequence[str], largest: int = LARGEST_FAMILY) -> np.ndarray:
    """[texts]: one number for each set whose members are nearer to each other than to the rest.

    A set of two is a pair of mutual nearest neighbours. Such sets nest and never chain. Nearness is
    the cosine of word TF-IDF with sublinear counts. Time and memory grow linearly, at the price of
    missing some neighbours that have little in common.
    """
    family = np.arange(len(texts))
    if largest < 2:
        return family
    nearest, cosines = _nearest(_word_vectors(texts), largest)
    # The members of a set have one and the same sum of tags over themselves and their nearest.
    tags = np.random.default_rng(0).integers(2**64, size=len(texts), dtype=np.uint64)
    sums = tags.copy()
    for size in range(2, largest + 1):
        sums += tags[nearest[:, size - 2]]
        inside, outside = cosines[:, size - 2], cosines[:, size - 1]
        [rows] = np.nonzero(inside > (0 if size == 2 else CLEAR_GAP * outside))
        _, first, which, counts = np.unique(sums[rows], True, True, True)
        is_whole = counts[which] == size
        family[rows[is_whole]] = rows[first[which[is_whole]]]
    return family


def _word_vectors(texts: Sequence[str]) -> csr_array:
    """[texts, words], each of length 1. A text without a word is all zeros."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    words = TfidfVectorizer(token_pattern=_WORD, sublinear_tf=True, dtype=np.float32)
    if not any(map(words.build_analyzer(), texts)):
        return csr_array((len(texts), 1), dtype=np.float32)
    return csr_array(words.fit_transform(texts)).sorted_indices()


def _nearest(vectors: csr_array, most: int) -> tuple[np.ndarray, np.ndarray]:
    """[texts, most] twice: each one's neighbours from the nearest, and their cosines or else 0."""
    count = vectors.shape[0]
    first, second = _candidates(_signatures(vectors))
    found = np.tile(_cosines(vectors, first, second), 2)
    # In this order, a tie goes to the earlier text.
    rows, others = np.r_[second, first], np.r_[first, second]
    is_kept = (ranks := _ranks(rows, found)) < most
    places = rows[is_kept], ranks[is_kept]
    nearest, cosines = np.zeros((count, most), int), np.zeros((count, most), np.float32)
    nearest[places], cosines[places] = others[is_kept], found[is_kept]
    return nearest, cosines


def _signatures(vectors: csr_array) -> np.ndarray:
    """[texts, HASHES] of a weighted MinHash: each is one of the text's words, or negative if none.

    A word is drawn in proportion to its squared weight, by a race that all texts run with the same
    random numbers. So two texts agree more often the nearer they are, and mostly on rare words.
    """
    count, random = vectors.shape[0], np.random.default_rng(0)
    signatures = np.tile(-1 - np.arange(count, dtype=np.int32), (HASHES, 1))
    sizes, slowness = np.diff(vectors.indptr), vectors.data**-2
    starts, rows = vectors.indptr[:-1][sizes > 0], np.arange(count, dtype=np.int32).repeat(sizes)
    for drawn in signatures:
        draws = random.standard_exponential(vectors.shape[1], np.float32)
        times = draws[vectors.indices] * slowness
        [winners] = np.nonzero(times == np.minimum.reduceat(times, starts).repeat(sizes[sizes > 0]))
        drawn[rows[winners]] = vectors.indices[winners]
    return np.ascontiguousarray(signatures.T)


def _candidates(signatures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[pairs] twice. Sorted by a few hashes, like texts lie side by side; each keeps the likest."""
    count, random, found = len(signatures), np.random.default_rng(0), []
    reach = min(max(MEETINGS // count, 1), MAX_REACH)
    # One key of 64 bits sorts many times faster than several: the first hash, and a part of others.
    bits = 32 // (SORT_DEPTH - 1)
    for start in range(HASHES):
        keys = signatures[:, start].astype(np.int64)
        for step in range(1, SORT_DEPTH):
            keys = keys << bits | signatures[:, (start + step) % HASHES] & (2**bits - 1)
        shuffled = random.permutation(count)
        order = shuffled[np.argsort(keys[shuffled], kind="stable")]
        leading = signatures[order, start]
        for step in range(1, reach + 1):
            [places] = np.nonzero(leading[step:] == leading[:-step])
            ends = order[places], order[places + step]
            found.append(np.minimum(*ends) * count + np.maximum(*ends))
    pairs = np.sort(np.concatenate(found))
    first, second = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], count)
    agreed = np.zeros(len(first), np.int8)
    for start in range(0, len(first), step := BLOCK_ENTRIES // HASHES):
        block = slice(start, start + step)
        agreed[block] = (signatures[first[block]] == signatures[second[block]]).sum(1)
    ranks = _ranks(np.r_[first, second], np.r_[agreed, agreed])
    is_kept = (ranks < max(CANDIDATES, reach)).reshape(2, -1).any(0)
    return first[is_kept], second[is_kept]


def _ranks(rows: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """[entries]: each one's place among those of its row, with 0 for the highest score."""
    order = np.lexsort((-scores, rows))
    sizes = np.bincount(rows)
    ranks = np.empty(len(rows), np.int32)
    ranks[order] = np.arange(len(rows)) - (np.cumsum(sizes) - sizes).repeat(sizes)
    return ranks


def _cosines(vectors: csr_array, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    cosines = np.zeros(len(first), np.float32)
    step = max(BLOCK_ENTRIES * vectors.shape[0] // max(vectors.nnz, 1), 1)
    for start in range(0, len(first), step):
        block = slice(start, start + step)
        cosines[block] = vectors[first[block]].multiply(vectors[second[block]]).sum(axis=1)
    return cosines


class NearDuplicates(NamedTuple):
    share: float
    example: tuple[Row, Row] | None
    """A held-out row and its near duplicate in training: a pair of middling likeness."""


def near_duplicates(train: Sequence[Row], held_out: Sequence[Row]) -> NearDuplicates:
    """The share of `held_out`, or of a fixed sample of it, with a near duplicate in `train`.

    A copy of a row of `train` does not count.
    """
    from sklearn.feature_extraction.text import HashingVectorizer

    known = {plain_text(row): row for row in train}
    rows = list(known.values())
    texts = [row.text for row in rows]
    sample = [
        held_out[index]
        for index in np.random.default_rng(0).permutation(len(held_out))[:SAMPLED_ROWS]
    ]
    if not (new := [row for row in sample if plain_text(row) not in known]):
        return NearDuplicates(0.0, None)
    words = HashingVectorizer(token_pattern=_WORD_OR_MARK, binary=True, norm=None, dtype=np.float32)
    ours, theirs = words.transform(row.text for row in new), words.transform(texts)
    weights = np.log((len(texts) + 1) / (theirs.getnnz(0) + 0.5), dtype=np.float32) ** 2
    weighted = ours.multiply(weights).tocsr()
    best, nearest = np.zeros(len(new)), np.zeros(len(new), int)
    for start in range(0, len(texts), BLOCK_ROWS):
        block = theirs[start : start + BLOCK_ROWS]
        shared = (ours @ block.T).toarray()
        longer = np.maximum.outer(ours.getnnz(1), block.getnnz(1))
        cosines = (weighted @ block.T).toarray() / np.sqrt(
            np.outer(ours @ weights, block @ weights)
        )
        cosines[shared < np.maximum(MIN_SHARED_SHARE * longer, MIN_SHARED_WORDS)] = 0
        nearest = np.where(cosines.max(1) > best, start + cosines.argmax(1), nearest)
        best = np.maximum(best, cosines.max(1))
    if not (count := int((best >= MIN_COSINE).sum())):
        return NearDuplicates(0.0, None)
    middle = np.argsort(-best)[count // 2]
    return NearDuplicates(count / len(sample), (new[middle], rows[nearest[middle]]))
