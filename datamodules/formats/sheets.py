"""What every reader of a table is asked for, and what it gives."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

from lightprobe.core.errors import UserError

Field = str | list[Any]
"""Text, which is empty where a value is missing. Only a `nested` column may hold a list."""


class Wanted(NamedTuple):
    """Names of columns, matched without regard to case, or else their positions from 1."""

    required: Sequence[str]
    """The text's column comes first."""
    optional: Sequence[str] = ()
    guessed: Sequence[str] = ()
    """Optional too, but they may hold anything, so nothing in them is a mistake."""
    nested: Sequence[str] = ()
    """Those of the others that may hold lists."""

    @property
    def by_position(self) -> bool:
        return all(map(position_of, self.required))


@dataclass(frozen=True)
class Sheet:
    columns: list[str]
    """The names of all the columns, wanted or not. Without a header, their positions."""
    found: dict[str, int]
    """Where in `columns` each wanted one is."""
    fields: dict[str, Sequence[Field]]
    """By wanted name, one for each row. Without a header, every column is here."""
    place: str
    """With one of `numbers`, it says where a row is: `a.csv, line`."""
    numbers: Sequence[int]
    notes: list[str] = field(default_factory=list)
    has_header: bool = True
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For the wanted columns that are declared to hold the numbers of classes."""

    def where(self, row: int) -> str:
        return f"{self.place} {self.numbers[row]}"


class MissingColumns(UserError):
    def __init__(self, where: object, required: Sequence[str], seen: str) -> None:
        super().__init__(
            f"{where}: the columns {' and '.join(map(repr, required))} are not all among "
            f"{seen[:200]!r}. Name yours with data.text_column, data.label_column, "
            "data.span_column or data.minimal_pair. Without a header, give positions from 1."
        )

    def __reduce__(self) -> tuple[type[UserError], tuple[Any, ...]]:
        return UserError, self.args


class Numeral(str):
    """A number of JSON, spelt as it was written."""

    __slots__ = ()


def position_of(name: str) -> int | None:
    return int(name) if re.fullmatch(r"[1-9][0-9]{0,5}", name) else None


def find_columns(names: Sequence[str], wanted: Wanted, where: object) -> dict[str, int] | None:
    """Where in `names` each wanted column is, or None if a required one is not there."""
    folded, found = [name.strip().casefold() for name in names], {}
    for name in chain(wanted.required, wanted.optional, wanted.guessed):
        if name.casefold() in folded:
            found[name] = folded.index(name.casefold())
        elif (position := position_of(name)) and position <= len(names):
            found[name] = position - 1
        elif name in wanted.required:
            return None
    for name in found:
        if folded.count(name.casefold()) > 1 and name not in wanted.guessed:
            raise UserError(f"{where}: more than one column is named {name!r}. Rename the others.")
    return found


def positions(count: int) -> list[str]:
    return [str(position) for position in range(1, count + 1)]


def field_of(value: Any, name: str, wanted: Wanted, where: str) -> Field:
    """A typed value as a CSV file would spell it."""
    if isinstance(value, list | dict):
        if name in wanted.guessed:
            return json.dumps(value, default=str)
        if isinstance(value, dict) or name not in wanted.nested:
            hint = " For a label on each word, set task=tag." * isinstance(value, list)
            raise UserError(f"{where}: {name!r} must be one text or number.{hint}")
        return value
    return "" if value is None else str(value)
