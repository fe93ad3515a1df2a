"""The vectors of new texts, made as a saved probe's training vectors were."""

import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from backbones.base import Backbone
from backbones.conversation import Conversation
from backbones.corpus import word_spans
from backbones.devices import choose_device
from backbones.text import ALL, Text
from datamodules.formats.frames import InMemory
from datamodules.tables.columns import Columns
from datamodules.tables.composing import Prompt
from datamodules.tables.conversations import chats_among
from datamodules.tables.locating import ATTENTION, Located, Locator
from datamodules.tables.row_reader import read_unlabelled
from datamodules.tables.rows import Row, find_span
from lightprobe.inference.probe_file import TextSettings
from lightprobe.store.upgrade.probes import format_1_messages
from lightprobe_core.errors import UserError


class TextVectors(NamedTuple):
    place: int
    """Of the text, among those that were given."""
    vectors: Tensor
    """[words, dim], on the CPU. A row comes pooled, unless the probe pools it."""
    string: str = ""
    spans: Sequence[tuple[int, int]] = ()
    """Where in `string` each word is, if the text is a row."""


@dataclass(frozen=True)
class TextEncoder:
    settings: TextSettings
    backbone: Backbone
    layers: Sequence[int]
    before_chats: Callable[[Backbone], None]
    """It may refuse to have chats read by this backbone."""

    def __call__(
        self, texts: Any, spans: Sequence[Any] | None, pools: bool = True
    ) -> Iterator[TextVectors]:
        """Every text once, in any order."""
        if spans is not None and not (self.settings.marks_spans and len(spans) == len(texts)):
            raise _wrong_spans(self.settings)
        if self.settings.unit == "row":
            return self._of_rows(texts, None if spans is None else list(spans), pools)
        if self.settings.unit == "token":
            return self._of_tokens(texts)
        return self._encode([words_of(self.settings, text) for text in texts])

    def _of_tokens(self, tokens: Sequence[Any]) -> Iterator[TextVectors]:
        table = self.backbone.token_table()
        rows = {token: row for row, token in enumerate(table.tokens)}
        for index, token in enumerate(tokens):
            if not isinstance(token, str) or token not in rows:
                raise UserError(f"{token!r} is not a token of {self.backbone.name}.")
            yield TextVectors(index, table.vectors[rows[token]][None])

    def _of_rows(self, texts: Any, spans: list[Any] | None, pools: bool) -> Iterator[TextVectors]:
        rows = rows_of(self.settings, texts, spans)
        if not pools and rows[0].second_span:
            raise UserError("A probe of two spans has no score for one token.")
        if takes_pairs(self.settings) and not all(row.pair or row.chat for row in rows):
            raise UserError(
                "This probe takes pairs of texts, as it did in training. Give a table with the "
                "columns that it learned from, or name two with --text-column."
            )
        is_marked = any(row.marked != row.text for row in rows)
        if spans is None and self.settings.marks_spans != is_marked:
            raise _wrong_spans(self.settings)
        pooling = self.settings.pooling if pools else ATTENTION
        located = self._locate(rows, pooling)
        for index, words in enumerate(texts if isinstance(texts, list) and not spans else ()):
            if _is_word_list(words) and not (located[index].texts[0].tokens or rows[index].pair):
                located[index] = Located([Text.from_words(words)], np.array([[0, len(words)]]))
        for index, vectors, *_ in self._encode([row.texts[0] for row in located]):
            row = located[index]
            [text], words = row.texts, slice(*row.words[0])
            kept = vectors[words] if pooling == ATTENTION else row.pool(vectors, pooling)
            yield TextVectors(index, kept, text.string, text.spans[words])

    def _locate(self, rows: Sequence[Row], pooling: str) -> list[Located]:
        settings = self.settings
        locator = Locator(
            self.backbone,
            pooling,
            tokens=settings.tokens,
            generation_prompt=settings.generation_prompt,
            pools_first_token=settings.pools_first_token,
            glues_pairs=settings.glues_pairs,
            # A role is found only in a chat, so a plain text can only be the user's turn.
            chat=settings.chat or settings.tokens not in (None, ALL),
            system=settings.system,
            template_kwargs=settings.template_kwargs,
        )
        rows = list(map(_content_only, rows)) if settings.content_only else rows
        located = self._by_words(rows) if settings.by_words else [locator.locate([r]) for r in rows]
        if locator.chats:
            self.before_chats(self.backbone)
        if settings.reads_chats and locator.chats < len(rows):
            warnings.warn(
                f"This probe learned from chats, and {len(rows) - locator.chats:,} of these texts "
                'are plain. Give each as [{"role": "user", "content": ...}].',
                stacklevel=2,
            )
        return located

    def _by_words(self, rows: Sequence[Row]) -> list[Located]:
        plain = list(map(_spelt_out, rows))
        usual = Locator(self.backbone, self.settings.pooling)
        has_chats = chats_among([row.text for row in plain])
        if has_chats or any(usual.read(row)[0].tokens for row in plain):
            warnings.warn(
                "This probe reads as it did in training, with chats spelt out as text and closing "
                "white space dropped. To read as the model does, train it again.",
                stacklevel=2,
            )
        return [Locator().locate([row]) for row in plain]

    def _encode(self, texts: Sequence[Text]) -> Iterator[TextVectors]:
        layers = [self.backbone.resolve_layer(layer) for layer in self.layers]
        for encoded in self.backbone.encode(texts, layers, choose_device()):
            vectors = torch.stack([encoded.vectors[n].float().cpu() for n in layers], -1).flatten(1)
            sizes = [len(texts[index].words) for index in encoded.indices]
            yield from map(TextVectors, encoded.indices, vectors.split(sizes))


def _content_only(row: Row) -> Row:
    if not row.chat:
        return row
    return replace(row, chat=Conversation(format_1_messages(row.chat.given), content_only=True))


def _spelt_out(row: Row) -> Row:
    if not row.chat:
        return row
    text = json.dumps(row.chat.messages, ensure_ascii=False, default=str)
    return replace(row, text=text, span=(0, len(text)), chat=None)


def _wrong_spans(settings: TextSettings) -> UserError:
    needs = "one span for each text" if settings.marks_spans else "no spans"
    return UserError(f"This probe takes {needs}, as it did in training.")


def words_of(settings: TextSettings, text: str | Sequence[str] | Text) -> Text:
    """A text in words, spaced as the training texts were."""
    if isinstance(text, Text):
        return text
    if isinstance(text, str) and settings.unit in ("word", "token"):
        text = [text]
    spans = word_spans(text) if isinstance(text, str) else []
    words = [text[start:end] for start, end in spans] if isinstance(text, str) else text
    if not len(words):
        raise UserError("A text to label has no words.")
    if spans and (settings.unit == "row" or settings.spacing == "treebank"):
        return Text(tuple(map(str, words)), str(text), tuple(spans))
    return Text.from_words(map(str, words))


def rows_of(settings: TextSettings, texts: Any, spans: Sequence[Any] | None) -> list[Row]:
    """New texts, as the rows that the same would make in a training table.

    `texts` is a table with the training columns, or holds rows, strings, lists of words, chats or
    pairs. Each of `spans` is a part of its text, or that part's start and end, or two of either.
    """
    if _is_table(texts):
        if spans is not None:
            raise UserError("A table's spans are in its columns. Give spans= with a list of texts.")
        return read_unlabelled(texts, **settings.columns or {})
    if isinstance(texts[0], Row):
        return texts
    import pandas as pd  # Slow, and only this needs it.

    if spans and settings.spans_inside_words:
        spans = list(map(_span_offsets, texts, spans))
    items = [text if isinstance(text, str) else list(text) for text in texts]
    columns = columns_of(settings)
    is_pair = columns.makes_pairs
    if is_pair and not (settings.reads_chats and all(map(_is_chat, items))):
        if not all(not isinstance(pair, str) and len(pair) == 2 for pair in items):
            raise UserError("This probe takes pairs of texts, as it did in training.")
        if columns.prompt:
            items = [[_filled(columns.prompt, pair[0]), pair[1]] for pair in items]
        frame = pd.DataFrame(items, columns=["text", "second"])
        return read_unlabelled(InMemory(frame, "texts"), text_column=["text", "second"])
    if columns.prompt and not is_pair:
        if any(not isinstance(span, str) and not _is_word_list(span) for span in spans or ()):
            raise UserError("This probe puts each text in its prompt, so give spans as texts.")
        items = [_filled(columns.prompt, item) for item in items]
    rows = [{"text": " ".join(item) if _is_word_list(item) else item} for item in items]
    for row, given in zip(rows, spans or (), strict=False):
        is_one = isinstance(given, str) or isinstance(given[0], Integral)
        for suffix, span in zip(("", "2"), [given] if is_one else given, strict=False):
            marks = {"span": span} if isinstance(span, str) else {"start": span[0], "end": span[1]}
            row |= {name + suffix: str(value) for name, value in marks.items()}
    names = ["span", "span2"] if any("span2" in row for row in rows) else "span"
    table = InMemory(pd.DataFrame(rows), "texts")
    return read_unlabelled(table, span_column=names, parses_chats=settings.reads_chats)


def columns_of(settings: TextSettings, text_column: Sequence[str] | None = None) -> Columns:
    """Of the training table, or of another that has its texts in `text_column`."""
    given = settings.columns or {}
    text, label, span = (given[f"{key}_column"] for key in ("text", "label", "span"))
    pair, prompt = given["minimal_pair"], given.get("prompt")
    trained = Columns.of(text, label, span, pair, prompt)
    if not text_column:
        return trained
    if not trained.prompt:
        return Columns.of(text_column, label, span, None)
    needed = trained.prompt.columns if pair else trained.of_text
    if len(text_column) != len(needed):
        raise UserError(f"This probe's prompt needs the columns {', '.join(map(repr, needed))}.")
    names = dict(zip(needed, text_column, strict=True))
    texts = [text_column[0], text_column[-1]] if trained.texts and not pair else "text"
    return Columns.of(texts, label, span, pair, trained.prompt.renamed(names))


def takes_pairs(settings: TextSettings) -> bool:
    return bool(settings.columns) and columns_of(settings).makes_pairs


def _filled(prompt: Prompt, text: Any) -> str:
    """A lone text stands for the prompt's one column."""
    if len(prompt.columns) > 1 or not isinstance(text, str):
        raise UserError(
            f"This probe makes its texts from the columns {', '.join(map(repr, prompt.columns))}. "
            "Give a table that has them, or a dict for each row."
        )
    return prompt.fill({prompt.columns[0]: text}) if text.strip() else ""


def _is_chat(item: object) -> bool:
    return isinstance(item, list) and all(isinstance(message, dict) for message in item)


def _span_offsets(text: Any, span: Any) -> Any:
    """Those of a span that occurs once in the text, even inside a word. Any other is left as is."""
    if not (isinstance(text, str) and isinstance(span, str) and text.count(span) == 1):
        return span
    with suppress(UserError):
        return find_span(text, {"span": span}, "")
    return text.index(span), text.index(span) + len(span)


def listed(texts: Any) -> Any:
    """A table as it is, and any other collection of texts as a list."""
    if _is_table(texts):
        return texts
    items = [texts] if isinstance(texts, str) else list(texts)
    if items and all(type(row) is dict and not row.keys() & {"role", "from"} for row in items):
        import pandas as pd

        return pd.DataFrame(items, dtype=object)
    if isinstance(texts, str) or dict in map(type, items[:1]):
        raise UserError("This takes a list of texts. Put a single one in brackets.")
    for index, item in enumerate(items):
        if not isinstance(item, Iterable | Row | Text):
            raise UserError(f"texts, row {index}: {item!r} is not a text.")
    return items


def _is_table(texts: object) -> bool:
    return hasattr(texts, "columns") or hasattr(texts, "column_names")


def _is_word_list(item: object) -> bool:
    return isinstance(item, list | tuple) and all(isinstance(word, str) for word in item)
