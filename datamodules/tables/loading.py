"""The user's own labelled texts: a table with a text and a label in each row."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal
from unicodedata import normalize

from datamodules.formats.table_files import Record, read_records
from datamodules.splitting import SPLITS, fill_missing_splits
from lightprobe.core.errors import UserError, each
from lightprobe.core.lines import content_digest

MARKS = ("span", "start", "end")
# Whole numbers with more distinct values than this are taken as quantities, not as classes.
MAX_NUMBERED_CLASSES = 20

_NUMBER = re.compile(r"[-+]?((0|[1-9]\d*)([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?", re.ASCII)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")

LabelType = Literal["auto", "classes", "numbers"]


@dataclass(frozen=True, slots=True)
class Row:
    text: str
    span: tuple[int, int]
    """The half-open range of characters that the label is about."""
    label: str | float
    where: str

    @property
    def marked(self) -> str:
        return self.text[slice(*self.span)]


@dataclass(frozen=True)
class Table:
    splits: dict[str, list[Row]]
    files: dict[str, str]
    """The SHA-256 of each file read, uncompressed."""
    notes: list[str]
    counts: Counter[str]


def load_table(
    train: str | Path,
    dev: str | Path | None = None,
    test: str | Path | None = None,
    *,
    transfer: Sequence[str] = (),
    text_column: str = "text",
    label_column: str = "label",
    span_column: str = "span",
    label_type: LabelType = "auto",
    limit: int | None = None,
    seed: int = 0,
    encoding: str = "utf-8",
) -> Table:
    """Read CSV, TSV or JSON Lines. A missing dev or test split is cut from `train` with `seed`.

    A label is about the whole text, unless the columns `span`, or `start` and `end`, mark a part.
    Each file of `transfer` is a further test split.
    """
    if text_column.casefold() == label_column.casefold():
        raise UserError(f"data.text_column and data.label_column are both {text_column!r}.")
    given = dict(zip(SPLITS, (train, dev, test), strict=True))
    given |= {f"transfer:{name}": name for name in transfer}
    paths = {split: Path(path).expanduser() for split, path in given.items() if path is not None}
    counts: Counter[str] = Counter()
    columns, splits, files = (text_column, label_column, span_column), {}, {}

    def read(split: str) -> None:
        files[f"{split}/{paths[split].name}"] = content_digest(paths[split])
        splits[split] = _read_rows(paths[split], columns, encoding, counts)

    each(read, paths)
    notes = _convert_numbers(splits, label_type) + _lookalike_classes(splits)
    notes += fill_missing_splits(splits, lambda row: row.text, paths["train"], seed)
    return Table({split: splits[split][:limit] for split in given}, files, notes, counts)


def _read_rows(
    path: Path, columns: tuple[str, str, str], encoding: str, counts: Counter[str]
) -> list[Row]:
    text_column, label_column, span_column = columns
    required = columns[: 2 if span_column == "span" else 3]
    marks = [name for name in MARKS if name not in map(str.casefold, required)]
    rows = []

    def add(record: Record) -> None:
        number, fields = record
        if span_column in required[2:]:
            fields["span"] = fields[span_column]
        raw, label = fields.pop(text_column), fields.pop(label_column).strip()
        text, where = raw.strip(), f"{path}, line {number}"
        if not text or not label:
            counts["rows_without_label" if text else "rows_without_text"] += 1
            return
        start, end = (at - raw.index(text) for at in find_span(raw, fields, where))
        rows.append(Row(text, (max(start, 0), min(end, len(text))), label, where))

    each(add, read_records(path, required, marks, encoding))
    if not rows:
        raise UserError(f"No row of {path} has both a text and a label.")
    return rows


def find_span(text: str, marks: dict[str, str], where: str) -> tuple[int, int]:
    """The characters that a row's `MARKS` point to: the whole text if they are empty."""
    span, start, end = (marks.get(name, "").strip() for name in MARKS)
    if start or end:
        numbers = all(part.isdecimal() and len(part) < 10 for part in (start, end))
        marked = text[int(start) : int(end)].strip() if numbers and int(end) <= len(text) else ""
        if not marked or span not in ("", marked):
            raise UserError(
                f"{where}: start {start!r} and end {end!r} do not mark {span or 'a part'} "
                "in the text. Count characters from 0, and let end be one past the last."
            )
        return int(start), int(end)
    if not span:
        return 0, len(text)
    # Whole words come first, so that `is` is not found in `this`. Japanese has no such borders.
    found = [*re.finditer(rf"(?<!\w){re.escape(span)}(?!\w)", text)]
    found = found or [*re.finditer(re.escape(span), text)]
    if len(found) != 1:
        raise UserError(
            f"{where}: the span {span!r} occurs {len(found)} times in the text. It must occur "
            "once, or be placed by the columns start and end."
        )
    return found[0].span()


def _convert_numbers(splits: dict[str, list[Row]], label_type: LabelType) -> list[str]:
    """Turn the labels into floats in place if they are quantities, and say which they were."""
    places = {str(row.label): row.where for rows in reversed(splits.values()) for row in rows[::-1]}
    values = {label: float(label.replace(",", ".")) for label in places if _NUMBER.fullmatch(label)}
    values = {label: value for label, value in values.items() if abs(value) < 1e18}
    others = [label for label in places if label not in values]
    quantities = len(values) > MAX_NUMBERED_CLASSES or any(map(_has_fraction, values.values()))
    if label_type == "auto" and not others and not quantities:
        return ["The labels are read as classes. For quantities, set data.label_type=numbers."]
    if label_type == "classes" or (label_type == "auto" and len(others) >= len(values)):
        return []
    if label_type == "auto" and not quantities:
        return []
    if others:
        raise UserError(
            f"{places[others[-1]]}: the label {others[-1]!r} is not a number, as the others are. "
            "Correct it, or set data.label_type=classes."
        )
    commas = [label for label in values if "," in label]
    if commas and all(map(_THOUSANDS.fullmatch, commas)):
        raise UserError(
            f"{places[commas[-1]]}: the comma in {commas[-1]!r} may mark thousands or decimals. "
            "Write the labels with a decimal point and no thousands separator."
        )
    for rows in splits.values():
        *above, last = labels = [values[str(row.label)] for row in rows]
        if "total" in rows[-1].text.casefold().split() and math.isclose(last, math.fsum(above)):
            raise UserError(f"{rows[-1].where}: this row is the total of those above. Remove it.")
        rows[:] = [replace(row, label=label) for row, label in zip(rows, labels, strict=True)]
    hint = ["The labels are read as quantities. For classes, set data.label_type=classes."]
    return hint if label_type == "auto" else []


def _lookalike_classes(splits: dict[str, list[Row]]) -> list[str]:
    """They may be slips, or may be meant, as in a probe for letter case. So none are merged."""
    first: dict[str, str] = {}
    for row in (row for rows in splits.values() for row in rows):
        if isinstance(row.label, str):
            key = normalize("NFKC", row.label).casefold().removesuffix(".")
            if first.setdefault(key, row.label) != row.label:
                return [
                    f"{row.where}: the label {row.label!r} is a different class from "
                    f"{first[key]!r}. If they are one, spell them alike."
                ]
    return []


def _has_fraction(value: float) -> bool:
    return value != math.floor(value)
