"""From the rows of a table to the texts that a model reads, and back to a vector for each row."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from backbones.base import Backbone
from backbones.conversation import Conversation
from backbones.corpus import word_spans
from backbones.text import ALL, Text, Tokenised, TokenReader, Tokens
from datamodules.formats.conllu import MAX_SENTENCE_WORDS
from datamodules.tables.conversations import read_tools, with_columns
from datamodules.tables.rows import Row, Splits
from datamodules.vectors.spans import PooledTexts, SpanPooling, word_weights
from lightprobe_core.errors import UserError, each_line

ATTENTION = "attention"
"""In place of a pooling, it leaves a vector for each token, for the probe to weigh."""

Value = TypeVar("Value", bound=Hashable)
Span = tuple[int, int]

# A tokenizer takes seconds to load, which texts with no such bracket are spared.
_MAY_HOLD_MARKERS = re.compile(r"[<\[]")
_CHATS = "chats go through the model's own template."
_AS_CHAT = "data.chat=true makes it the user's turn."
_MARKED = "texts hold the model's chat markers, which are read as its own tokens."


@dataclass
class Locator:
    """Reads a plain text word by word. A chat, a pair, or a text that holds chat markers is read
    token by token, as is every text if `tokens` is `all` or a role.

    Without a `backbone`, every row is read word by word.

    A chat's first token is left out, as a plain text's start token is, unless `pools_first_token`.
    Its state says nothing of the text, and can be over a hundred times as long as any other.

    A pair is one running text, as a prompt and its completion are, unless the model has a separator
    for pairs, or `glues_pairs`.

    With `chat`, a plain text is the user's turn, and a pair is that and the reply. Every chat gets
    the `system` prompt and the `template_kwargs`.
    """

    backbone: Backbone | None = None
    pooling: str = "mean"
    tokens: str | None = None
    generation_prompt: bool = False
    pools_first_token: bool = False
    glues_pairs: bool = False
    chat: bool = False
    system: str | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    dropped_reasoning: int = field(default=0, init=False)
    """How many chats lost that of an earlier turn to the template."""
    seen: Counter[str] = field(default_factory=Counter, init=False)
    """How many rows were read in each way that a user may not expect."""
    _values: dict[Hashable, Hashable] = field(default_factory=dict, init=False)

    def locate(self, rows: Sequence[Row]) -> "Located":
        first_words: dict[Text, int] = {}
        words, total = [], 0
        for text, ranges in each_line(self.read, rows):
            if text not in first_words:
                first_words[text] = total
                total += len(text.words)
            words.append(first_words[text] + np.array(ranges))
        first, *second = np.array(words).transpose(1, 0, 2)
        return Located(list(first_words), first, *second)

    def read(self, row: Row) -> tuple[Text, list[Span]]:
        """The text, and the range of its words that each of the row's spans covers."""
        spans = [row.span, *filter(None, [row.second_span])]
        is_whole = spans == [(0, len(row.text))]
        try:
            if (tokenised := self._tokenised(row, is_whole)) is None:
                return _by_words(row.text, spans)
            if row.chat and not is_whole:
                raise UserError("a chat has no spans. Choose its tokens with data.tokens.")
            if tokenised.is_chat and not is_whole and self._is_plain_prompt(row):
                shift = self._start_of_prompt(row)
                spans = [(start + shift, stop + shift) for start, stop in spans]
            if row.second_span and self.pooling == ATTENTION:
                raise UserError("an attention probe reads one span. For two, use probe.kind=mlp.")
            parts = [tokenised] if is_whole else [tokenised.within([span]) for span in spans]
            places = [np.flatnonzero(part.chosen) for part in parts]
            if tokenised.is_chat and not self.pools_first_token:
                places = [part[1:] if len(part) > 1 and part[0] == 0 else part for part in places]
            return self._by_tokens(tokenised, places)
        except UserError as error:
            raise UserError(f"{row.where}: {error}") from None

    def as_read(self, splits: Splits) -> Splits:
        """Chats with the text that their template writes, which is all that the model reads.

        Where all are the same turns of plain text, it adds the same words to each, so they stay.
        """
        shapes = {_turns_of(row) for rows in splits.values() for row in rows}
        if len(shapes) == 1 and None not in shapes:
            return splits
        return {split: list(map(self._as_written, rows)) for split, rows in splits.items()}

    def _as_written(self, row: Row) -> Row:
        reader = self.backbone.token_reader if self.backbone and (row.chat or self.chat) else None
        if not (reader and row.marked == row.text and (row.chat or self._is_plain_prompt(row))):
            return row
        string = reader.as_written(self._conversation(row), self.generation_prompt)
        return replace(row, text=string, span=(0, len(string)))

    @property
    def chats(self) -> int:
        """How many of the rows so far were chats, as messages or with their markers."""
        return self.seen[_CHATS] + self.seen[_MARKED]

    def notes(self) -> list[str]:
        return [f"{count:,} {what}" for what, count in self.seen.items()]

    def _tokenised(self, row: Row, is_whole: bool) -> Tokenised | None:
        role, string = self.tokens or ALL, row.text + row.closing_space
        ends_in_space = is_whole and row.closing_space and self.pooling in ("last", "summary")
        by_tokens = self.tokens or ends_in_space or self.pooling == ATTENTION
        is_special = self.chat or row.chat or row.pair or _MAY_HOLD_MARKERS.search(string)
        reader = self.backbone.token_reader if self.backbone and (by_tokens or is_special) else None
        if reader and (row.chat or self._is_plain_prompt(row)):
            return self._of_chat(reader, row, role)
        if self.backbone and not reader and (row.chat or self.chat):
            raise UserError(f"{self.backbone.name} has no chat template, and this is a chat.")
        pair = row.pair
        if reader and pair and not (self.glues_pairs or reader.separates_pairs):
            closing = row.closing_space if ends_in_space else ""
            string, pair, by_tokens = row.gap.join(pair) + closing, None, True
        if reader and not pair and self._holds_markers(reader, string):
            self._check_marked(reader, string)
            return reader.of_marked(string, role)
        for name in row.chat_columns or ():
            self.seen[
                f"texts are plain, so their {name!r} is not used. data.chat=true uses it."
            ] += 1
        if role != ALL:
            raise UserError(f"data.tokens={role} needs chats, and this is a plain text. {_AS_CHAT}")
        if reader and pair:
            return reader.of_pair(*pair)
        if reader and ends_in_space:
            self.seen["texts end in white space, which is read as the model tokenises it."] += 1
        return reader.of_text(string) if reader and by_tokens else None

    def _is_plain_prompt(self, row: Row) -> bool:
        """Whether it is yet to become a chat."""
        reader = self.backbone.token_reader if self.backbone and self.chat else None
        return bool(reader and (row.pair or not reader.special_tokens(row.text)[0]))

    def _conversation(self, row: Row) -> Conversation:
        chat = row.chat
        if chat is None:
            turns = Conversation.of_turns(*row.pair or [row.text])
            chat = with_columns(turns, row.chat_columns or {}, "its row")
        if self.system:
            chat = chat.with_system(self.system)
        if self.template_kwargs:
            chat = chat.with_template_kwargs(self.template_kwargs)
            chat = replace(chat, tools=read_tools(chat.tools, "data.template_kwargs"))
        return chat

    def _of_chat(self, reader: TokenReader, row: Row, role: str) -> Tokenised:
        chat = self._conversation(row)
        tokenised = reader.of_chat(chat, role, self.generation_prompt)
        for name in reader.unread(chat.template_kwargs):
            if name in self.template_kwargs:
                raise UserError(f"data.template_kwargs: the model's template takes no {name!r}.")
            self.seen[f"chats set {name!r}, which the model's template does not take."] += 1
        self.seen[_CHATS] += 1
        self.dropped_reasoning += bool(tokenised.dropped)
        return tokenised

    def _start_of_prompt(self, row: Row) -> int:
        """Where a plain text lies in its chat, of which it is the user's last turn."""
        assert self.backbone
        assert self.backbone.token_reader
        chat = self._conversation(row)
        user = self.backbone.token_reader.of_chat(chat, "user", self.generation_prompt)
        offsets = user.offsets[user.chosen]
        if (start := user.string.rfind(row.text, offsets[0, 0], offsets[-1, 1])) < 0:
            raise UserError("the chat template rewrites this text, so its span cannot be found.")
        return start

    def _check_marked(self, reader: TokenReader, string: str) -> None:
        ignored = {
            "system": self.system,
            "template_kwargs": self.template_kwargs,
            "generation_prompt": self.chat and self.generation_prompt and reader.is_closed(string),
        }
        if key := next(filter(ignored.get, ignored), None):
            raise UserError(
                f"this text has been through the chat template already, so data.{key} would have "
                "no effect. Give its messages instead."
            )

    def _holds_markers(self, reader: TokenReader, string: str) -> bool:
        markers, others = reader.special_tokens(string)
        if markers:
            self.seen[_MARKED] += 1
        elif others:
            self.seen[f"texts hold {others[0]}, which is no chat marker and is read as text."] += 1
        return bool(markers)

    def _by_tokens(
        self, tokenised: Tokenised, parts: Sequence[np.ndarray]
    ) -> tuple[Text, list[Span]]:
        """Each run of chosen tokens is one word, which the backbone pools. So little is cached."""
        if not all(map(len, parts)):
            cause = "the span" if self.tokens in (None, ALL) else f"data.tokens={self.tokens}"
            raise UserError(f"{cause} leaves no token to read.")
        runs = [self._runs(places) for places in parts]
        of_words = self._shared(run for part in runs for run in part)
        offsets = tokenised.offsets.tolist()
        spans = self._shared((offsets[a][0], offsets[b - 1][1]) for a, b in of_words)
        words = self._shared(tokenised.string[start:stop] for start, stop in spans)
        text = Text(
            words,
            tokenised.string,
            spans,
            Tokens(self._shared(tokenised.ids), of_words, tokenised.types),
        )
        return text, list(pairwise(np.cumsum([0, *map(len, runs)]).tolist()))

    def _runs(self, places: np.ndarray) -> list[Span]:
        places = {"first": places[:1], "last": places[-1:]}.get(self.pooling, places)
        if self.pooling == ATTENTION:
            return [(place, place + 1) for place in places.tolist()]
        runs = np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)
        return [(int(run[0]), int(run[-1]) + 1) for run in runs]

    def _shared(self, values: Iterable[Value]) -> tuple[Value, ...]:
        """Millions of tokens have only thousands of ids, places and spellings, each held once."""
        return tuple(self._values.setdefault(value, value) for value in values)  # type: ignore[misc]


class Located(NamedTuple):
    """The distinct texts of some rows, and where each row's span lies in them."""

    texts: list[Text]
    words: np.ndarray
    """[rows, 2]: a half-open range among the words of all the texts."""
    second_words: np.ndarray | None = None
    """The same, where the rows have second spans."""

    def pool(self, vectors: Tensor, pooling: str) -> Tensor:
        """[words, dim] to [rows, dim]. The vectors of two spans are joined."""
        if pooling == ATTENTION:
            return vectors
        return SpanPooling(self.texts, self._spans(), pooling)(vectors).view(len(self.words), -1)

    def pooled(self, pooling: str) -> PooledTexts:
        """What has the cache pool as `pool` does. A row's second span follows its first."""
        spans, firsts = self._spans(), np.cumsum([0, *(len(text.words) for text in self.texts)])
        owners = np.searchsorted(firsts, spans[:, 0], "right") - 1
        within = (spans - firsts[owners, None]).T.tolist()
        return PooledTexts(self.texts, list(zip(owners.tolist(), *within, strict=True)), pooling)

    def weights(self) -> np.ndarray:
        """[words]: each one's weight in a mean."""
        return word_weights(self.texts)

    def _spans(self) -> np.ndarray:
        if self.second_words is None:
            return self.words
        return np.hstack([self.words, self.second_words]).reshape(-1, 2)


def _turns_of(row: Row) -> tuple[str, ...] | None:
    """Who speaks in a chat, in order. None if the row holds more than what they say."""
    if not row.chat:
        return None if row.chat_columns else ()
    parts = row.chat.parts
    is_plain = all(part.kind == "text" for part in parts)
    return tuple(part.role for part in parts) if is_plain else None


def _by_words(string: str, spans: Sequence[Span]) -> tuple[Text, list[Span]]:
    """Cut a text into words, and a word further where a span begins or ends inside it."""
    cuts = sorted({at for span in spans for at in span})
    pieces = [
        piece
        for start, end in word_spans(string)
        for piece in pairwise([start, *(at for at in cuts if start < at < end), end])
    ]
    if len(pieces) > MAX_SENTENCE_WORDS:
        raise UserError(f"a text may have at most {MAX_SENTENCE_WORDS:,} words.")
    text = Text(tuple(string[start:end] for start, end in pieces), string, tuple(pieces))
    return text, np.searchsorted([start for start, _ in pieces], spans).tolist()
