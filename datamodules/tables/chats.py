"""A chat in a field of a table: a list of messages, or such a list written as text."""

import json
import re
from collections.abc import Sequence
from typing import Any
from unicodedata import normalize

from backbones.text import Message
from datamodules.formats.lists import parse_list
from datamodules.formats.sheets import Field, Numeral
from lightprobe.core.errors import UserError

_OPENING = re.compile(r"""\s*\[\s*\{\s*["']""")
_KEY = re.compile(r"""["'](role|content|from)["']\s*:""")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def chats_among(fields: Sequence[Field]) -> list[int]:
    """The rows that look like chats, rightly written or not."""
    return [
        row
        for row, own in enumerate(fields)
        if isinstance(own, list) or (_OPENING.match(own) and _KEY.search(own))
    ]


def read_chat(field: Field, where: str) -> list[Message]:
    """Messages with a `role` and a `content` that are text, and whatever else they hold."""
    given = parse_list(field) if isinstance(field, str) else field
    if given is None:
        raise UserError(
            f"{where}: the column holds chats, but {field[:60]!r} is not a JSON list of messages."
        )
    return [_message(own, f"{where}: message {n}") for n, own in enumerate(given, start=1)]


def _message(given: Any, which: str) -> Message:
    if not isinstance(given, dict):
        hint = " For a label on each word, set task=tag." * isinstance(given, str)
        raise UserError(
            f"{which} must have a role and a content, and is {str(given)[:60]!r}.{hint}"
        )
    # Parquet gives every message the keys of all the others, with nulls in them.
    own = {key: _typed(value) for key, value in given.items() if value is not None}
    if "role" not in own and {"from", "value"} <= own.keys():
        speaker = str(own.pop("from"))
        own |= {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": own.pop("value")}
    role, content = own.pop("role", None), own.pop("content", "" if "tool_calls" in own else None)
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
        **own,
    }


def _typed(value: Any) -> Any:
    """A template writes the arguments of a tool out again, so their numbers must be numbers."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    return json.loads(value) if isinstance(value, Numeral) else value
