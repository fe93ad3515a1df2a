"""The vectors of new texts, made as a saved probe's training vectors were."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch
from torch import Tensor

from backbones.base import Backbone
from backbones.corpus import word_spans
from backbones.devices import choose_device
from backbones.text import Text
from datamodules.formats.frames import InMemory
from datamodules.formats.table_files import Given
from datamodules.tables.columns import read_unlabelled
from datamodules.tables.locating import ATTENTION, Located, Locator
from datamodules.tables.rows import Row, chats_among, find_span
from lightprobe.config import registry
from lightprobe.config.schema import Config
from lightprobe.models import blend_of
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


class Read(NamedTuple):
    place: int
    vectors: Tensor
    """[words, dim], on the CPU. A table's text comes pooled, unless the probe pools it."""
    string: str = ""
    spans: Sequence[tuple[int, int]] = ()
    """Where in `string` each word is, if the text is a table's."""


@dataclass(frozen=True)
class TextReader:
    config: Config
    backbone: Backbone
    marks_spans: bool
    reads_chats: bool
    text_options: TextOptions

    def __call__(
        self, texts: Any, spans: Sequence[Any] | None, pools: bool = True
    ) -> Iterator[Read]:
        """Every text once, in any order."""
        task = registry.task_entry(self.config.task)
        if task.labels_rows:
            return self._of_rows(texts, spans, pools)
        if task.reads_embeddings(self.config.data.level):
            return self._of_tokens(texts)
        return self._encode([words_of(self.config, text) for text in texts])

    def _of_tokens(self, tokens: Sequence[Any]) -> Iterator[Read]:
        table = self.backbone.token_table()
        rows = {token: row for row, token in enumerate(table.tokens)}
        for index, token in enumerate(tokens):
            if not isinstance(token, str) or token not in rows:
                raise UserError(f"{token!r} is not a token of {self.backbone.name}.")
            yield Read(index, table.vectors[rows[token]][None])

    def _of_rows(self, texts: Any, spans: Sequence[Any] | None, pools: bool) -> Iterator[Read]:
        are_rows = isinstance(texts, list) and isinstance(texts[0], Row)
        if spans and self.text_options.spans_inside_words:
            spans = list(map(span_offsets, texts, spans))
        rows = texts if are_rows else rows_of(self.config, texts, spans, self.reads_chats)
        if not pools and rows[0].second_span:
            raise UserError("A probe of two spans has no score for one token.")
        if spans is None and self.marks_spans != any(row.marked != row.text for row in rows):
            raise needs_spans(self.marks_spans)
        options = reading_options(self.config)
        options["pooling"] = options["pooling"] if pools else ATTENTION
        pools_first_token = self.text_options.pools_first_token
        locator = Locator(self.backbone, **options, pools_first_token=pools_first_token)
        if self.text_options.by_words:
            parts = self._by_words(rows)
        else:
            parts = [locator.locate([row]) for row in rows]
        if self.reads_chats and locator.chats < len(rows):
            warnings.warn(
                f"This probe learned from chats, and {len(rows) - locator.chats:,} of these texts "
                'are plain. Give each as [{"role": "user", "content": ...}].',
                stacklevel=2,
            )
        for index, words in enumerate(texts if isinstance(texts, list) and not spans else ()):
            if is_word_list(words) and not (parts[index].texts[0].tokens or rows[index].pair):
                parts[index] = Located([Text.from_words(words)], np.array([[0, len(words)]]))
        for index, vectors, *_ in self._encode([part.texts[0] for part in parts]):
            own = parts[index]
            [text], words = own.texts, slice(*own.words[0])
            pooling = options["pooling"]
            read = vectors[words] if pooling == ATTENTION else own.pool(vectors, pooling)
            yield Read(index, read, text.string, text.spans[words])

    def _by_words(self, rows: Sequence[Row]) -> list[Located]:
        plain = [
            replace(row, text=row.chat, span=(0, len(row.chat)), chat="") if row.chat else row
            for row in rows
        ]
        usual = Locator(self.backbone, self.config.backbone.pooling)
        has_chats = chats_among([row.text for row in plain])
        if has_chats or any(usual.read(row)[0].tokens for row in plain):
            warnings.warn(
                "This probe reads as it did in training, with chats spelt out as text and closing "
                "white space dropped. To read as the model does, train it again.",
                stacklevel=2,
            )
        return [Locator().locate([row]) for row in plain]

    def _encode(self, texts: Sequence[Text]) -> Iterator[Read]:
        layers = blend_of(self.config).layers(self.backbone)
        for encoded in self.backbone.encode(texts, layers, choose_device()):
            vectors = torch.stack([encoded.vectors[n].float().cpu() for n in layers], -1).flatten(1)
            sizes = [len(texts[index].words) for index in encoded.indices]
            yield from map(Read, encoded.indices, vectors.split(sizes))


def words_of(config: Config, text: str | Sequence[str] | Text) -> Text:
    """A text in words, spaced as the training texts were."""
    if isinstance(text, Text):
        return text
    task = registry.task_entry(config.task)
    if isinstance(text, str) and task.reads_lexicon:
        text = [text]
    spans = word_spans(text) if isinstance(text, str) else []
    words = [text[start:end] for start, end in spans] if isinstance(text, str) else text
    if not len(words):
        raise UserError("A text to label has no words.")
    if spans and (task.labels_rows or config.backbone.spacing == "treebank"):
        return Text(tuple(map(str, words)), str(text), tuple(spans))
    return Text.from_words(map(str, words))


def needs_spans(does: bool) -> UserError:
    needs = "one span for each text" if does else "no spans"
    return UserError(f"This probe takes {needs}, as it did in training.")
