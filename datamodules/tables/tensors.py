"""The DataModule for vectors that are already at hand, each with a class or a number."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

import numpy as np
from torch import Tensor

from datamodules.base import BatchOptions, ProbeDataModule
from datamodules.classes import Labelled, number_classes
from datamodules.tables.rows import Label
from datamodules.vectors.examples import Examples
from lightprobe.core.errors import UserError

Labels = Mapping[str, Sequence[Label]]
"""By split: names of classes, floats to predict, or tuples of a float for each head."""


def label_array(labels: Any) -> np.ndarray:
    """[examples], from a list, an array, a frame of one column, or tensors on any device."""
    if isinstance(labels, list | tuple):
        labels = [own.tolist() if isinstance(own, Tensor) else own for own in labels]
    found = np.asarray(labels.tolist() if isinstance(labels, Tensor) else labels)
    return found[:, 0] if found.shape[1:] == (1,) else found


class ItemDataModule(ProbeDataModule, Labelled):
    """One vector and one label per example. A subclass says where the vectors come from.

    `labels` holds [examples] by split, or [heads, examples] for several quantities. `also_known`
    are classes that get a number even if training lacks them.
    """

    def __init__(
        self,
        labels: Labels,
        origin: object,
        also_known: Sequence[str] = (),
        **options: Unpack[BatchOptions],
    ) -> None:
        super().__init__(**options)
        self.names = labels
        if isinstance(labels["train"][0], float | tuple):
            self.labels = {
                split: np.array(part, np.float32).T.copy() for split, part in labels.items()
            }
        else:
            names = {split: [*map(str, part)] for split, part in labels.items()}
            train, seen = names["train"], set(names["train"])
            padded = {**names, "train": [*train, *also_known]}
            self.classes, self.labels, _ = number_classes(padded, origin)
            self.labels["train"] = self.labels["train"][: len(train)]
            self.counts += Counter(
                f"{split}_unseen_labels"
                for split, part in labels.items()
                for name in part
                if name not in seen
            )
        self.counts.update({f"{split}_examples": len(part) for split, part in labels.items()})

    def gold(self, split: str) -> object:
        return self.names[split]

    def examples_of(
        self, matrices: Mapping[str, Sequence[Tensor]], groups: Mapping[str, np.ndarray]
    ) -> dict[str, Examples]:
        """matrices: by split, one [examples, dim] per source. groups: by split, [examples]."""
        rows = {split: np.arange(len(names)) for split, names in self.names.items()}
        self.fit_statistics(matrices["train"], rows["train"])
        return {
            split: Examples(
                self.vectors_of(matrices[split]),
                rows[split],
                np.atleast_2d(labels),
                np.ones_like(rows[split]),
                groups=groups.get(split),
            )
            for split, labels in self.labels.items()
        }


class TensorDataModule(ItemDataModule):
    """`vectors` [examples, dim] and `labels`, each by split: `train`, `dev` and `test`.

    Floats are predicted as quantities, and other labels as classes. The other options are those of
    `ProbeDataModule`.
    """

    def __init__(
        self,
        vectors: Mapping[str, Tensor],
        labels: Mapping[str, Any],
        **options: Unpack[BatchOptions],
    ) -> None:
        arrays = {split: label_array(part) for split, part in labels.items()}
        for split, part in arrays.items():
            if (count := len(vectors.get(split, ()))) != len(part):
                raise UserError(f"{split}: {count:,} vectors for {len(part):,} labels.")
        kind: Callable[[Any], Label] = float if arrays["train"].dtype.kind == "f" else str
        names = {split: list(map(kind, part.tolist())) for split, part in arrays.items()}
        super().__init__(names, "the tensors", **options)
        self.vectors = {split: part.detach().cpu() for split, part in vectors.items()}

    def build(self) -> dict[str, Examples]:
        return self.examples_of({split: [part] for split, part in self.vectors.items()}, {})
