"""From the fields of a sheet to rows: texts, chats or pairs, with their spans and labels."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from backbones.corpus import word_spans
from datamodules.formats.conllu import MAX_WORD_CHARACTERS
from datamodules.formats.mistakes import each_line
from datamodules.formats.sheets import Sheet
from datamodules.tables.chats import chats_among, read_chat
from datamodules.tables.columns import Columns, key_values
from datamodules.tables.rows import Label, Row, find_span
from datamodules.tables.spellings import MISSING
from lightprobe.core.errors import UserError

# Several labels are always numbers, so none of these can be the name of a class.
_NO_NUMBER = {"", "none", *MISSING}


class RowReader:
    """Where labels are needed, a row without a text or a label is skipped and counted."""

    def __init__(self, sheet: Sheet, columns: Columns) -> None:
        self.sheet, self.columns = sheet, columns
        self.counts = Counter[str]()
        self.notes = list(sheet.notes)
        self._chats = {name for name in columns.texts if self._holds_chats(name)}
        self._is_pair = len(columns.texts) == 2 and not columns.is_minimal_pair
        if self._chats and self._is_pair:
            raise UserError(
                f"data.text_column: {min(self._chats)!r} holds chats, which cannot be half of a "
                "pair. Add the other text to the chat as a message."
            )
        self._marks = [
            {mark: self._column(name) for mark, name in own.items() if name in sheet.fields}
            for own in columns.marks
        ]
        self._has_marks = any(self._marks)
        self._groups = self._column(columns.group)
        self._keys = {name: key_values(sheet, name) for name in columns.keys}
        self._splits = self._column(columns.split_in(sheet))
        self._labels = self._read_labels()

    def rows(self) -> list[Row]:
        indices = range(len(self.sheet.numbers))
        if self.columns.is_minimal_pair:
            return [row for pair in each_line(self._minimal_pair, indices) for row in pair]
        return [row for row in each_line(self._labelled, indices) if row]

    def _column(self, name: str) -> Sequence[str]:
        """Stripped, and empty if the sheet lacks it."""
        if name not in self.sheet.fields:
            return [""] * len(self.sheet.numbers)
        return [str(field).strip() for field in self.sheet.fields[name]]

    def _read_labels(self) -> Sequence[Label]:
        """Empty for a row that lacks one."""
        names = self.columns.labels if self.columns.needs_labels else ()
        if len(names) < 2:
            return self._column(names[0] if names else "")
        labels = zip(*map(self._column, names), strict=True)
        return [own if _NO_NUMBER.isdisjoint(map(str.casefold, own)) else "" for own in labels]

    def _holds_chats(self, name: str) -> bool:
        fields = self.sheet.fields[name]
        if not self.columns.parses_chats:
            return list in map(type, fields)
        if not (chats := chats_among(fields)):
            return False
        if 2 * len(chats) >= sum(map(bool, fields)) or list in map(type, fields):
            return True
        self.notes.append(
            f"{self.sheet.where(chats[0])}: this looks like a chat, but most rows do not, so all "
            f"are read as plain text (rows like it: {len(chats):,})."
        )
        return False

    def _labelled(self, index: int) -> Row | None:
        label = self._labels[index]
        if not label and self.columns.needs_labels:
            texts = (str(self.sheet.fields[name][index]).strip() for name in self.columns.texts)
            self.counts["rows_without_label" if all(texts) else "rows_without_text"] += 1
            return None
        if not (row := self._row(index, self.columns.texts[0], label)):
            self._skip(index)
        return row

    def _minimal_pair(self, index: int) -> list[Row]:
        """Of two classes the later is the positive one, so the first text is labelled 1."""
        labels = "10" if self.columns.needs_labels else ["", ""]
        good, bad = map(self._row, [index] * 2, self.columns.texts, labels)
        if not (good and bad):
            self._skip(index)
            return []
        if good.identity == bad.identity and self.columns.needs_labels:
            self.counts["pairs_of_equal_texts"] += 1
            return []
        group = good.group or f"{good.chat or good.text} / {bad.chat or bad.text}"
        return [replace(good, group=group), replace(bad, group=group)]

    def _skip(self, index: int) -> None:
        if not self.columns.needs_labels:
            raise UserError(f"{self.sheet.where(index)}: this row has no text. Remove it.")
        self.counts["rows_without_text"] += 1

    def _row(self, index: int, name: str, label: Label) -> Row | None:
        """None if it has no text."""
        field, where = self.sheet.fields[name][index], self.sheet.where(index)
        chat, pair, closing = "", None, ""
        if name in self._chats:
            messages = read_chat(field, where)
            raw = text = "\n".join(message["content"] for message in messages)
            chat = json.dumps(messages, ensure_ascii=False, default=str)
        else:
            raw = cast(str, field)
            text = raw.strip()
            if self._is_pair:
                raw = cast(str, self.sheet.fields[self.columns.texts[1]][index])
                pair = text, raw.strip()
                text = "\n".join(pair) if all(pair) else ""
            closing = raw[len(raw.rstrip()) :]
        if not text or text.isspace():
            return None
        if len(text) > MAX_WORD_CHARACTERS:
            _check_words(text, where)
        span, second = (0, len(text)), None
        if self._has_marks:
            marks = [{mark: own[index] for mark, own in part.items()} for part in self._marks]
            if (chat or pair) and any(any(own.values()) for own in marks):
                raise UserError(
                    f"{where}: a span cannot be marked in a chat or in a pair of texts. Remove or "
                    "rename the columns that mark it."
                )
            if not (chat or pair):
                span, second = self._spans(raw, text, marks, where)
        group, split = self._groups[index], self._splits[index]
        keys = tuple((name, values[index]) for name, values in self._keys.items())
        return Row(text, span, label, where, group, split, chat, pair, second, closing, keys)

    def _spans(
        self, raw: str, text: str, marks: Sequence[dict[str, str]], where: str
    ) -> tuple[tuple[int, int], tuple[int, int] | None]:
        """Offsets count the white space that was stripped from `raw`."""

        def find(own: dict[str, str]) -> tuple[int, int]:
            start, end = (at - raw.index(text) for at in find_span(raw, own, where))
            return max(start, 0), min(end, len(text))

        if not marks[1]:
            return find(marks[0]), None
        if not all(any(own.values()) for own in marks):
            raise UserError(f"{where}: the table marks two spans, and this row lacks one of them.")
        return find(marks[0]), find(marks[1])


def _check_words(text: str, where: str) -> None:
    if any(end - start > MAX_WORD_CHARACTERS for start, end in word_spans(text)):
        raise UserError(f"{where}: a word is over the limit of {MAX_WORD_CHARACTERS:,} characters.")
