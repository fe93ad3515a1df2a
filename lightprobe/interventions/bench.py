"""What an intervention is given to work with."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from backbones.editor import Editor
from datamodules.base import ProbeDataModule
from lightprobe.config.schema import Config
from lightprobe.inference.saved_probe import SavedProbe
from lightprobe.interventions.passages import Passages
from lightprobe.tasks.base import TrainedTask


class Subject(NamedTuple):
    """One cell of a bank."""

    config: Config
    source: int
    """The place of its layer among the data's sources."""
    layer: int
    probe: SavedProbe


@dataclass(frozen=True)
class Bench:
    task: TrainedTask[ProbeDataModule]
    data: ProbeDataModule
    """The first fold."""
    passages: Passages
    editor: Editor

    @property
    def config(self) -> Config:
        """What the bank's cells share."""
        return self.task.config

    def stored(self, split: str, source: int) -> tuple[Tensor, Tensor]:
        """The vectors [rows, dim] as the model gave them, and the row of each label [items]."""
        examples = self.data.splits[split]
        return examples.vectors.matrices[source], torch.from_numpy(examples.labelled_rows.copy())
