"""Which column of a table holds what, and reading a sheet that has those columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from datamodules.formats.class_files import ByClass
from datamodules.formats.sheets import MissingColumns, Names, Sheet, names_of
from datamodules.formats.table_files import (
    Origin,
    read_classes,
    read_sheet,
)
from datamodules.tables.composing import Prompt
from lightprobe_core.errors import UserError


@dataclass(frozen=True)
class Columns:
    """What the user asks of a table."""

    texts: tuple[str, ...]
    """One, or the two of a pair or a minimal pair. After a `prompt`, only any completion."""
    labels: tuple[str, ...]
    spans: tuple[str, ...] = ("span",)
    is_minimal_pair: bool = False
    group: str = ""
    finds_groups: bool = False
    """Whether to look for related rows, as no group column is named."""
    split: str = ""
    finds_split: bool = False
    """Whether to look for a column of splits, as none is named."""
    source: str = ""
    scores: tuple[str, ...] = ()
    """Those of `data.baseline_column`."""
    ask: Prompt | None = None
    """What the model is asked. `{text}` is the row's text, unless that names a plain column."""
    needs_labels: bool = True
    parses_chats: bool = True
    """Whether a string that spells a list of messages is a chat."""
    question: str = ""
    """What each text of a minimal pair answers."""
    prompt: Prompt | None = None
    """It makes the text, the first of a pair, or the question of a minimal pair."""

    @classmethod
    def of(
        cls,
        text: Names,
        label: Names,
        span: Names,
        minimal_pair: Names | None,
        prompt: str | None = None,
    ) -> "Columns":
        """From the keys of `data` that have these names."""
        texts, labels, spans, pair = map(names_of, (text, label, span, minimal_pair))
        for key, names in {"text": texts, "span": spans}.items():
            if not 1 <= len(names) <= 2 or _repeat(names):
                raise UserError(f"data.{key}_column must name one column, or two that differ.")
        if not labels or _repeat(labels):
            raise UserError("data.label_column must name one or more columns, each of them once.")
        made = None if prompt is None else Prompt.parse(prompt)
        completion = _completion(made, texts) if made and not pair else ()
        if made and {*texts} - {"text", *made.columns, *completion}:
            raise UserError(
                "data.text_column has no effect with data.prompt, which names its own columns. "
                "Remove it, or name one of those columns and then the completion's."
            )
        if not pair:
            return cls(completion if made else texts, labels, spans, prompt=made)
        if len(pair) != 2 or _repeat(pair):
            raise UserError("data.minimal_pair must name two columns, such as [good, bad].")
        question = "" if made or texts == ("text",) else texts[0]
        if labels != ("label",) or (question and (len(texts) > 1 or _repeat([question, *pair]))):
            raise UserError(
                "data.minimal_pair gives two texts and their labels, so it cannot go with "
                "data.label_column, and data.text_column can only name the question before them."
            )
        return cls(pair, (), spans, is_minimal_pair=True, question=question, prompt=made)

    @property
    def of_text(self) -> list[str]:
        """All that a row's text is made from."""
        opening = self.prompt.columns if self.prompt else filter(None, [self.question])
        return [*opening, *self.texts]

    @property
    def makes_pairs(self) -> bool:
        """Whether a row is two texts, or the one chat that they make."""
        if self.is_minimal_pair:
            return len(self.of_text) > 2
        return len(self.texts) + bool(self.prompt) == 2

    @property
    def required(self) -> list[str]:
        """Those that every row must have."""
        label = self.labels if len(self.labels) == 1 and self.needs_labels else ()
        return [*self.of_text, *label, *self._named_spans]

    @property
    def marks(self) -> list[dict[str, str]]:
        """For the first span and the second, the columns of its text and its offsets."""
        first = {"span": self.spans[0], "start": "start", "end": "end"}
        second = {"span": "".join(self.spans[1:]), "start": "start2", "end": "end2"}
        taken = {name.casefold() for name in (*self.of_text, *self.labels)} - {*self._named_spans}
        return [
            {mark: name for mark, name in marks.items() if name not in taken}
            for marks in (first, second)
        ]

    @property
    def _named_spans(self) -> tuple[str, ...]:
        return () if self.spans == ("span",) else self.spans

    def lacking_for_ask(self, sheet: Sheet) -> list[str]:
        names = self.ask.columns if self.ask else ()
        return [name for name in names if name not in sheet and name != "text"]

    def check(self, sheet: Sheet) -> None:
        if self.is_minimal_pair and self.scores:
            raise UserError(
                "data.baseline_column would give both texts of a minimal pair one score, which "
                "any probe beats. Give each text a row of its own, and the pair a group column."
            )
        if self.is_minimal_pair and self.ask and "text" not in self.ask.columns:
            raise UserError(
                "ask.prompt would ask the same of both texts of a minimal pair. Write {text} where "
                "each should stand."
            )
        if self.ask and (missing := self.lacking_for_ask(sheet)):
            raise self.ask.lacks(missing, sheet.origin, ", ".join(sheet.names))
        for prompt in filter(None, [self.prompt, self.ask]):
            for name in prompt.columns:
                if name in sheet and sheet.index(name) in map(sheet.index, self.labels):
                    raise UserError(
                        f"{prompt.key} would show the model the label, {name!r}. Remove it."
                    )
        others = [("group", self.group), ("split", self.split), ("source", self.source)]
        others += [("baseline", name) for name in self.scores]
        for key, name in [*(("label", name) for name in self.labels), *others]:
            if name and name not in sheet:
                raise UserError(
                    f"data.{key}_column: {sheet.origin} has no column named {name!r}, only "
                    f"{', '.join(sheet.names)[:200]!r}."
                )
        for key, name in [*(("text", name) for name in self.texts), *others]:
            if sheet.index(name) in map(sheet.index, self.labels):
                raise UserError(f"data.{key}_column and data.label_column are both {name!r}.")


def read_columns(origin: Origin, columns: Columns, encoding: str) -> Sheet:
    try:
        if not isinstance(origin, ByClass):
            return read_sheet(origin, columns.required, encoding)
        if len(columns.labels) != 1:
            key = "data.minimal_pair" if columns.is_minimal_pair else "several label columns"
            raise UserError(f"{origin}: a file for each class cannot go with {key}.")
        required = replace(columns, needs_labels=False).required
        return read_classes(origin, required, columns.labels[0], encoding)
    except MissingColumns as error:
        seen, names = error.seen.casefold(), columns.prompt.columns if columns.prompt else ()
        missing = [name for name in names if name.casefold() not in seen]
        if columns.prompt and missing:
            error.args = columns.prompt.lacks(missing, origin, error.seen).args
        raise


def _completion(prompt: Prompt, texts: tuple[str, ...]) -> tuple[str, ...]:
    """The second of two columns, if the prompt holds only the first, and so takes its place."""
    return texts[1:] if [name in prompt.columns for name in texts] == [True, False] else ()


def _repeat(names: Sequence[str]) -> bool:
    return len({name.casefold() for name in names}) < len(names)
