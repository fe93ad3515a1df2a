"""One text from several columns: by a prompt with gaps, or as a prompt and its completion."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from datamodules.formats.sheets import Field, Sheet, parse_list
from datamodules.tables.rows import UNSPACED
from lightprobe_core.errors import UserError

_PART = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")
_BRACES = "Write a brace that is meant as text twice, as in {{ and }}."
_NEEDS_NO_SPACE = re.compile(rf".[.,;:!?)\]]|[{UNSPACED}\u3000-\u303f\uff01-\uff1f][{UNSPACED}]")
_ASKERS = ("system", "developer", "user", "human")


@dataclass(frozen=True)
class Prompt:
    """Such as `Is this true? {statement}`. A column's name may hold any character but a brace."""

    texts: tuple[str, ...]
    """What stands before, between and after the `gaps`."""
    gaps: tuple[str, ...]
    """The column that fills each."""
    key: str = "data.prompt"
    """For messages."""

    @classmethod
    def parse(cls, written: str, key: str = "data.prompt") -> "Prompt":
        texts, gaps, done = [""], [], 0
        for part in _PART.finditer(written):
            texts[-1] += written[done : part.start()]
            done = part.end()
            if part[0] in ("{{", "}}"):
                texts[-1] += part[0][0]
            elif name := (part[1] or "").strip():
                gaps.append(name)
                texts.append("")
            else:
                raise UserError(f"{key}: {part[0]!r} names no column. {_BRACES}")
        texts[-1] += written[done:]
        if not gaps:
            raise UserError(
                f"{key} names no column, so every row would have the same text. Put a column's "
                "name in braces, as in 'Is this true? {text}'."
            )
        return cls(tuple(texts), tuple(gaps), key)

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.gaps))

    def renamed(self, names: Mapping[str, str]) -> str:
        """As it is written, with other names for its columns."""
        texts = [text.replace("{", "{{").replace("}", "}}") for text in self.texts]
        gaps = [f"{{{names[gap]}}}" for gap in self.gaps]
        return "".join(text + gap for text, gap in zip(texts, [*gaps, ""], strict=True))

    def fill(self, values: Mapping[str, str]) -> str:
        """A value is as it was written, but does not double a space that stands beside it."""
        made = self.texts[0]
        for name, after in zip(self.gaps, self.texts[1:], strict=True):
            value = values[name].lstrip(" ") if made.endswith(" ") else values[name]
            made += (value.rstrip(" ") if after.startswith(" ") else value) + after
        return made

    def fill_rows(self, sheet: Sheet) -> list[str]:
        """A text for each row, which is empty if all its columns are."""
        if missing := [name for name in self.columns if name not in sheet]:
            raise self.lacks(missing, sheet.origin, ", ".join(sheet.names))
        columns = [sheet.fields(name) for name in self.columns]
        texts = []
        for index, row in enumerate(zip(*columns, strict=True)):
            values = {}
            for name, value in zip(self.columns, row, strict=True):
                if not isinstance(value, str):
                    raise UserError(
                        f"{sheet.where(index)}: {self.key} needs a text or a number in {name!r}, "
                        "which holds a list or an object."
                    )
                values[name] = value
            texts.append(self.fill(values) if "".join(values.values()).strip() else "")
        return texts

    def lacks(self, names: Sequence[str], where: object, seen: str) -> UserError:
        return UserError(
            f"{self.key}: {where} has no column named {' or '.join(map(repr, names))}, only "
            f"{seen[:200]!r}. {_BRACES}"
        )


def gap_between(prompt: str, completion: str) -> str:
    """The white space that either has where they meet, or else the space that running text has."""
    before, after = prompt.rstrip(), completion.lstrip()
    closing, opening = prompt[len(before) :], completion[: len(completion) - len(after)]
    if closing or opening:
        return closing if closing.endswith(" ") and opening == " " else closing + opening
    return "" if _NEEDS_NO_SPACE.fullmatch(before[-1:] + after[:1]) else " "


def one_chat(prompt: Field, completion: Field, are_chats: Sequence[bool], where: str) -> list[Any]:
    """Their messages, as the file has them. A plain text is the user's turn, or the assistant's.

    Empty if either is. Some sets repeat the prompt in the completion, and it is then read once.
    """
    first = _messages(prompt, are_chats[0], "user", where)
    second = _messages(completion, are_chats[1], "assistant", where)
    if not (first and second):
        return []
    if _spoken(second[0])[0] not in _ASKERS:
        return [*first, *second]
    if {_spoken(message)[1] for message in first} <= {_spoken(message)[1] for message in second}:
        return second
    if all(_spoken(message)[0] == "system" for message in first):
        return [*first, *second]
    raise UserError(
        f"{where}: the second column neither continues the first with the assistant's turn nor "
        "repeats it, so they are not one chat. To tell two chats apart, set data.minimal_pair."
    )


def _messages(field: Field, is_chat: bool, role: str, where: str) -> list[Any]:
    if isinstance(field, str) and not is_chat:
        return [{"role": role, "content": field.strip()}] if field.strip() else []
    found = parse_list(field) if isinstance(field, str) else field
    if found is None:
        raise UserError(
            f"{where}: the column holds chats, but {str(field)[:60]!r} is not a JSON list of "
            "messages."
        )
    return [found] if isinstance(found, dict) else found


def _spoken(message: Any) -> tuple[str, str]:
    """Its role and content, in OpenAI's layout or ShareGPT's."""
    parts = message if isinstance(message, dict) else {}
    role, content = parts.get("role", parts.get("from")), parts.get("content", parts.get("value"))
    return str(role).casefold(), str(content).strip()
