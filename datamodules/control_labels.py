"""Labels that carry no linguistic information, to show what a probe can learn by rote."""

import hashlib
from collections.abc import Sequence

import numpy as np

from datamodules.vectors.examples import NO_TARGET


def control_labels(
    control: str, labels: np.ndarray, training_labels: np.ndarray, forms: Sequence[str], seed: int
) -> np.ndarray:
    """Stand-ins for one split's `labels`. Both they and `forms` are [items].

    `word_type` (Hewitt and Liang 2019) gives each form one label, drawn by the training
    frequencies. `shuffle` permutes the real labels.
    """
    result, scored = labels.copy(), has_target(labels)
    if control == "shuffle":
        result[scored] = np.random.default_rng([seed, len(labels)]).permutation(labels[scored])
    elif control == "word_type":
        draws = {form: _draw(form, seed) for form in set(forms)}
        pool = np.sort(training_labels[has_target(training_labels)])
        places = (np.array([draws[form] for form in forms]) * len(pool)).astype(int)
        result[scored] = pool[places][scored]
    else:
        raise ValueError(f"{control!r} is no control on labels: use word_type or shuffle.")
    return result


def has_target(labels: np.ndarray) -> np.ndarray:
    """Classes are integers, of which one means no target. A real number is always a target."""
    return (labels != NO_TARGET) | (labels.dtype.kind == "f")


def _draw(form: str, seed: int) -> float:
    """A number in [0, 1) that is the same in every process and on every split."""
    text = f"{seed} {form}".encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=6).digest()) / 2**48
