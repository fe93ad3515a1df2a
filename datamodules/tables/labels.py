"""From labels as they are written to classes or quantities, for tables and tensors alike.

Programs spell one class in several ways (1 and 1.0, pos and Pos), and a missing label too. Each
step changes `splits` in place, and returns notes on what it did.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal
from unicodedata import normalize

from datamodules.tables.rows import MISSING, Row, Splits
from lightprobe_core.errors import UserError

FEW_CLASSES = 20
"""Whole numbers with more distinct values than this are taken as quantities, not as classes."""

_NUMBER = re.compile(r"[-+]?((0|[1-9]\d*)([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?", re.ASCII)
_WHOLE = re.compile(r"(0|-?[1-9]\d{0,17})(?:\.0+)?", re.ASCII)
_NUMBER_OF = {"false": "0", "true": "1"}
_YES_OR_NO = _NUMBER_OF | {"no": "0", "yes": "1", "n": "0", "y": "1", "0.0": "0", "1.0": "1"}
# A number with a currency, a unit or a mark between its thousands.
_FORMATTED = re.compile(
    r"[-+−]?[$€£¥]? ?[-+−]?(\d{1,3}([,.'’\s]\d{3})+|\d+)([.,]\d+)?(\s?[%$€£¥]|\s[^\W\d]{1,3})?"
)
_TWO_IDS = re.compile(r"(\d{1,2}),([1-9]\d?)")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_PLAIN_DIGITS = "Write numbers in plain digits, with no unit or thousands separator."

LabelType = Literal["auto", "classes", "numbers"]
Places = Mapping[str, str]
"""The distinct labels of a column, each with where it first occurs."""


def read_labels(
    splits: Splits, counts: Counter[str], columns: Sequence[str], label_type: LabelType, sound: bool
) -> list[str]:
    if len(columns) > 1:
        if label_type != "numbers" and _make_yes_or_no(splits, label_type == "classes"):
            return [
                "Each label column is read as yes (1) or no (0). For quantities, set "
                "data.label_type=numbers."
            ]
        advice = "is not a number. Several label columns must all hold numbers, or yes and no."
        numbers = [
            _numbers(_places(splits, subtask), f"in the column {name!r} {advice}")
            for subtask, name in enumerate(columns)
        ]
        _make_quantities(splits, numbers)
        return []
    is_auto = label_type == "auto"
    notes = [] if label_type == "classes" else _skip_missing(splits, counts)
    respelt = _spell_alike(splits, folds_case=sound and is_auto)
    places = _places(splits)
    values = _parse(places)
    if sound and is_auto and len(values) == len(places):
        _refuse_ambiguous(places, values)
    are_measures = len(values) > FEW_CLASSES or any(value % 1 for value in values.values())
    if label_type == "numbers" or (is_auto and are_measures and 2 * len(values) > len(places)):
        advice = "is not a number, as the others are. Correct it, or set data.label_type=classes."
        _make_quantities(splits, [_numbers(places, advice)])
        hint = "The labels are read as quantities. For classes, set data.label_type=classes."
        return [*notes, hint] if is_auto else notes
    notes += respelt
    _refuse_other_classes(splits)
    if is_auto and len(values) == len(places):
        for rows in splits.values():
            if all(row.label != rows[-1].label for row in rows[:-1]):
                _refuse_total(rows[-1], [(values[str(row.label)],) for row in rows])
        if len(set(values.values())) > 2:
            notes += [
                "The labels are read as classes. For quantities, set data.label_type=numbers."
            ]
    elif is_auto:
        notes += _formatted_numbers(places, values)
    return notes + _lookalike_classes(places)


def _places(splits: Splits, subtask: int = 0) -> Places:
    places: dict[str, str] = {}
    for rows in splits.values():
        for row in rows:
            label = row.label[subtask] if isinstance(row.label, tuple) else row.label
            places.setdefault(str(label), row.where)
    return places


def _make_yes_or_no(splits: Splits, is_asked_for: bool) -> bool:
    """Of several label columns, if they hold nothing else."""
    places = {
        str(label): row.where
        for rows in splits.values()
        for row in reversed(rows)
        if isinstance(row.label, tuple)
        for label in row.label
    }
    spelt = {label: repr(value) for label, value in _parse(places).items()}
    digits = {label: _YES_OR_NO.get(spelt.get(label, label.lower()), "") for label in places}
    if others := [label for label in places if not digits[label]]:
        if is_asked_for or any(label.isalpha() for label in places if digits[label]):
            raise UserError(
                f"{places[others[-1]]}: the label {others[-1]!r} is neither yes nor no. Several "
                "label columns must all hold yes and no, or all hold numbers."
            )
        return False
    for rows in splits.values():
        rows[:] = [
            replace(row, label=tuple(digits[str(label)] for label in row.label))
            for row in rows
            if isinstance(row.label, tuple)
        ]
    return True


def _skip_missing(splits: Splits, counts: Counter[str]) -> list[str]:
    """Among numbers `NA` is a gap. Among names it may be one, and is pointed out."""
    places = _places(splits)
    gaps = [label for label in places if label.casefold() in MISSING]
    others = [label for label in places if label not in gaps]
    if not gaps or not others:
        return []
    found = f"{places[gaps[0]]}: the label {gaps[0]!r}"
    if not all(_NUMBER.fullmatch(label) or label.casefold() in _NUMBER_OF for label in others):
        note = f"{found} is read as a class. If it stands for a missing label, leave it empty."
        return [note] if len(others) <= FEW_CLASSES else []
    for rows in splits.values():
        if not (labelled := [row for row in rows if row.label not in gaps]):
            raise UserError(f"{rows[0].where}: this label is missing, as are all that follow.")
        counts["rows_without_label"] += len(rows) - len(labelled)
        rows[:] = labelled
    return [f"{found} is read as missing. To make it a class, set data.label_type=classes."]


def _spell_alike(splits: Splits, folds_case: bool) -> list[str]:
    """Give each class one spelling: its commonest in the first file that has it."""
    by_file = [Counter(str(row.label) for row in rows) for rows in splits.values()]
    keys = {label: _class_key(label, folds_case) for labels in by_file for label in labels}
    if {*keys.values()} <= {*_NUMBER_OF, *_NUMBER_OF.values()}:
        keys = {label: _NUMBER_OF.get(key, key) for label, key in keys.items()}
    spellings: dict[str, list[str]] = {}
    for label, key in keys.items():
        if key:
            spellings.setdefault(key, []).append(label)
    # Where one file has `True` and `true` among other words, letter case may be the very question.
    is_mixed = any(
        len(labels.keys() & alike) > 1 for alike in spellings.values() for labels in by_file
    )
    if is_mixed and not all(keys.values()) and not folds_case:
        return []
    names = {
        key: max(alike, key=lambda label: [labels[label] for labels in by_file])
        for key, alike in spellings.items()
    }
    if names.keys() == {"0", "1"} and names["0"].isalpha() != names["1"].isalpha():
        names = {"0": "0", "1": "1"}  # As `false` and `1`, they would sort the wrong way round.
    renamed = {label: names[key] for label, key in keys.items() if key and label != names[key]}
    if not renamed:
        return []
    for rows in splits.values():
        rows[:] = [
            replace(row, label=renamed[str(row.label)]) if row.label in renamed else row
            for row in rows
        ]
    label, name = next(iter(renamed.items()))
    return [f"Labels that differ only in spelling are one class: {label!r} is read as {name!r}."]


def _class_key(label: str, folds_case: bool) -> str:
    """What the spellings of one class share. Empty for a label that has no other spelling."""
    if whole := _WHOLE.fullmatch(label):
        return whole[1]
    if label.casefold() in _NUMBER_OF or (folds_case and len(label) > 1):
        return label.casefold()
    return ""


def _refuse_other_classes(splits: Splits) -> None:
    """A test with none of training's classes would score 0, and such a dev would choose nothing."""
    known = {str(row.label) for row in splits["train"]}
    for split, rows in splits.items():
        if known.isdisjoint(row.label for row in rows):
            theirs, ours = sorted({str(row.label) for row in rows})[:10], sorted(known)[:10]
            raise UserError(
                f"{rows[0].where}: {split.partition(':')[0]} has the classes {theirs}, and "
                f"training has {ours}. They share none, so spell them alike."
            )


def _refuse_ambiguous(places: Places, values: Mapping[str, float]) -> None:
    """Numbers that might as well be the ids of classes, or sets of such ids."""
    advice = "Set data.label_type=classes or data.label_type=numbers."
    ordered = sorted({*values.values()})
    runs_on = ordered[0] in (0, 1) and ordered == [ordered[0] + n for n in range(len(ordered))]
    if runs_on and len(ordered) > FEW_CLASSES:
        raise UserError(
            f"{next(iter(places.values()))}: the labels run from {ordered[0]:.0f} to "
            f"{ordered[-1]:.0f}, so they may be the ids of classes, or quantities. {advice}"
        )
    others = [label for label in places if not label.isdigit()]
    sets = [_TWO_IDS.fullmatch(label) for label in others]
    if others and all(ids and int(ids[1]) < int(ids[2]) for ids in sets):
        raise UserError(
            f"{places[others[0]]}: the label {others[0]!r} may be a decimal number, or a set of "
            f"two classes. {advice}"
        )


def _formatted_numbers(places: Places, plain: Mapping[str, float]) -> list[str]:
    """Labels such as `12%` would pass for classes. Many of them surely are not."""
    others = (label for label in places if label not in plain and not label.isdigit())
    formatted = list(filter(_FORMATTED.fullmatch, others))
    if not formatted or 2 * (len(formatted) + len(plain)) <= len(places):
        return []
    cause = f"{places[formatted[0]]}: the label {formatted[0]!r} looks like a quantity"
    if len(places) > FEW_CLASSES:
        raise UserError(f"{cause}. {_PLAIN_DIGITS} For classes, set data.label_type=classes.")
    return [f"{cause}, but is read as a class. {_PLAIN_DIGITS}"]


def _lookalike_classes(places: Places) -> list[str]:
    """Of those that were not merged. They may be meant, as in a probe for letter case."""
    first: dict[str, str] = {}
    for label, where in places.items():
        key = normalize("NFKC", label).casefold().removesuffix(".")
        if first.setdefault(key, label) != label:
            return [
                f"{where}: the label {label!r} is a different class from {first[key]!r}. "
                "If they are one, spell them alike."
            ]
    return []


def _parse(places: Places) -> dict[str, float]:
    values = {label: float(label.replace(",", ".")) for label in places if _NUMBER.fullmatch(label)}
    return {label: value for label, value in values.items() if abs(value) < 1e18}


def _numbers(places: Places, complaint: str) -> dict[str, float]:
    """The value of every label of a column."""
    values = _parse(places)
    if others := [label for label in places if label not in values]:
        if any(map(str.isdigit, others[0])):
            complaint += f" {_PLAIN_DIGITS}"
        raise UserError(f"{places[others[0]]}: the label {others[0]!r} {complaint}")
    commas = [label for label in values if "," in label]
    if commas and all(map(_THOUSANDS.fullmatch, commas)):
        raise UserError(
            f"{places[commas[0]]}: the comma in {commas[0]!r} may mark thousands or decimals. "
            "Write the labels with a decimal point and no thousands separator."
        )
    return values


def _make_quantities(splits: Splits, columns: Sequence[Mapping[str, float]]) -> None:
    """`columns` has the value of each label, for each label column."""

    def values_of(row: Row) -> tuple[float, ...]:
        labels = row.label if isinstance(row.label, tuple) else [row.label]
        return tuple(column[str(label)] for column, label in zip(columns, labels, strict=True))

    for rows in splits.values():
        labels = list(map(values_of, rows))
        _refuse_total(rows[-1], labels)
        rows[:] = [
            replace(row, label=label if len(columns) > 1 else label[0])
            for row, label in zip(rows, labels, strict=True)
        ]


def _refuse_total(row: Row, labels: Sequence[tuple[float, ...]]) -> None:
    """`row` is the last of those that have `labels`."""
    if "total" in row.text.casefold().split() and any(
        math.isclose(last, math.fsum(above)) for *above, last in zip(*labels, strict=True)
    ):
        raise UserError(f"{row.where}: this row is the total of those above. Remove it.")
