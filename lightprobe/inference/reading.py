"""From config keys to the way that a table's texts are read, in training and afterwards."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypedDict

from backbones.text import Text
from datamodules.formats.frames import InMemory
from datamodules.formats.table_files import Given
from datamodules.tables.columns import read_unlabelled
from datamodules.tables.locating import ATTENTION
from datamodules.tables.rows import Row, find_span
from lightprobe.config import registry
from lightprobe.config.schema import Config
from lightprobe_core.errors import UserError


class ReadingOptions(TypedDict):
    pooling: str
    tokens: str | None
    generation_prompt: bool


@dataclass(frozen=True)
class TextOptions:
    """Ways to read a table's texts that no config key chooses. A saved probe keeps its own."""

    pools_first_token: bool = False
    """Of a chat, as in `Locator`."""
    by_words: bool = False
    """Read every text word by word, with a chat's JSON and markers as ordinary text."""
    spans_inside_words: bool = False
    """Let a span that occurs once be a part of a word."""


def reading_options(config: Config) -> ReadingOptions:
    """The arguments that `TableDataModule` and `Locator` share."""
    attends = registry.probe_entry(config.probe.kind).pools_tokens
    return {
        "pooling": ATTENTION if attends else config.backbone.pooling,
        "tokens": config.data.tokens,
        "generation_prompt": config.data.generation_prompt,
    }


def rows_of(
    config: Config, texts: Any, spans: Sequence[Any] | None, parses_chats: bool
) -> list[Row]:
    """New texts, as the rows that the same would make in a training table.

    `texts` is a table with the training columns, or holds strings, lists of words, chats or pairs.
    Each of `spans` is a part of its text, or that part's start and end, or two of either.
    """
    if is_table(texts):
        if spans is not None:
            raise UserError("A table's spans are in its columns. Give spans= with a list of texts.")
        return read_rows(config, texts)
    import pandas as pd  # Slow, and only this needs it.

    items = [own if isinstance(own, str) else list(own) for own in texts]
    if not isinstance(config.data.text_column, str) and len(config.data.text_column) == 2:
        if not all(is_word_list(own) and len(own) == 2 for own in items):
            raise UserError("This probe takes pairs of texts, as it did in training.")
        frame = pd.DataFrame(items, columns=["text", "second"])
        return read_unlabelled(InMemory(frame, "texts"), text_column=["text", "second"])
    fields = [{"text": " ".join(own) if is_word_list(own) else own} for own in items]
    for own, given in zip(fields, spans or (), strict=False):
        is_one = isinstance(given, str) or isinstance(given[0], Integral)
        for suffix, span in zip(("", "2"), [given] if is_one else given, strict=False):
            marks = {"span": span} if isinstance(span, str) else {"start": span[0], "end": span[1]}
            own |= {name + suffix: str(value) for name, value in marks.items()}
    names = ["span", "span2"] if any("span2" in own for own in fields) else "span"
    table = InMemory(pd.DataFrame(fields), "texts")
    return read_unlabelled(table, span_column=names, parses_chats=parses_chats)


def span_offsets(text: Any, span: Any) -> Any:
    """Those of a span that occurs once in the text, even inside a word. Any other is left as is."""
    if not (isinstance(text, str) and isinstance(span, str) and text.count(span) == 1):
        return span
    with suppress(UserError):
        return find_span(text, {"span": span}, "")
    return text.index(span), text.index(span) + len(span)


def read_rows(config: Config, table: Given, **options: Any) -> list[Row]:
    """From a file or a table with the training columns. `options` go to `read_unlabelled`."""
    names = ("text_column", "label_column", "span_column", "minimal_pair")
    return read_unlabelled(table, **{name: getattr(config.data, name) for name in names} | options)


def listed(texts: Any) -> Any:
    """A table as it is, and any other collection of texts as a list."""
    if is_table(texts):
        return texts
    items = [texts] if isinstance(texts, str) else list(texts)
    if isinstance(texts, str) or dict in map(type, items[:1]):
        raise UserError("This takes a list of texts. Put a single one in brackets.")
    for index, item in enumerate(items):
        if not isinstance(item, Iterable | Row | Text):
            raise UserError(f"texts, row {index}: {item!r} is not a text.")
    return items


def is_table(texts: object) -> bool:
    return hasattr(texts, "columns") or hasattr(texts, "column_names")


def is_word_list(item: object) -> bool:
    return isinstance(item, list | tuple) and all(isinstance(word, str) for word in item)
