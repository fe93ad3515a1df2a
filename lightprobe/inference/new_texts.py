"""The vectors of new texts, made as a saved probe's training vectors were."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from backbones.base import Backbone
from backbones.corpus import word_spans
from backbones.devices import choose_device
from backbones.text import Text
from datamodules.tables.locating import ATTENTION, Located, Locator
from datamodules.tables.rows import Row, chats_among
from lightprobe.config import registry
from lightprobe.config.schema import Config
from lightprobe.inference.reading import (
    TextOptions,
    is_word_list,
    reading_options,
    rows_of,
    span_offsets,
)
from lightprobe.models import blend_of
from lightprobe_core.errors import UserError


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
