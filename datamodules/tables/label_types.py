"""Telling classes from quantities, and reading the quantities."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal
from unicodedata import normalize

from datamodules.tables.rows import Label, Row
from lightprobe.core.errors import UserError

# Whole numbers with more distinct values than this are taken as quantities, not as classes.
MAX_NUMBERED_CLASSES = 20

_NUMBER = re.compile(r"[-+]?((0|[1-9]\d*)([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?", re.ASCII)
# A number with a currency, a unit or a mark between its thousands.
_DRESSED = re.compile(
    r"[-+−]?[$€£¥]? ?[-+−]?(\d{1,3}([,.'’\s]\d{3})+|\d+)([.,]\d+)?(\s?[%$€£¥]|\s[^\W\d]{1,3})?"
)
_PLAIN_DIGITS = "Write numbers in plain digits, with no unit or thousands separator."
_TWO_IDS = re.compile(r"(\d{1,2}),([1-9]\d?)")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")

LabelType = Literal["auto", "classes", "numbers"]


def convert_labels(
    splits: dict[str, list[Row]], columns: Sequence[str], label_type: LabelType
) -> list[str]:
    """Turn the labels into floats in place if they are quantities, and say which they were."""
    places: list[dict[str, str]] = [{} for _ in columns]
    for row in first_of_each_label(splits):
        for own, label in zip(places, _fields(row), strict=True):
            own.setdefault(label, row.where)
    if len(columns) > 1:
        advice = "is not a number. Several label columns must all hold numbers."
        pairs = zip(places, columns, strict=True)
        _convert(splits, [_numbers(own, f"in the column {name!r} {advice}") for own, name in pairs])
        return []
    [labels] = places
    values = _parse(labels)
    quantities = len(values) > MAX_NUMBERED_CLASSES or any(value % 1 for value in values.values())
    if label_type == "auto" and len(values) == len(labels) and not quantities:
        for rows in splits.values():
            if all(row.label != rows[-1].label for row in rows[:-1]):
                _refuse_total(rows[-1], [(values[str(row.label)],) for row in rows])
        hint = "The labels are read as classes. For quantities, set data.label_type=numbers."
        return [hint] * (len({*values.values()}) > 2) + _lookalike_classes(labels)
    mostly_quantities = quantities and 2 * len(values) > len(labels)
    if label_type == "classes":
        return _lookalike_classes(labels)
    if label_type == "auto" and not mostly_quantities:
        return _dressed_numbers(labels, values) + _lookalike_classes(labels)
    advice = "is not a number, as the others are. Correct it, or set data.label_type=classes."
    _convert(splits, [_numbers(labels, advice)])
    hint = "The labels are read as quantities. For classes, set data.label_type=classes."
    return [hint] if label_type == "auto" else []


def refuse_ambiguous(splits: Mapping[str, Sequence[Row]]) -> None:
    """Numbers that might as well be the ids of classes, or sets of such ids."""
    places = {str(row.label): row.where for row in first_of_each_label(splits)}
    values = _parse(places)
    if len(values) < len(places):
        return
    advice = "Set data.label_type=classes or data.label_type=numbers."
    ordered = sorted({*values.values()})
    runs_on = ordered[0] in (0, 1) and ordered == [ordered[0] + n for n in range(len(ordered))]
    if runs_on and len(ordered) > MAX_NUMBERED_CLASSES:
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


def first_of_each_label(splits: Mapping[str, Sequence[Row]]) -> list[Row]:
    first: dict[Label, Row] = {}
    for rows in splits.values():
        for row in rows:
            first.setdefault(row.label, row)
    return list(first.values())


def is_number(label: str) -> bool:
    return bool(_NUMBER.fullmatch(label))


def _dressed_numbers(places: Mapping[str, str], plain: Mapping[str, float]) -> list[str]:
    """Labels such as `12%` would pass for classes. Many of them surely are not."""
    dressed = [x for x in places if x not in plain and not x.isdigit() and _DRESSED.fullmatch(x)]
    if not dressed or 2 * (len(dressed) + len(plain)) <= len(places):
        return []
    cause = f"{places[dressed[0]]}: the label {dressed[0]!r} looks like a quantity"
    if len(places) > MAX_NUMBERED_CLASSES:
        raise UserError(f"{cause}. {_PLAIN_DIGITS} For classes, set data.label_type=classes.")
    return [f"{cause}, but is read as a class. {_PLAIN_DIGITS}"]


def _fields(row: Row) -> list[str]:
    return list(map(str, row.label if isinstance(row.label, tuple) else [row.label]))


def _parse(places: Mapping[str, str]) -> dict[str, float]:
    values = {label: float(label.replace(",", ".")) for label in places if _NUMBER.fullmatch(label)}
    return {label: value for label, value in values.items() if abs(value) < 1e18}


def _numbers(places: Mapping[str, str], complaint: str) -> dict[str, float]:
    """The value of every label of a column. `places` says where each first occurs."""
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


def _convert(splits: dict[str, list[Row]], values: Sequence[Mapping[str, float]]) -> None:
    for rows in splits.values():
        labels = [
            tuple(own[field] for own, field in zip(values, _fields(row), strict=True))
            for row in rows
        ]
        _refuse_total(rows[-1], labels)
        rows[:] = [
            replace(row, label=label if len(values) > 1 else label[0])
            for row, label in zip(rows, labels, strict=True)
        ]


def _refuse_total(row: Row, labels: Sequence[tuple[float, ...]]) -> None:
    """`row` is the last of those that have `labels`."""
    if "total" in row.text.casefold().split() and any(
        math.isclose(last, math.fsum(above)) for *above, last in zip(*labels, strict=True)
    ):
        raise UserError(f"{row.where}: this row is the total of those above. Remove it.")


def _lookalike_classes(places: Mapping[str, str]) -> list[str]:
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
