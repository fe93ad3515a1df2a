"""A test split as running text, with the class of each word."""

from dataclasses import dataclass, field

import numpy as np

from backbones.ranges import Integers, members_of, ranges_of, sizes_of
from backbones.scoring import Prompt
from backbones.text import Text
from datamodules.base import ProbeDataModule
from datamodules.tables.datamodule import TableDataModule
from datamodules.tables.related import group_numbers
from datamodules.treebanks.sentences import TaggingDataModule
from datamodules.vectors.examples import NO_TARGET
from lightprobe_core.errors import UserError


@dataclass(frozen=True)
class Passages:
    texts: list[Text]
    groups: Integers
    """[texts]: what the bootstrap draws."""
    classes: Integers
    """[words], with the texts laid end to end. `NO_TARGET` where a word has no class."""
    prompts: list[Prompt] = field(default_factory=list)
    """For each row of a table."""
    has_chats: bool = False


def passages_of(data: ProbeDataModule) -> Passages:
    if isinstance(data, TableDataModule):
        return _of_table(data)
    if not isinstance(data, TaggingDataModule):
        raise UserError("interventions need a tag for each word, or a table of labelled texts.")
    texts = data.texts()["test"]
    return Passages(texts, np.arange(len(texts)), data.labels["test"])


def _of_table(data: TableDataModule) -> Passages:
    part, words = data.words_of("test")
    located, rows = data.located[part], data.table.splits["test"]
    if located.second_words is not None:
        raise UserError("interventions need one vector for each label, and two spans have two.")
    # Under cross-validation, the part holds the texts of the other splits too.
    of_texts = ranges_of(np.array([len(text.words) for text in located.texts]))
    owners = np.searchsorted(of_texts[:, 1], words[:, 0], side="right")
    tested, first_rows = np.unique(owners, return_index=True)
    classes = np.full(of_texts[-1, 1], NO_TARGET)
    if data.classes:
        classes[members_of(words)] = data.labels["test"].repeat(sizes_of(words))
    within = (words - of_texts[owners, :1]).tolist()
    return Passages(
        [located.texts[index] for index in tested],
        group_numbers(rows)[first_rows],
        classes[members_of(of_texts[tested])],
        [Prompt(located.texts[n], (a, b)) for n, (a, b) in zip(owners, within, strict=True)],
        any(row.chat for row in rows),
    )
