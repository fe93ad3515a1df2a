"""From the names of classes to their numbers."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from datamodules.vectors.examples import NO_TARGET
from lightprobe.core.errors import UserError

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
