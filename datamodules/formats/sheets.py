"""What every reader of a table gives: named columns, and the place of each row in its file."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lightprobe_core.errors import UserError, each_line

Names = str | int | Sequence[str | int]
"""One column or several, each by its name or its position from 1."""
Field = str | list[Any] | dict[str, Any]
"""Text, which is empty where a value is missing, or a nested value as its file has it."""
Place = tuple[tuple[str, str | int], ...]
"""A row's `row` from 0 and its `id`, if it has one. Also its `file` or `column`, of several."""

PIECE_ROWS = 1000
"""A file that is streamed is held this many rows at a time."""
FOR_CLASSES = "Texts with no labels need a file for each class: data.train={a: FILE, b: FILE}."
_WHOLE = re.compile(r"(0|-?[1-9][0-9]{0,14})(\.0)?")  # A gap makes pandas write 7.0.


@dataclass(frozen=True)
class Sheet:
    """A column is asked for by its name, in any case, or else by its position from 1."""

    origin: object
    names: list[str]
    """Without a header, the positions."""
    values: Callable[[int], Sequence[Any]]
    """Those of the column at an index of `names`, with None for what is missing."""
    unit: str
    """What `numbers` count: `line` or `row`."""
    numbers: Sequence[int]
    notes: list[str] = field(default_factory=list)
    has_header: bool = True
    class_names: Mapping[int, Sequence[str]] = field(default_factory=dict)
    """By index, for the columns that are declared to hold the numbers of classes."""
    indices: Sequence[int] = ()
    """Each row's among those of its file, unless these are all of them."""
    faults: Mapping[int, str] = field(default_factory=dict)
    """In a piece of a file, what is wrong with the rows that could not be read, by their number."""

    def __len__(self) -> int:
        return len(self.numbers)

    def __contains__(self, name: str) -> bool:
        return self.index(name) is not None

    def index(self, name: str) -> int | None:
        return find_column(self.names, name, self.origin)

    def declared_classes(self, name: str) -> Sequence[str]:
        """The names of a column's classes, if it has any."""
        return () if (index := self.index(name)) is None else self.class_names.get(index, ())

    def where(self, row: int) -> str:
        return f"{self.origin}, {self.unit} {self.numbers[row]}"

    def places(self) -> list[Place]:
        """Ids are numbers if all are plainly that, so that every format gives the same."""
        rows = self.indices or range(len(self))
        names = [name.strip().casefold() for name in self.names]
        if "id" not in names:
            return [(("row", row),) for row in rows]
        ids = ["" if id_ is None else str(id_).strip() for id_ in self.values(names.index("id"))]
        are_whole = all(map(_WHOLE.fullmatch, filter(None, ids)))
        return [
            (("row", row), ("id", int(float(id_)) if are_whole else id_))
            if id_
            else (("row", row),)
            for row, id_ in zip(rows, ids, strict=True)
        ]

    def fields(self, name: str) -> list[Field]:
        """Numbers are spelt as a CSV file would. A column that is not there is empty."""
        if (index := self.index(name)) is None:
            return [""] * len(self)
        return [value if type(value) is str else _field(value) for value in self.values(index)]

    def strings(self, name: str) -> list[str]:
        """Stripped, from a column that may hold no nested value."""
        fields = self.fields(name)

        def refuse(row: int) -> None:
            is_list = isinstance(fields[row], list)
            hint = " For a label on each word, set task=tag." if is_list else ""
            raise UserError(f"{self.where(row)}: {name!r} must be one text or number.{hint}")

        each_line(refuse, (row for row, value in enumerate(fields) if type(value) is not str))
        return [str(value).strip() for value in fields]


class MissingColumns(UserError):
    def __init__(self, where: object, required: Sequence[str], seen: str) -> None:
        super().__init__(
            f"{where}: the columns {' and '.join(map(repr, required))} are not all among "
            f"{seen[:200]!r}. Name yours with data.text_column, data.label_column, "
            "data.span_column or data.minimal_pair. Without a header, give positions from 1."
        )
        self.seen = seen

    def __reduce__(self) -> tuple[type[UserError], tuple[Any, ...]]:
        return UserError, self.args


def names_of(given: Names | None) -> tuple[str, ...]:
    if given is None:
        return ()
    return (str(given),) if isinstance(given, str | int) else tuple(map(str, given))


def find_column(names: Sequence[str], name: str, where: object) -> int | None:
    """Its index. A name wins over a position."""
    folded = [other.strip().casefold() for other in names]
    if name and name.casefold() in folded:
        if folded.count(name.casefold()) > 1:
            raise UserError(f"{where}: more than one column is named {name!r}. Rename the others.")
        return folded.index(name.casefold())
    return int(name) - 1 if is_position(name) and int(name) <= len(names) else None


def has_columns(names: Sequence[str], required: Sequence[str], where: object) -> bool:
    return all(find_column(names, name, where) is not None for name in required)


def is_position(name: str) -> bool:
    return bool(re.fullmatch(r"[1-9][0-9]{0,5}", name))


def positions(count: int) -> list[str]:
    return [str(position) for position in range(1, count + 1)]


def parse_list(text: str) -> list[Any] | None:
    """A list in a field: JSON, or the Python literal that pandas writes. No code is run."""
    if not text.lstrip().startswith("["):
        return None if text.strip() else []
    for parse in (json.loads, _literal):
        try:
            return found if isinstance(found := parse(text), list) else None
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None


def _field(value: Any) -> Field:
    if isinstance(value, list | dict):
        return value
    return "" if value is None else str(value)


def _literal(text: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # About odd escapes.
        return ast.literal_eval(text.strip())
