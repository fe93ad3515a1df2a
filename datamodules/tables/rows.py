"""One row of a table: a text, a pair or a chat, the part that its label is about, and the label."""

import json
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any
from unicodedata import category, normalize

from backbones.corpus import word_spans
from backbones.text import Message
from datamodules.formats.json_rows import Numeral
from datamodules.formats.sheets import Field, Place, parse_list
from lightprobe_core.errors import UserError

MISSING = {"na", "n/a", "#n/a", "<na>", "nan", "null"}
"""How programs spell a missing value, in lower case. `None` is more often the name of a class."""
END_PUNCTUATION = ".!?,;:。、।؟"
UNSPACED = r"\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f"
"""Scripts with no spaces between words: Thai, Lao, Tibetan, Burmese, Khmer, kana and Han."""

# Korean has spaces, but not before its particles.
_BORDERLESS = re.compile(rf"[{UNSPACED}\uac00-\ud7af\U00020000-\U0003ffff]")
_OFFSET = re.compile(r"(\d{1,9})(?:[.,]0*)?")
_OPENING = re.compile(r"""\s*\[\s*\{\s*["']""")
_KEY = re.compile(r"""["'](role|content|from)["']\s*:""")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}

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
    gap: str = " "
    """What stands between the texts of a pair, for a model that reads them as one."""
    place: Place = field(default=(), compare=False)
    """Which row of the user's it is, as predictions and exports give it: `dict(row.place)`."""
    source: str = ""
    """What the source column holds."""
    scores: tuple[tuple[str, float], ...] = ()
    """The name and value of each baseline column."""

    @property
    def marked(self) -> str:
        return self.text[slice(*self.span)]

    @property
    def identity(self) -> Hashable:
        """Equal for rows about the same text, chat or pair."""
        return (self.chat,) if self.chat else self.pair or self.text


Splits = dict[str, list[Row]]


def plain_text(row: Row) -> Hashable:
    """Equal for copies: texts that are equal up to case, white space and end punctuation."""
    if row.chat:
        return tuple(
            tuple((key, folded(str(value))) for key, value in sorted(message.items()))
            for message in json.loads(row.chat)
        )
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


def chats_among(fields: Sequence[Field]) -> list[int]:
    """The rows that look like chats, rightly written or not."""
    return [
        row
        for row, field in enumerate(fields)
        if not isinstance(field, str) or (_OPENING.match(field) and _KEY.search(field))
    ]


def read_chat(field: Field, where: str) -> list[Message]:
    """Messages with a `role` and a `content` that are text, and whatever else they hold."""
    if isinstance(field, dict):
        raise UserError(f"{where}: expected one text or a list of messages, and found an object.")
    given = parse_list(field) if isinstance(field, str) else field
    if given is None:
        raise UserError(
            f"{where}: the column holds chats, but {field[:60]!r} is not a JSON list of messages."
        )
    return [_message(turn, f"{where}: message {n}") for n, turn in enumerate(given, start=1)]


def _message(given: Any, which: str) -> Message:
    if not isinstance(given, dict):
        hint = " For a label on each word, set task=tag." if isinstance(given, str) else ""
        raise UserError(
            f"{which} must have a role and a content, and is {str(given)[:60]!r}.{hint}"
        )
    # Parquet gives every message the keys of all the others, with nulls in them.
    message = {key: _typed(value) for key, value in given.items() if value is not None}
    if "role" not in message and {"from", "value"} <= message.keys():
        speaker = str(message.pop("from"))
        message |= {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": message.pop("value")}
    role, content = (
        message.pop("role", None),
        message.pop("content", "" if "tool_calls" in message else None),
    )
    if not isinstance(role, str) or not role.strip():
        raise UserError(f"{which} has no role.")
    if content is None:
        raise UserError(f"{which} has no content.")
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise UserError(f"{which} has content that is not text.")
    # A template may drop a turn of `User` without a word.
    usual = normalize("NFKC", role).casefold().strip(" .:")
    return {
        "role": usual if usual in _ROLES else role.strip(),
        "content": "".join(map(str, texts)),
        **message,
    }


def _typed(value: Any) -> Any:
    """A template writes the arguments of a tool out again, so their numbers must be numbers."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    return json.loads(value) if isinstance(value, Numeral) else value
