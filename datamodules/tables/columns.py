"""Which column of a table holds what."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from datamodules.formats.table_files import Wanted
from datamodules.tables.rows import MARKS
from datamodules.tables.split_column import DEFAULT
from lightprobe.core.errors import UserError

_HINTS = {
    r"(group|pair|cluster|doc|document)[-_ ]?id|group|pair": (
        "To keep rows that share a value in one split, set data.group_column={}."
    ),
    r"split|partition|subset|(is|in)[-_ ]?(train|dev|val|valid|test)": (
        "To take the splits from it, set data.split_column={}."
    ),
    r"text[-_ ]?(pair|b|2)|sentence[-_ ]?2": "The model reads only data.text_column.",
}


@dataclass(frozen=True)
class Columns:
    text: str
    labels: tuple[str, ...]
    span: str
    group: str = ""
    split: str = ""
    guess_split: bool = False
    """Whether to read the default split column, if the file has it and it serves nothing else."""

    def __post_init__(self) -> None:
        labels = [name.casefold() for name in self.labels]
        if not labels or len(set(labels)) < len(labels):
            raise UserError("data.label_column must name one or more columns, each of them once.")
        for key, name in {"text": self.text, "group": self.group, "split": self.split}.items():
            if name and name.casefold() in labels:
                raise UserError(f"data.{key}_column and data.label_column are both {name!r}.")

    @property
    def wanted(self) -> Wanted:
        """What a row may leave out is optional here. `check` sees that the file has it."""
        named = [self.text, *self.labels, *[self.span] * (self.span != "span")]
        required = [name for name in named if len(self.labels) == 1 or name not in self.labels]
        marks = [name for name in MARKS if name not in map(str.casefold, named)]
        optional = [*self.labels, *marks, *filter(None, [self.group, self.split])]
        guess = self.guess_split and DEFAULT not in map(str.casefold, required + optional)
        return Wanted(required, optional, [DEFAULT] * guess)

    def check(self, path: Path, found: Sequence[str]) -> None:
        asked = [*(("label", name) for name in self.labels), ("group", self.group)]
        for key, name in [*asked, ("split", self.split)]:
            if name and name.casefold() not in map(str.casefold, found):
                raise UserError(
                    f"data.{key}_column: {path} has no column named {name!r}, only "
                    f"{', '.join(found)[:200]!r}."
                )

    def unused(self, found: Sequence[str]) -> list[str]:
        """A note for each column that is not read, though its name suggests that it matters."""
        used = {name.casefold() for name in chain(*self.wanted)}
        return [
            f"The column {name!r} is not used. {hint.format(name)}"
            for name in found
            for pattern, hint in _HINTS.items()
            if name.casefold() not in used and re.fullmatch(pattern, name.casefold())
        ]
