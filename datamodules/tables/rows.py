"""One labelled text, and the part of it that the label is about."""

import re
from collections.abc import Hashable
from dataclasses import dataclass
from unicodedata import category

from backbones.corpus import word_spans
from lightprobe.core.errors import UserError

MARKS = ("span", "start", "end")
UNSPACED = r"\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f"
"""Scripts with no spaces between words: Thai, Lao, Tibetan, Burmese, Khmer, kana and Han."""

# Korean has spaces, but not before its particles.
_BORDERLESS = re.compile(rf"[{UNSPACED}\uac00-\ud7af\U00020000-\U0003ffff]")
_OFFSET = re.compile(r"(\d{1,9})(?:[.,]0*)?")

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
    keys: tuple[tuple[str, str], ...] = ()
    """The name and value of each column that is plainly a key, such as `pair_id`."""
    related: int | None = None
    """Shared by the rows of a table that must stay together, once those have been looked for."""

    @property
    def marked(self) -> str:
        return self.text[slice(*self.span)]

    @property
    def identity(self) -> Hashable:
        """Equal for rows about the same text, chat or pair."""
        return (self.chat,) if self.chat else self.pair or self.text


def find_span(text: str, marks: dict[str, str], where: str) -> tuple[int, int]:
    """The characters that a row's `MARKS` point to: the whole text if they are empty."""
    span, start, end = (marks.get(name, "").strip() for name in MARKS)
    if start or end:
        # A column with a gap in it leaves pandas as 4.0, 10.0.
        first, last = (int(m[1]) if (m := _OFFSET.fullmatch(x)) else -1 for x in (start, end))
        marked = text[first:last].strip() if 0 <= first < last <= len(text) else ""
        if not marked or span not in ("", marked):
            raise UserError(
                f"{where}: start {start!r} and end {end!r} do not mark "
                f"{repr(span) if span else 'a part'} in the text. Count characters from 0, and let "
                "end be one past the last."
            )
        return first, last
    if not span:
        return 0, len(text)
    # Whole words come first, so that `is` is not found in `this`. Japanese has no such borders.
    anywhere = re.escape(span)
    alone, found = rf"(?<!\w){anywhere}(?!\w)", []
    for pattern in (alone, anywhere, f"(?i){alone}"):
        places = (match.span() for match in re.finditer(pattern, text))
        if found := [own for own in places if all(_is_border(text, at) for at in own)]:
            break
    if not found and span in text:
        raise UserError(
            f"{where}: the span {span!r} occurs only inside another word. Give the whole word, or "
            "place the part by the columns start and end."
        )
    if len(found) != 1:
        raise UserError(
            f"{where}: the span {span!r} occurs {len(found)} times in the text. It must occur "
            "once, or be placed by the columns start and end."
        )
    return found[0]


def _is_border(text: str, at: int) -> bool:
    around = text[max(at - 1, 0) : at + 1]
    if len(around) < 2 or any(category(own)[0] not in "LMN" for own in around):
        return True
    return bool(_BORDERLESS.search(around)) or any(at in word for word in word_spans(text))
