"""Whether the first row is a header, where columns are asked for by position."""

import re
from collections import Counter
from collections.abc import Sequence

SAMPLE = 1000

_NAME = re.compile(
    r"(text|sentence|statement|prompt|input|word|token|label|class|(ner|pos)?_?tag|target)s?_?\d?",
    re.I,
)
_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?", re.I)


def is_usual_name(field: str) -> bool:
    return bool(_NAME.fullmatch(field.strip()))


def judge_first_row(rows: Sequence[Sequence[str]], columns: Sequence[int]) -> tuple[bool, str]:
    """The verdict and a note, from the `columns` that are read. The first is the text's."""
    first = rows[0]
    odd = [at for at in dict.fromkeys(columns) if _stands_out(rows, at)]
    names = ", ".join(repr(first[at][:40]) for at in odd)
    if columns[0] in odd and (len(odd) > 1 or is_usual_name(first[columns[0]])):
        return True, f"this is read as a header, since it holds {names}."
    if odd and odd != [columns[0]]:
        return False, (
            f"this is read as a row, though no other row is like it in {names}. If it is a "
            "header, give the columns by name."
        )
    return False, ""


def _stands_out(rows: Sequence[Sequence[str]], at: int) -> bool:
    own, others = rows[0][at].strip(), Counter(row[at].strip() for row in rows[1:SAMPLE])
    others.pop("", 0)
    if not own or not others or _NUMBER.fullmatch(own):
        return False
    if any(row[at].strip() == own for row in rows[1:]):
        return False
    spaced = sum(count for value, count in others.items() if " " in value)
    return bool(
        is_usual_name(own)
        or all(map(_NUMBER.fullmatch, others))
        or min(others.values()) > 1
        or (" " not in own and spaced > 0.9 * others.total())
    )
