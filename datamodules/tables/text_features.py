"""What the surface of a text gives, with no model: TF-IDF of its word and character n-grams."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

import numpy as np
from scipy import sparse

from datamodules.tables.rows import Row

MAX_FEATURES = 50_000
"""Of each kind of n-gram."""
# Counting n-grams takes far more memory than the result, so only about this much text is counted
# at a time, and the vocabulary comes from one such sample of the training rows.
CHUNK_CHARACTERS = 2_000_000
# Where all the rows together could exceed this, each keeps only its heaviest n-grams.
MAX_ENTRIES = 50_000_000

_GAP = "\ue000"
_KINDS = (
    {"analyzer": "word", "ngram_range": (1, 2), "token_pattern": r"\w+|\S"},
    {"analyzer": "char", "ngram_range": (1, 4), "lowercase": False},
)


def text_features(splits: Mapping[str, Sequence[Row]]) -> dict[str, sparse.csr_matrix]:
    """By split, [rows, features] in float32. Only `train` decides the features and their weights.

    Where labels are about marked parts, those and their contexts have separate features.
    """
    from sklearn.feature_extraction.text import TfidfVectorizer

    train = splits["train"]
    views = [_marked, _context] if any(row.marked != row.text for row in train) else [_marked]
    if train[0].second_span:
        views.append(_second)
    order = np.random.default_rng(0).permutation(len(train))
    sample = _chunks([train[index] for index in order])[0]
    fitted: list[tuple[Callable[[Row], str], TfidfVectorizer]] = []
    for view in views:
        for kind in _KINDS:
            vectorizer = TfidfVectorizer(
                **kind, max_features=MAX_FEATURES, sublinear_tf=True, dtype=np.float32
            )
            fitted.append((view, vectorizer.fit(map(view, sample))))
    most = max(MAX_ENTRIES // (len(fitted) * sum(map(len, splits.values()))), 1)

    def features(rows: Sequence[Row]) -> sparse.csr_matrix:
        blocks = [_heaviest(tfidf.transform(map(view, rows)), most) for view, tfidf in fitted]
        return sparse.hstack(blocks, format="csr")

    return {
        split: sparse.vstack([features(chunk) for chunk in _chunks(rows)], format="csr")
        for split, rows in splits.items()
    }


def _marked(row: Row) -> str:
    """The spaces let n-grams tell how a text begins and ends."""
    return f" {row.marked} "


def _second(row: Row) -> str:
    return f" {row.text[slice(*row.second_span or (0, 0))]} "


def _context(row: Row) -> str:
    """The gap lets n-grams tell what stands next to the marked part, and on which side."""
    return f" {row.text[: row.span[0]]}{_GAP}{row.text[row.span[1] :]} "


def _chunks(rows: Sequence[Row]) -> list[Sequence[Row]]:
    chunk_of = np.cumsum([len(row.text) for row in rows]) // CHUNK_CHARACTERS
    return [
        rows[start:stop]
        for start, stop in pairwise([0, *np.flatnonzero(np.diff(chunk_of)) + 1, len(rows)])
    ]


def _heaviest(matrix: sparse.csr_matrix, most: int) -> sparse.csr_matrix:
    for row in np.flatnonzero(np.diff(matrix.indptr) > most):
        weights = matrix.data[matrix.indptr[row] : matrix.indptr[row + 1]]
        weights[weights.argpartition(-most)[:-most]] = 0
    matrix.eliminate_zeros()
    return matrix
