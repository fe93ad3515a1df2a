"""Labels that programs spell in different ways: 1 and 1.0, pos and Pos, and a missing one."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from datamodules.tables.label_types import (
    LabelType,
    convert_labels,
    first_of_each_label,
    is_number,
    refuse_ambiguous,
)
from datamodules.tables.rows import Row
from lightprobe.core.errors import UserError

MISSING = {"na", "n/a", "#n/a", "<na>", "nan", "null"}
"""In lower case. `None` is more often the name of a class."""
MAX_CLASSES_BESIDE_MISSING = 20

_WHOLE = re.compile(r"(0|-?[1-9]\d{0,17})(?:\.0+)?", re.ASCII)
_NUMBER_OF = {"false": "0", "true": "1"}


def read_labels(
    splits: dict[str, list[Row]],
    counts: Counter[str],
    columns: Sequence[str],
    label_type: LabelType,
    sound: bool,
) -> list[str]:
    """From written labels to classes or quantities, in place, for tables and tensors alike."""
    if len(columns) > 1:
        return convert_labels(splits, columns, label_type)
    notes = [] if label_type == "classes" else _skip_missing(splits, counts)
    spelt = _spell_alike(splits, folds_case=sound and label_type == "auto")
    if sound and label_type == "auto":
        refuse_ambiguous(splits)
    converted = convert_labels(splits, columns, label_type)
    return notes + (spelt if isinstance(splits["train"][0].label, str) else []) + converted


def _skip_missing(splits: dict[str, list[Row]], counts: Counter[str]) -> list[str]:
    """In place. Among numbers `NA` is a gap. Among names it may be one, and is pointed out."""
    places = {str(row.label): row.where for row in first_of_each_label(splits)}
    gaps = [label for label in places if label.casefold() in MISSING]
    others = [label for label in places if label not in gaps]
    if not gaps or not others:
        return []
    found = f"{places[gaps[0]]}: the label {gaps[0]!r}"
    if not all(is_number(label) or label.casefold() in _NUMBER_OF for label in others):
        note = f"{found} is read as a class. If it stands for a missing label, leave it empty."
        return [note] if len(others) <= MAX_CLASSES_BESIDE_MISSING else []
    for rows in splits.values():
        if not (kept := [row for row in rows if row.label not in gaps]):
            raise UserError(f"{rows[0].where}: this label is missing, as are all that follow.")
        counts["rows_without_label"] += len(rows) - len(kept)
        rows[:] = kept
    return [f"{found} is read as missing. To make it a class, set data.label_type=classes."]


def _spell_alike(splits: dict[str, list[Row]], folds_case: bool) -> list[str]:
    """Give each class one spelling in place: its commonest in the first file that has it."""
    by_file = [Counter(str(row.label) for row in rows) for rows in splits.values()]
    values = {label: _value(label, folds_case) for labels in by_file for label in labels}
    if {*values.values()} <= {*_NUMBER_OF, *_NUMBER_OF.values()}:
        values = {label: _NUMBER_OF.get(str(value), value) for label, value in values.items()}
    spellings: dict[str, list[str]] = {}
    for label, value in values.items():
        if value is not None:
            spellings.setdefault(value, []).append(label)
    mixed = any(_repeats(own, labels) for own in spellings.values() for labels in by_file)
    # Where one file has `True` and `true` among other words, letter case may be the very question.
    if mixed and None in values.values() and not folds_case:
        return []
    names = {
        value: max(own, key=lambda label: [labels[label] for labels in by_file])
        for value, own in spellings.items()
    }
    if names.keys() == {"0", "1"} and is_number(names["0"]) != is_number(names["1"]):
        names = {"0": "0", "1": "1"}  # As `false` and `1`, they would sort the wrong way round.
    renamed = {
        label: names[value]
        for value, own in spellings.items()
        for label in own
        if label != names[value]
    }
    if not renamed:
        return []
    for rows in splits.values():
        rows[:] = [
            replace(row, label=renamed[str(row.label)]) if row.label in renamed else row
            for row in rows
        ]
    label, name = next(iter(renamed.items()))
    return [f"Labels that differ only in spelling are one class: {label!r} is read as {name!r}."]


def _value(label: str, folds_case: bool) -> str | None:
    """What the spellings of one class share. None for a label that has only its own."""
    if whole := _WHOLE.fullmatch(label):
        return whole[1]
    if label.casefold() in _NUMBER_OF or (folds_case and len(label) > 1):
        return label.casefold()
    return None


def _repeats(spellings: Collection[str], labels: Collection[str]) -> bool:
    return sum(label in labels for label in spellings) > 1
