"""One row of a table: a text, a pair or a chat, the part that its label is about, and the label."""

import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from unicodedata import category, normalize

from backbones.conversation import Conversation
from backbones.corpus import word_spans
from datamodules.formats.sheets import Field, Place
from lightprobe_core.errors import UserError

MISSING = {"na", "n/a", "#n/a", "<na>", "nan", "null"}
"""How programs spell a missing value, in lower case. `None` is more often the name of a class."""
END_PUNCTUATION = ".!?,;:。、।؟"
UNSPACED = r"\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f"
"""Scripts with no spaces between words: Thai, Lao, Tibetan, Burmese, Khmer, kana and Han."""

# Korean has spaces, but not before its particles.
_BORDERLESS = re.compile(rf"[{UNSPACED}\uac00-\ud7af\U00020000-\U0003ffff]")
_OFFSET = re.compile(r"(\d{1,9})(?:[.,]0*)?")

Label = str | float | tuple[str, ...] | tuple[float, ...]
"""A class or a quantity, or one for each of several columns, whose classes are "0" and "1".

Quantities are text until all have been read.
"""


def is_quantity(label: Label) -> bool:
    return isinstance(label[0] if isinstance(label, tuple) else label, float)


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
    chat: Conversation | None = None
    """`text` is then all that it says, a part on each line."""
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
    gap: str = " "
    """What stands between the texts of a pair, for a model that reads them as one."""
    place: Place = field(default=(), compare=False)
    """Which row of the user's it is, as predictions and exports give it: `dict(row.place)`."""
    source: str = ""
    """What the source column holds."""
    scores: tuple[tuple[str, float], ...] = ()
    """The name and value of each baseline column."""
    ask: str = ""
    """What `ask.prompt` makes of the row."""
    chat_columns: Mapping[str, Field] | None = field(default=None, compare=False)
    """Of a plain text, what its row holds for a chat, such as `system`, should it become one."""

    @property
    def marked(self) -> str:
        return self.text[slice(*self.span)]

    @property
    def identity(self) -> Hashable:
        """Equal for rows about the same text, chat or pair."""
        return self.chat or self.pair or self.text

    def with_chat(self, chat: Conversation) -> "Row":
        return replace(self, chat=chat, text=(text := chat.text), span=(0, len(text)))


Splits = dict[str, list[Row]]


def plain_text(row: Row) -> Hashable:
    """Equal for copies: texts that are equal up to case, white space and end punctuation."""
    if chat := row.chat:  # The ids of calls say nothing, and a template may drop earlier reasoning.
        parts = (part for part in chat.parts if not chat.is_earlier_reasoning(part))
        said = tuple((part.role, part.kind, folded(part.spelt)) for part in parts)
        return said, str(sorted(chat.template_kwargs.items()))
    return tuple(map(folded, row.pair)) if row.pair else folded(row.text)


def folded(text: str) -> str:
    letters = "".join(normalize("NFKC", text).casefold().split())
    return letters.rstrip(END_PUNCTUATION) or letters


def find_span(text: str, marks: dict[str, str], where: str) -> tuple[int, int]:
    """The characters that `span`, `start` and `end` point to: the whole text if they are empty."""
    span, start, end = (marks.get(name, "").strip() for name in ("span", "start", "end"))
    if start or end:
        # A column with a gap in it leaves pandas as 4.0, 10.0.
        first, last = (
            int(match[1]) if match else -1 for match in map(_OFFSET.fullmatch, (start, end))
        )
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
        if found := [place for place in places if all(_is_border(text, at) for at in place)]:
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
    if len(around) < 2 or any(category(character)[0] not in "LMN" for character in around):
        return True
    return bool(_BORDERLESS.search(around)) or any(at in word for word in word_spans(text))
