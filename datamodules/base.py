"""What all the DataModules share: batches, portions and standardisation."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Self, TypedDict

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor

from backbones.devices import choose_device
from backbones.text import Text
from datamodules.classes import control_labels
from datamodules.splitting import BALANCED, MONITOR_SPLITS, SPLITS
from datamodules.vectors.examples import EvaluationBatches, Examples, TrainingBatches
from datamodules.vectors.gathering import Statistics, Vectors, statistics_of
from datamodules.vectors.matrix import Matrix
from datamodules.vectors.sources import Source, fill_cache


class DataOptions(TypedDict, total=False):
    """The arguments that every `ProbeDataModule` takes, apart from `batch_size`."""

    min_steps: int
    standardise: bool
    seed: int
    controls: Sequence[str]
    accelerator: str
    whole_groups: bool


class BatchOptions(DataOptions, total=False):
    batch_size: int


class ProbeDataModule(LightningDataModule, ABC):
    """Serves batches of frozen vectors with their labels.

    `min_steps` repeats a small training set within an epoch. `standardise` scales features by the
    training data's mean and deviation. `seed` fixes the order of portions and batches. `controls`
    adds label sets after the real ones: `word_type`, `shuffle`. `whole_groups` keeps the examples
    of a group in one portion.
    """

    subtasks: Sequence[str] = ("",)
    """What each label set asks, where a task asks several things, such as one per position."""
    classes: Sequence[str] = ()
    sources: Sequence[Source] = ()
    """The layers whose vectors it serves. Bare tensors have none."""

    def __init__(
        self,
        *,
        batch_size: int = 24,
        min_steps: int = 50,
        standardise: bool = True,
        seed: int = 0,
        controls: Sequence[str] = (),
        accelerator: str = "auto",
        whole_groups: bool = False,
    ) -> None:
        super().__init__()
        self.batch_size = batch_size
        self.min_steps = min_steps
        self.standardise = standardise
        self.seed = seed
        self.controls = controls
        self.whole_groups = whole_groups
        self.test_split = "test"
        """The split that `Trainer.test` reads."""
        self.accelerator = accelerator
        self.portion: int | None = None
        """Train on only the first examples of one shuffled order. `PortionSchedule` sets it."""
        self.statistics: Statistics | None = None
        self.splits: dict[str, Examples] = {}
        self.counts: Counter[str] = Counter()
        self.source_counts: list[Counter[str]] = []

    @abstractmethod
    def build(self) -> dict[str, Examples]:
        """Make `train`, `dev`, `test` and any further tests, with real labels for each subtask.

        A split named `balanced`, if there is one, serves the loss curves in place of `test`.
        """

    def texts(self) -> Mapping[str, Sequence[Text]]:
        """By split, what `build` has the backbones read."""
        return {}

    def forms(self, split: str) -> Sequence[str]:
        """The text of each item, where a control or a baseline can look it up."""
        return ()

    def gold(self, split: str) -> object:
        """The right answers as JSON. With `forms`, they tell one test set from another."""
        return self.splits[split].labels[: len(self.subtasks)].tolist()

    @property
    def device(self) -> torch.device:
        """Chosen late, since a study may be planned on a host that has no GPU."""
        return choose_device(self.accelerator)

    def prepare_data(
        self, sources: Sequence[Source] | None = None, part: int = 0, parts: int = 1
    ) -> None:
        """Extract the vectors of `texts` that the cache lacks. `setup` then only reads them.

        A study passes all the `sources` that its banks will read, so that the model runs once. It
        may share the work out among its workers in `parts`.
        """
        fill_cache(sources or self.sources, self.texts(), self.device, part, parts)

    def setup(self, stage: str = "fit") -> None:
        if self.splits:
            return
        real = self.build()
        # Nothing is left to prepare. Lightning puts a barrier around an overridden `prepare_data`,
        # with no switch for it, and that hangs where only rank zero of a DDP training probes.
        vars(self)["prepare_data"] = LightningDataModule().prepare_data
        self.splits = {split: self._with_controls(split, real) for split in real}
        self.evaluation = _evaluation_of(self.splits)
        train = self.splits["train"]
        groups = train.groups if self.whole_groups else None
        groups = np.arange(len(train)) if groups is None else groups
        shuffled = np.random.default_rng(self.seed).permutation(groups.max() + 1)
        self._order = shuffled.argsort()[groups].argsort(stable=True)
        self.cuts = np.bincount(groups)[shuffled].cumsum()
        """The sizes that a portion may have."""

    def _with_controls(self, split: str, real: dict[str, Examples]) -> Examples:
        label_sets = [
            control_labels(control, labels, training_labels, self.forms(split), self.seed)
            for control in self.controls
            for labels, training_labels in zip(
                real[split].labels, real["train"].labels, strict=True
            )
        ]
        return replace(real[split], labels=np.stack([*real[split].labels, *label_sets]))

    @property
    def dim(self) -> int:
        """The size of a probe's input."""
        self.setup()
        train = self.splits["train"]
        return train.vectors.gather(train.rows[:1]).shape[-1]

    @property
    def train_size(self) -> int:
        return len(self._order)

    def label_set(self, subtask: int = 0, control: str | None = None) -> int:
        """The row of a batch's `labels` that holds one subtask's real or control labels."""
        return [None, *self.controls].index(control) * len(self.subtasks) + subtask

    def real_labels(self, split: str, subtask: int = 0) -> np.ndarray:
        """[items]."""
        return self.splits[split].labels[self.label_set(subtask)]

    def exported(self, part: str) -> dict[str, Tensor]:
        """What goes with the vectors of one of `texts`: `labels` [items], or [subtasks, items]."""
        self.setup()
        labels = self.splits[part].labels[: len(self.subtasks)]
        return {"labels": torch.from_numpy(labels).squeeze(0)}

    def training_labels(self) -> np.ndarray:
        """[label sets, items], of the portion that a fit now trains on."""
        train = self.splits["train"]
        return train.labels[:, train.items(self._order[: self.portion])]

    @property
    def other_tests(self) -> list[str]:
        return [name for name in self.splits if name not in (*SPLITS, *MONITOR_SPLITS)]

    @property
    def tests(self) -> list[str]:
        """The splits that are scored, with `test` last."""
        return [*self.other_tests, "test"]

    def tested_on(self, split: str) -> Self:
        """The same data, for a `Trainer.test` of another split."""
        other = copy(self)
        other.test_split = split
        return other

    def without_other_tests(self) -> Self:
        """The same data, without its transfer tests."""
        other = copy(self)
        other.splits = {
            name: self.splits[name] for name in self.splits if name not in self.other_tests
        }
        return other

    def with_vectors(self, matrices: Mapping[str, Tensor]) -> Self:
        """The same labels, with these [items, dim] by split as the one source, not standardised."""
        other = copy(self)
        other.splits = {
            split: Examples(
                Vectors([matrices[split]], None, self.device),
                np.arange(len(examples.rows)),
                examples.labels,
                examples.lengths,
                groups=examples.groups,
                weights=examples.weights,
            )
            for split, examples in self.splits.items()
            if split in matrices
        }
        other.evaluation = _evaluation_of(other.splits)
        return other

    def train_dataloader(self) -> TrainingBatches:
        ids = self._order[: self.portion]
        return TrainingBatches(
            self.splits["train"], ids, self.batch_size, self.min_steps, self.seed
        )

    def val_dataloader(self) -> EvaluationBatches:
        return self.evaluation["dev"]

    def test_dataloader(self) -> EvaluationBatches:
        return self.evaluation[self.test_split]

    def predict_dataloader(self) -> EvaluationBatches:
        return self.test_dataloader()

    def test_loss_batches(self) -> EvaluationBatches:
        """What DIBS and the learning curve take their test losses on."""
        return self.evaluation.get(BALANCED, self.evaluation["test"])

    def block(self, start: int, stop: int) -> EvaluationBatches:
        """The training examples that a portion of `stop` adds to one of `start`."""
        return EvaluationBatches(self.splits["train"], self._order[start:stop], keep=False)

    def fit_statistics(self, matrices: Sequence[Matrix], training_rows: np.ndarray) -> None:
        if self.standardise:
            self.statistics = statistics_of(matrices, training_rows)

    def vectors_of(self, matrices: Sequence[Matrix]) -> Vectors:
        return Vectors(matrices, self.statistics, self.device)


def _evaluation_of(splits: Mapping[str, Examples]) -> dict[str, EvaluationBatches]:
    return {
        split: EvaluationBatches(examples) for split, examples in splits.items() if split != "train"
    }
