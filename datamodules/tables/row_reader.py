"""From a sheet to `Row`s, with notes on what was skipped and on columns that were not used."""

import math
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from backbones.corpus import word_spans
from datamodules.formats.conllu import MAX_WORD_CHARACTERS
from datamodules.formats.sheets import Field, MissingColumns, Names, Sheet
from datamodules.formats.table_files import (
    Given,
    origin_of,
)
from datamodules.splitting import split_named
from datamodules.tables.columns import Columns, read_columns
from datamodules.tables.composing import Prompt, gap_between, one_chat
from datamodules.tables.conversations import (
    CHAT_COLUMNS,
    chats_among,
    read_chat,
    unread_keys,
    with_columns,
    without_padding,
)
from datamodules.tables.rows import MISSING, Label, Row, find_span
from lightprobe_core.errors import UserError, each_line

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
    r"completion|response": "To read it after the text, set data.text_column=[{text},{name}].",
    r"input": "To read it with the text, set 'data.prompt={{{text}}}\\n{{{name}}}'.",
    r"(chat|conversation)[-_ ]?history": "To put it before a chat, rename it history.",
    r"system[-_ ]?(prompt|message)": "To give it to a chat template, rename it system.",
    r"functions|tool[-_ ](schemas|definitions)": "To give it to a chat template, rename it tools.",
    r"span[-_ ]?[12ab]": "To read one span or two, name their columns in data.span_column.",
}
_QUESTION_HINT = {
    r"prompt|question|instruction": "To put it before both texts, set data.text_column={name}."
}
PROMPT = "{prompt}"
"""Stands for the texts that a prompt makes, as if they were a column."""
# Several labels are numbers or yes and no, so none of these can be the name of a class.
_NO_NUMBER = {"", "none", *MISSING}


class RowReader:
    """Where labels are needed, a row without a text or a label is skipped and counted."""

    def __init__(self, sheet: Sheet, columns: Columns) -> None:
        self.sheet, self.columns = sheet, columns
        self.counts = Counter[str]()
        self.notes = list(sheet.notes)
        names = [*filter(None, [columns.question]), *columns.texts]
        self._texts: dict[str, Sequence[Field]] = {name: sheet.fields(name) for name in names}
        self._chats = {name for name in names if self._holds_chats(name)}
        if columns.prompt:
            self._texts[PROMPT] = columns.prompt.fill_rows(sheet)
            self._note_empty_gaps(columns.prompt)
            names.insert(0, PROMPT)
        # The last column, or each of a minimal pair, makes a row. Another comes before it.
        count = 2 if columns.is_minimal_pair else 1
        self._first, self._lasts = "".join(names[:-count]), names[-count:]
        self._places = sheet.places()
        self._marks = [
            {mark: sheet.strings(name) for mark, name in marks.items() if name in sheet}
            for marks in columns.marks
        ]
        if columns.prompt and any(marks.keys() - {"span"} for marks in self._marks):
            raise UserError(
                f"{sheet.origin}: the columns start and end cannot mark a text that data.prompt "
                "makes. Remove them, and give the part itself in data.span_column."
            )
        self._labels = self._read_labels()
        taken = set(map(sheet.index, (*columns.of_text, *columns.labels)))
        self._chat_columns = {
            name: sheet.fields(name)
            for name in CHAT_COLUMNS
            if name in sheet and sheet.index(name) not in taken
        }
        self._groups = sheet.strings(columns.group)
        self._sources = sheet.strings(columns.source)
        self._scores = {name: _with_decimal_points(sheet, name) for name in columns.scores}
        chats = set(map(sheet.index, self._chats))
        self._ask_values = {
            name: sheet.strings(name)
            for name in (columns.ask.columns if columns.ask else ())
            if name in sheet and sheet.index(name) not in chats
            if not (columns.is_minimal_pair and name == "text")
        }
        asked = [*columns.of_text, columns.group, columns.split, columns.source, *columns.scores]
        asked += columns.labels if columns.needs_labels else ()
        asked += [name for marks in columns.marks for name in marks.values()]
        used = set(map(sheet.index, asked))
        self._unused = {index: name for index, name in enumerate(sheet.names) if index not in used}
        self.split_column, self._splits = self._find_splits()
        self._keys = self._find_keys() if columns.finds_groups else {}

    @property
    def declared_classes(self) -> Sequence[str]:
        """The names that a dataset gives to the numbers in its one label column."""
        labels = self.columns.labels
        return self.sheet.declared_classes(labels[0]) if len(labels) == 1 else ()

    def rows(self) -> list[Row]:
        indices = range(len(self.sheet))
        if self.columns.is_minimal_pair:
            rows = [row for pair in each_line(self._minimal_pair, indices) for row in pair]
        else:
            rows = [row for row in each_line(self._labelled, indices) if row]
        chats = [row.chat for row in rows if row.chat]
        if keys := unread_keys(chats):
            self.notes.append(
                f"{self.sheet.origin}: messages hold text under "
                f"{', '.join(map(repr, keys))[:200]}, which the model sees only if its template "
                "reads that key. Move what was said to content, reasoning_content or tool_calls."
            )
        if chats and (unpadded := without_padding(chats)):
            return list(map(Row.with_chat, rows, unpadded))
        return rows

    def unused_columns(self) -> list[str]:
        """A note for each column that is not read, though it seems to matter."""
        if not self.sheet.has_header:
            return [
                f"Column {name} is not used. To take the splits from it, set "
                f"data.split_column={name}."
                for index, name in self._unused.items()
                if self._names_splits(index)
            ]
        text, is_minimal_pair = self.columns.of_text[0], self.columns.is_minimal_pair
        hints = _HINTS | (_QUESTION_HINT if is_minimal_pair and not self._first else {})
        return [
            f"The column {name!r} is not used. {hint.format(name=name, text=text)}"
            for name in self._unused.values()
            for pattern, hint in hints.items()
            if re.fullmatch(pattern, name.casefold())
            if not (is_minimal_pair and name.casefold().startswith("pair"))
        ]

    def _note_empty_gaps(self, prompt: Prompt) -> None:
        for name in prompt.columns:
            values = zip(self.sheet.strings(name), self._texts[PROMPT], strict=True)
            if empty := [index for index, (value, text) in enumerate(values) if text and not value]:
                self.notes.append(
                    f"{self.sheet.where(empty[0])}: {name!r} is empty, and so is its place in "
                    f"data.prompt (rows like it: {len(empty):,})."
                )

    def _read_labels(self) -> Sequence[Label]:
        """Empty for a row that lacks one."""
        names = self.columns.labels if self.columns.needs_labels else ()
        if len(names) < 2:
            return self.sheet.strings(names[0] if names else "")
        rows = zip(*map(self.sheet.strings, names), strict=True)
        return [label if _NO_NUMBER.isdisjoint(map(str.casefold, label)) else "" for label in rows]

    def _find_splits(self) -> tuple[str, list[str]]:
        """The column that was named, or else `split`. Without a header, its values show which."""
        for index, name in self._unused.items() if self.columns.finds_split else ():
            if name.casefold() == "split" if self.sheet.has_header else self._names_splits(index):
                return self._unused.pop(index), self._anything(index)
        return self.columns.split, self.sheet.strings(self.columns.split)

    def _find_keys(self) -> dict[str, list[str]]:
        """Columns named like keys, with many values of which some repeat and none is common."""
        keys = {}
        for index, name in list(self._unused.items()):
            if re.fullmatch(_KEY, name.casefold()):
                values = ["" if key.casefold() in MISSING else key for key in self._anything(index)]
                sizes = Counter(filter(None, values)).values()
                if len(sizes) >= MIN_KEY_VALUES and 1 < max(sizes) <= LARGEST_SHARE * len(values):
                    keys[self._unused.pop(index)] = values
        return keys

    def _names_splits(self, index: int) -> bool:
        values = set(self._anything(index))
        return all(map(split_named, values)) and len(set(map(split_named, values))) > 1

    def _anything(self, index: int) -> list[str]:
        """Nobody asked for this column, so nothing in it is a mistake."""
        return ["" if value is None else str(value).strip() for value in self.sheet.values(index)]

    def _holds_chats(self, name: str) -> bool:
        fields = self._texts[name]
        if not all(isinstance(field, str) for field in fields):
            return True
        if not (chats := chats_among(fields) if self.columns.parses_chats else []):
            return False
        if 2 * len(chats) >= sum(map(bool, fields)):
            return True
        self.notes.append(
            f"{self.sheet.where(chats[0])}: this looks like a chat, but most rows do not, so all "
            f"are read as plain text (rows like it: {len(chats):,})."
        )
        return False

    def _labelled(self, index: int) -> Row | None:
        label = self._labels[index]
        if not label and self.columns.needs_labels:
            has_text = all(str(fields[index]).strip() for fields in self._texts.values())
            self.counts["rows_without_label" if has_text else "rows_without_text"] += 1
            return None
        if not (row := self._row(index, self._lasts[0], label)):
            self._skip(index)
        return row

    def _minimal_pair(self, index: int) -> list[Row]:
        """Of two classes the later is the positive one, so the first text is labelled 1."""
        labels = "10" if self.columns.needs_labels else ["", ""]
        good, bad = map(self._row, [index] * 2, self._lasts, labels)
        if not (good and bad):
            self._skip(index)
            return []
        if good.identity == bad.identity and self.columns.needs_labels:
            self.counts["pairs_of_equal_texts"] += 1
            return []
        group = good.group or f"{good.chat or good.text} / {bad.chat or bad.text}"
        return [
            replace(row, group=group, place=(*row.place, ("column", name)))
            for row, name in zip((good, bad), self._lasts, strict=True)
        ]

    def _skip(self, index: int) -> None:
        if not self.columns.needs_labels:
            raise UserError(f"{self.sheet.where(index)}: this row has no text.")
        self.counts["rows_without_text"] += 1

    def _row(self, index: int, name: str, label: Label) -> Row | None:
        """None if it has no text."""
        field, where = self._texts[name][index], self.sheet.where(index)
        chat, pair, closing, gap = None, None, "", " "
        beside = {key: cells[index] for key, cells in self._chat_columns.items() if cells[index]}
        are_chats = self._first in self._chats, name in self._chats
        if self._first and any(are_chats):
            field = one_chat(self._texts[self._first][index], field, are_chats, where)
        if any(are_chats):
            chat = with_columns(read_chat(field, where), beside, where)
            raw = text = chat.text
        else:
            raw = str(field)
            text = raw.strip()
            if self._first:
                first = str(self._texts[self._first][index])
                pair, gap = (first.strip(), text), gap_between(first, raw)
                text = "\n".join(pair) if all(pair) else ""
            closing = raw[len(raw.rstrip()) :]
        if not text or text.isspace():
            return None
        if len(text) > MAX_WORD_CHARACTERS:
            _check_words(text, where)
        span, second = (0, len(text)), None
        if any(self._marks):
            marks = [{mark: part[mark][index] for mark in part} for part in self._marks]
            if not (chat or pair):
                span, second = _spans(raw, text, marks, where)
            elif any(any(part.values()) for part in marks):
                raise UserError(
                    f"{where}: a span cannot be marked in a chat or in a pair of texts. Remove or "
                    "rename the columns that mark it."
                )
        group, split = self._groups[index], self._splits[index]
        keys = tuple((name, values[index]) for name, values in self._keys.items())
        parts = text, span, label, where, group, split, chat, pair, second, closing, keys
        row = Row(*parts, gap=gap, place=self._places[index], chat_columns=beside or None)
        if ask := self.columns.ask:
            values = {name: part[index] for name, part in self._ask_values.items()}
            row = replace(row, ask=ask.fill(dict.fromkeys(ask.columns, row.text) | values))
        if not (self._scores or self.columns.source):
            return row
        scores = [(name, _score(part[index], name, where)) for name, part in self._scores.items()]
        return replace(row, source=self._sources[index], scores=tuple(scores))


def read_unlabelled(
    source: Given,
    *,
    text_column: Names = "text",
    label_column: Names = "label",
    span_column: Names = "span",
    minimal_pair: Names | None = None,
    prompt: str | None = None,
    encoding: str = "utf-8",
    parses_chats: bool = True,
) -> list[Row]:
    """Every row in order, each with an empty label. One without a text is refused.

    The columns are those of `load_table`, and the label's need not be there. A minimal pair gives
    two rows, unless the table has a column `text` instead. `MissingColumns` says that it has none.
    """
    origin = origin_of(source)
    columns = Columns.of(text_column, label_column, span_column, minimal_pair, prompt)
    columns = replace(columns, needs_labels=False, parses_chats=parses_chats)
    try:
        sheet = read_columns(origin, columns, encoding)
    except MissingColumns:
        if not columns.is_minimal_pair or columns.prompt:
            raise
        return read_unlabelled(
            origin, span_column=span_column, encoding=encoding, parses_chats=parses_chats
        )
    rows = (reader := RowReader(sheet, columns)).rows()
    for note in reader.notes:
        warnings.warn(note, stacklevel=2)
    return rows


def _spans(
    raw: str, text: str, marks: Sequence[dict[str, str]], where: str
) -> tuple[tuple[int, int], tuple[int, int] | None]:
    """In `text`. The offsets among the `marks` count the white space that `raw` has around it."""

    def find(part: dict[str, str]) -> tuple[int, int]:
        start, end = (offset - raw.index(text) for offset in find_span(raw, part, where))
        return max(start, 0), min(end, len(text))

    if not marks[1]:
        return find(marks[0]), None
    if not all(any(part.values()) for part in marks):
        raise UserError(f"{where}: the table marks two spans, and this row lacks one of them.")
    return find(marks[0]), find(marks[1])


def _with_decimal_points(sheet: Sheet, column: str) -> list[str]:
    fields = sheet.strings(column)
    commas = [index for index, field in enumerate(fields) if "," in field]
    if commas and all(re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", fields[n]) for n in commas):
        raise UserError(
            f"{sheet.where(commas[0])}: the comma of {fields[commas[0]]!r} in {column!r} may mark "
            "decimals or thousands. Write the numbers without commas."
        )
    return [field.replace(",", ".") for field in fields]


def _score(field: str, column: str, where: str) -> float:
    try:
        score = float({"true": "1", "false": "0"}.get(field.casefold(), field))
    except ValueError:
        score = math.nan
    if not math.isfinite(score):
        raise UserError(
            f"{where}: data.baseline_column needs a finite number in each row, and {column!r} "
            f"holds {field[:60]!r}."
        )
    return score


def _check_words(text: str, where: str) -> None:
    if any(end - start > MAX_WORD_CHARACTERS for start, end in word_spans(text)):
        raise UserError(f"{where}: a word is over the limit of {MAX_WORD_CHARACTERS:,} characters.")
