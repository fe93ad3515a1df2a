"""Labels that carry no linguistic information, to show what a probe can learn by rote."""

import hashlib
from collections.abc import Callable, Sequence

import numpy as np

from datamodules.examples import NO_TARGET


def word_type_labels(
    forms: Sequence[str], labels: np.ndarray, frequencies: np.ndarray, seed: int
) -> np.ndarray:
    """Hewitt and Liang (2019): each form keeps one label, drawn by the training frequencies."""

    def draw(form: str) -> float:
        digest = hashlib.blake2b(f"{seed} {form}".encode(), digest_size=6).digest()
        return int.from_bytes(digest) / 2**48

    draws = {form: draw(form) for form in set(forms)}
    bounds = frequencies.cumsum() / frequencies.sum()
    drawn = bounds.searchsorted([draws[form] for form in forms], side="right")
    return np.where(labels == NO_TARGET, NO_TARGET, drawn)


def shuffled_labels(
    forms: Sequence[str], labels: np.ndarray, frequencies: np.ndarray, seed: int
) -> np.ndarray:
    """The real labels, permuted over the words of their split."""
    shuffled, scored = labels.copy(), labels != NO_TARGET
    shuffled[scored] = np.random.default_rng([seed, len(labels)]).permutation(labels[scored])
    return shuffled


CONTROLS: dict[str, Callable[[Sequence[str], np.ndarray, np.ndarray, int], np.ndarray]] = {
    "word_type": word_type_labels,
    "shuffle": shuffled_labels,
}
