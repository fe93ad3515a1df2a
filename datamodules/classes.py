"""Labels as numbers: those of the classes, and the controls that stand in for them."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from datamodules.vectors.examples import NO_TARGET
from lightprobe_core.errors import UserError

MAX_CLASSES = 10_000


class Numbered(NamedTuple):
    classes: list[str]
    labels: dict[str, np.ndarray]
    """By split. A class that training never saw is numbered `len(classes)`."""
    counts: Counter[str]


class Labelled:
    """Data whose classes have been numbered. With quantities, it has no classes."""

    classes: Sequence[str]
    labels: dict[str, np.ndarray]
    """By split."""

    def make_positive(self, name: str) -> None:
        """Of two classes, put this one second, where thresholds and directions look for it."""
        if len(self.classes) != 2 or name not in self.classes:
            found = ", ".join(map(repr, self.classes[:10])) or "numbers"
            raise UserError(f"data.positive_class must be one of two classes. The labels: {found}.")
        if name == self.classes[0]:
            self.classes = self.classes[::-1]
            self.labels = {
                split: np.where(np.isin(labels, (0, 1)), 1 - labels, labels)
                for split, labels in self.labels.items()
            }


def number_classes(
    names: Mapping[str, Sequence[str]], origin: object, unlabelled: str | None = None
) -> Numbered:
    """The classes are those of the training split, in sorted order."""
    classes = sorted(name for name in set(names["train"]) if name != unlabelled)
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise UserError(
            f"A classifier needs 2 to {MAX_CLASSES:,} classes, and the training data of "
            f"{origin} has {len(classes):,}."
        )
    ids = {unlabelled: NO_TARGET} | {name: index for index, name in enumerate(classes)}
    labels, counts = {}, Counter[str]()
    for split, part in names.items():
        labels[split] = np.array([ids.get(name, len(classes)) for name in part])
        counts[f"{split}_unlabelled_words"] = int((labels[split] == NO_TARGET).sum())
        counts[f"{split}_unseen_labels"] = int((labels[split] == len(classes)).sum())
    return Numbered(classes, labels, +counts)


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
