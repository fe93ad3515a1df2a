"""Labels that programs spell in different ways: 1 and 1.0, True and true, and a missing one."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from operator import attrgetter

from datamodules.tables.label_types import first_of_each_label, is_number
from datamodules.tables.rows import Row
from lightprobe.core.errors import UserError

MISSING = {"na", "n/a", "#n/a", "<na>", "nan", "null"}
"""In lower case. `None` is more often the name of a class."""
MAX_CLASSES_BESIDE_MISSING = 20

_WHOLE = re.compile(r"(0|-?[1-9]\d{0,17})(?:\.0+)?", re.ASCII)
_NUMBER_OF = {"false": "0", "true": "1"}


def skip_missing(splits: dict[str, list[Row]], counts: Counter[str]) -> list[str]:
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


def spell_alike(splits: dict[str, list[Row]]) -> list[str]:
    """Give each class one spelling in place: the training file's, if that has just one."""
    by_file = [dict.fromkeys(map(attrgetter("label"), rows)) for rows in splits.values()]
    values = {label: _value(label) for labels in by_file for label in labels}
    if {*values.values()} <= {*_NUMBER_OF, *_NUMBER_OF.values()}:
        values = {label: _NUMBER_OF.get(str(value), value) for label, value in values.items()}
    spellings: dict[str, list[str]] = {}
    for label, value in values.items():
        if value is not None:
            spellings.setdefault(value, []).append(label)
    mixed = any(_repeats(own, labels) for own in spellings.values() for labels in by_file)
    # Where one file has `True` and `true` among other words, letter case may be the very question.
    if all(len(own) == 1 for own in spellings.values()) or (mixed and None in values.values()):
        return []
    plain = any(_repeats(own, by_file[0]) for own in spellings.values())
    renamed = {
        label: name
        for value, own in spellings.items()
        for label in own
        if (name := value if plain else own[0]) != label
    }
    for rows in splits.values():
        rows[:] = [
            replace(row, label=renamed[str(row.label)]) if row.label in renamed else row
            for row in rows
        ]
    label, name = next(iter(renamed.items()))
    return [f"Labels that differ only in spelling are one class: {label!r} is read as {name!r}."]


def _value(label: str) -> str | None:
    if whole := _WHOLE.fullmatch(label):
        return whole[1]
    return label.casefold() if label.casefold() in _NUMBER_OF else None


def _repeats(spellings: Collection[str], labels: Collection[str]) -> bool:
    return sum(label in labels for label in spellings) > 1
