"""What an intervention is, and how those that a config names are checked and run."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from backbones.editor import Editor
from backbones.ranges import Integers, members_of, ranges_of, sizes_of
from backbones.scoring import ProbedText
from backbones.text import Text
from datamodules.base import ProbeDataModule
from datamodules.tables.datamodule import TableDataModule
from datamodules.tables.related import group_numbers
from datamodules.treebanks.sentences import TaggingDataModule
from datamodules.vectors.examples import NO_TARGET
from datamodules.vectors.sources import Source
from lightprobe.config import registry
from lightprobe.config.schema import Config
from lightprobe.inference.saved_probe import SavedProbe
from lightprobe.interventions.replies import read_prompts
from lightprobe.tasks.base import AnyTask, TrainedTask
from lightprobe_core.errors import UserError

Measured = dict[str, Any]
"""An entry of `interventions` in `results.json`.

It has `intervals`, `chance_bits`, a `verdict` and its `reason`.
"""


class ProbedLayer(NamedTuple):
    """One cell of a bank: the layer to edit, and the probe that read it."""

    config: Config
    source: int
    """The place of the layer among the data's sources."""
    layer: int
    probe: SavedProbe


class Intervention(ABC):
    """One is made for each bank, whose cells share their clean passes through the model."""

    description: str
    """For a report's methods paragraph."""
    effect: str
    control: str
    """The keys of its two leading numbers, which tables and figures set side by side."""
    unit: str
    doing: str
    """As in "by erasing"."""
    control_label: str

    def __init__(
        self, task: TrainedTask[ProbeDataModule], data: ProbeDataModule, editor: Editor
    ) -> None:
        """Refuses data or a model that it cannot serve, and extracts and loads nothing.

        `data` is the task's first fold.
        """
        self.task, self.data, self.editor = task, data, editor
        self.passages = _passages_of(data)

    @abstractmethod
    def measure(self, cells: Sequence[ProbedLayer]) -> list[Measured]:
        """One result for each. It is empty if there is nothing to measure."""

    @classmethod
    @abstractmethod
    def finding(cls, measured: Mapping[str, Any]) -> str:
        """What a result says, in plain sentences."""


def check_interventions(task: AnyTask, source: Source) -> None:
    """Refuse a model or data that they cannot run on. No weights are loaded."""
    if task.config.interventions and isinstance(task, TrainedTask):
        data = next(task.folds([source], ()))
        editor = source.backbone.editor(torch.device("cpu"))
        for kind in registry.interventions_of(task.config.interventions).values():
            kind(task, data, editor)
        if task.config.steer.prompts:
            read_prompts(task.config, source.backbone, task.reads_chats)


def intervene(
    task: TrainedTask[ProbeDataModule], cells: Sequence[tuple[Config, Source, SavedProbe]]
) -> list[dict[str, Measured]]:
    """For each cell of a bank, its results by intervention. An eraser is left in its probe."""
    by_layer = {source.layer: source for _, source, _ in cells}
    layers, sources = list(by_layer), list(by_layer.values())
    probed = [
        ProbedLayer(config, layers.index(source.layer), source.layer, probe)
        for config, source, probe in cells
    ]
    data = next(task.folds(sources, ()))
    editor = sources[0].backbone.editor(data.device)
    data.setup()
    for examples in data.splits.values():
        examples.vectors.leave_gpu()
    found = {
        name: kind(task, data, editor).measure(probed)
        for name, kind in registry.interventions_of(task.config.interventions).items()
    }
    return [
        {name: found[name][index] for name in found if found[name][index]}
        for index in range(len(cells))
    ]


@dataclass(frozen=True)
class Passages:
    """A test split as running text, with the class of each word."""

    texts: list[Text]
    groups: Integers
    """[texts]: what the bootstrap draws."""
    classes: Integers
    """[words], with the texts laid end to end. `NO_TARGET` where a word has no class."""
    prompts: list[ProbedText] = field(default_factory=list)
    """For each row of a table."""
    has_chats: bool = False


def _passages_of(data: ProbeDataModule) -> Passages:
    if isinstance(data, TableDataModule):
        return _table_passages(data)
    if not isinstance(data, TaggingDataModule):
        raise UserError("interventions need a tag for each word, or a table of labelled texts.")
    texts = data.texts()["test"]
    return Passages(texts, np.arange(len(texts)), data.labels["test"])


def _table_passages(data: TableDataModule) -> Passages:
    part, words = data.words_of("test")
    located, rows = data.located[part], data.table.splits["test"]
    if located.second_words is not None:
        raise UserError("interventions need one vector for each label, and two spans have two.")
    # Under cross-validation, the part holds the texts of the other splits too.
    text_ranges = ranges_of(np.array([len(text.words) for text in located.texts]))
    text_of_row = np.searchsorted(text_ranges[:, 1], words[:, 0], side="right")
    tested, first_rows = np.unique(text_of_row, return_index=True)
    classes = np.full(text_ranges[-1, 1], NO_TARGET)
    if data.classes and len(data.subtasks) == 1:
        classes[members_of(words)] = data.labels["test"].repeat(sizes_of(words))
    within = zip(text_of_row, (words - text_ranges[text_of_row, :1]).tolist(), strict=True)
    return Passages(
        [located.texts[index] for index in tested],
        group_numbers(rows)[first_rows],
        classes[members_of(text_ranges[tested])],
        [ProbedText(located.texts[text], (start, stop)) for text, (start, stop) in within],
        data.locator.chat or any(row.chat for row in rows),
    )
