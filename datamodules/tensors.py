"""The DataModule for vectors that are already at hand, each with a class or a number."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from datamodules.base import ProbeDataModule
from datamodules.classes import number_classes
from datamodules.examples import Examples

Labels = Mapping[str, Sequence[Any]]
"""By split: names of classes, or floats to predict."""


class ItemDataModule(ProbeDataModule):
    """One vector and one label per example. A subclass says where the vectors come from."""

    def __init__(self, labels: Labels, origin: object, **options: Any) -> None:
        super().__init__(**options)
        self.names = labels
        if isinstance(labels["train"][0], float):
            self.labels = {split: np.array(part, np.float32) for split, part in labels.items()}
        else:
            self.classes, self.labels, self.counts = number_classes(labels, origin)
        self.counts.update({f"{split}_examples": len(part) for split, part in labels.items()})

    def examples_of(
        self, matrices: Mapping[str, Sequence[Tensor]], groups: Mapping[str, np.ndarray]
    ) -> dict[str, Examples]:
        """matrices: by split, one [examples, dim] per source. groups: by split, [examples]."""
        rows = {split: np.arange(len(labels)) for split, labels in self.labels.items()}
        self.fit_statistics(matrices["train"], rows["train"])
        return {
            split: Examples(
                self.vectors_of(matrices[split]),
                rows[split],
                labels[np.newaxis],
                np.ones_like(rows[split]),
                groups=groups.get(split),
            )
            for split, labels in self.labels.items()
        }


class TensorDataModule(ItemDataModule):
    """`vectors` [examples, dim] and `labels`, each by split: `train`, `dev` and `test`.

    The other options are those of `ProbeDataModule`.
    """

    def __init__(self, vectors: Mapping[str, Tensor], labels: Labels, **options: Any) -> None:
        super().__init__(labels, "the tensors", **options)
        self.vectors = vectors

    def build(self) -> dict[str, Examples]:
        return self.examples_of({split: [part] for split, part in self.vectors.items()}, {})
