"""Which column of a table holds what."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from datamodules.formats.sheets import Sheet, Wanted
from datamodules.tables.rows import MARKS
from datamodules.tables.spellings import MISSING
from datamodules.tables.split_column import DEFAULT, names_splits
from lightprobe.core.errors import UserError

Names = str | int | Sequence[str | int]
"""One column or several, each by its name or its position from 1."""

MIN_KEY_VALUES = 20
LARGEST_SHARE = 0.1
"""Of the rows, in a group that nobody asked for."""

_GROUP = r"(group|pair|cluster|doc|document)[-_ ]?id|group|pair"
_KEY = rf"{_GROUP}|.+[-_ ]id"
_HINTS = {
    _GROUP: "To keep rows that share a value in one split, set data.group_column={name}.",
    r"split|partition|subset|(is|in)[-_ ]?(train|dev|val|valid|test)": (
        "To take the splits from it, set data.split_column={name}."
    ),
    r"text[-_ ]?(pair|b|2)|(sentence|question)[-_ ]?(b|2)|hypothesis": (
        "To read pairs of texts, set data.text_column=[{text},{name}]."
    ),
    r"span[-_ ]?[12ab]": "To read one span or two, name their columns in data.span_column.",
}


def names_of(given: Names | None) -> tuple[str, ...]:
    if given is None:
        return ()
    return (str(given),) if isinstance(given, str | int) else tuple(map(str, given))


@dataclass(frozen=True)
class Columns:
    texts: tuple[str, ...]
    """One, or the two of a pair or a minimal pair."""
    labels: tuple[str, ...]
    spans: tuple[str, ...] = ("span",)
    group: str = ""
    finds_groups: bool = False
    """Whether to look for related rows, as no group column is named."""
    keys: tuple[str, ...] = ()
    """Columns that are read because they may show which rows are related."""
    split: str = ""
    guess_split: bool = False
    """Whether to read the default split column, if the file has it and it serves nothing else."""
    is_minimal_pair: bool = False
    needs_labels: bool = True
    parses_chats: bool = True
    """Whether a string that spells a list of messages is a chat."""

    @classmethod
    def of(cls, text: Names, label: Names, span: Names, minimal_pair: Names | None) -> "Columns":
        """From the keys of `data` that have these names."""
        texts, labels, spans, pair = map(names_of, (text, label, span, minimal_pair))
        for key, names in {"text": texts, "span": spans}.items():
            if not 1 <= len(names) <= 2 or _repeat(names):
                raise UserError(f"data.{key}_column must name one column, or two that differ.")
        if not labels or _repeat(labels):
            raise UserError("data.label_column must name one or more columns, each of them once.")
        if not pair:
            return cls(texts, labels, spans)
        if len(pair) != 2 or _repeat(pair):
            raise UserError("data.minimal_pair must name two columns, such as [good, bad].")
        if (texts, labels) != (("text",), ("label",)):
            raise UserError(
                "data.minimal_pair gives both the texts and the labels, so it cannot go with "
                "data.text_column or data.label_column."
            )
        return cls(pair, (), spans, is_minimal_pair=True)

    @property
    def marks(self) -> list[dict[str, str]]:
        """For the first span and the second, the column of each of `MARKS`."""
        first = {"span": self.spans[0], "start": "start", "end": "end"}
        second = dict(zip(MARKS[::-1], ["end2", "start2", *self.spans[1:]], strict=False))
        taken = {name.casefold() for name in (*self.texts, *self.labels)}
        return [
            {mark: name for mark, name in own.items() if name not in taken or self._is_named(name)}
            for own in (first, second)
        ]

    def _is_named(self, span: str) -> bool:
        return span in self.spans and self.spans != ("span",)

    @property
    def wanted(self) -> Wanted:
        """What a row may leave out is optional here. `check` sees that the file has it."""
        label = self.labels if len(self.labels) == 1 and self.needs_labels else ()
        required = [*self.texts, *label, *filter(self._is_named, self.spans)]
        optional = [name for own in self.marks for name in own.values()]
        optional += filter(None, [self.group, self.split])
        if not self.needs_labels:  # They still help to tell a header from a row.
            return Wanted(required, optional, self.labels, self.texts)
        optional += self.labels
        guess = self.guess_split and DEFAULT not in map(str.casefold, required + optional)
        return Wanted(required, optional, [*[DEFAULT] * guess, *self.keys], self.texts)

    def check(self, origin: object, sheet: Sheet) -> None:
        labels = self.labels if self.needs_labels else ()
        others = [("group", self.group), ("split", self.split)]
        for key, name in [*(("label", name) for name in labels), *others]:
            if name and name not in sheet.found:
                raise UserError(
                    f"data.{key}_column: {origin} has no column named {name!r}, only "
                    f"{', '.join(sheet.columns)[:200]!r}."
                )
        of_labels = {sheet.found[name] for name in labels}
        for key, name in [*(("text", name) for name in self.texts), *others]:
            if sheet.found.get(name) in of_labels:
                raise UserError(f"data.{key}_column and data.label_column are both {name!r}.")

    def split_in(self, sheet: Sheet) -> str:
        """The column that gives the splits, or may. Without a header, its values show which."""
        if self.split or not self.guess_split:
            return self.split
        if sheet.has_header:
            return DEFAULT if DEFAULT in self.wanted.guessed else ""
        return next(iter(_unnamed_splits(sheet)), "")

    def named_like_keys(self, sheet: Sheet) -> tuple[str, ...]:
        """Of the columns that serve nothing else."""
        return tuple(
            name
            for index, name in enumerate(sheet.columns)
            if self.finds_groups and index not in sheet.found.values()
            if re.fullmatch(_KEY, name.casefold())
        )

    def unused(self, sheet: Sheet) -> list[str]:
        """A note for each column that is not read, though it seems to matter."""
        if not sheet.has_header:
            return [
                f"Column {name} is not used. To take the splits from it, set "
                f"data.split_column={name}."
                for name in _unnamed_splits(sheet)
                if name != self.split_in(sheet)
            ]
        used = {sheet.found.get(name) for names in self.wanted for name in names}
        return [
            f"The column {name!r} is not used. {hint.format(name=name, text=self.texts[0])}"
            for index, name in enumerate(sheet.columns)
            for pattern, hint in _HINTS.items()
            if index not in used and re.fullmatch(pattern, name.casefold())
            if not (self.is_minimal_pair and pattern == _GROUP and "pair" in name.casefold())
        ]


def key_values(sheet: Sheet, name: str) -> list[str]:
    """Empty where a row has none."""
    values = (str(field).strip() for field in sheet.fields[name])
    return ["" if value.casefold() in MISSING else value for value in values]


def is_key(sheet: Sheet, name: str) -> bool:
    """Whether a column has many values, some of them repeated and none of them common."""
    counts = Counter(filter(None, key_values(sheet, name))).values()
    return len(counts) >= MIN_KEY_VALUES and 1 < max(counts) <= LARGEST_SHARE * len(sheet.numbers)


def _unnamed_splits(sheet: Sheet) -> list[str]:
    unread = (name for name in sheet.columns if name not in sheet.found)
    return [name for name in unread if names_splits({*map(str, sheet.fields[name])})]


def _repeat(names: Sequence[str]) -> bool:
    return len({name.casefold() for name in names}) < len(names)
