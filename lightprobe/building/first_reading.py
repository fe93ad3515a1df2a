"""A table's texts as release 1 read them, for the probes that it saved."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from datamodules.tables.chats import chats_among
from datamodules.tables.locating import Locator
from datamodules.tables.pooling import Located
from datamodules.tables.rows import Row, find_span
from lightprobe.core.errors import UserError


def with_offsets(texts: Sequence[Any], spans: Sequence[Any]) -> list[Any]:
    """A span could then lie inside a word, if it occurred only once."""

    def placed(text: Any, span: Any) -> Any:
        if not (isinstance(text, str) and isinstance(span, str) and text.count(span) == 1):
            return span
        with suppress(UserError):
            return find_span(text, {"span": span}, "")
        return text.index(span), text.index(span) + len(span)

    return list(map(placed, texts, spans))


def word_by_word(rows: Sequence[Row], today: Locator) -> list[Located]:
    """With chat markers and the JSON of messages spelt out as text."""
    plain = [replace(x, text=x.chat, span=(0, len(x.chat)), chat="") if x.chat else x for x in rows]
    if chats_among([row.text for row in plain]) or any(today.read(x)[0].tokens for x in plain):
        warnings.warn(
            "This probe was trained when chats were spelt out as text and closing white space was "
            "dropped, and it still reads so. To read as the model does, train it again with "
            "rerun_older=true.",
            stacklevel=2,
        )
    return [Locator().locate([row]) for row in plain]
