"""One labelled text, and the part of it that the label is about."""

import re
from dataclasses import dataclass

from lightprobe.core.errors import UserError

MARKS = ("span", "start", "end")

Label = str | float | tuple[str, ...] | tuple[float, ...]
"""A class, a quantity or several quantities. Quantities are text until all have been read."""


@dataclass(frozen=True, slots=True)
class Row:
    text: str
    span: tuple[int, int]
    """The half-open range of characters that the label is about."""
    label: Label
    where: str
    group: str = ""
    """What the group column holds."""
    split: str = ""
    """What the split column holds."""
    chat: str = ""
    """A chat's messages, as a JSON list. `text` is then their contents, one on each line."""
    pair: tuple[str, str] | None = None
    """The two texts of a pair. `text` is then both, one on each line."""
    second_span: tuple[int, int] | None = None
    """Where the label is about how `span` relates to another part."""
    closing_space: str = ""
    """What was stripped from the end of `text`. It is read where the last token is."""

    @property
    def marked(self) -> str:
        return self.text[slice(*self.span)]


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
