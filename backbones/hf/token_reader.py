"""Texts, pairs and chats as the ids that a Hugging Face model gets. Nothing here needs weights."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any

import numpy as np

from backbones.base import Pieces
from backbones.conversation import Conversation
from backbones.corpus import word_spans
from backbones.editor import ModelInput
from backbones.hf.alignment import Alignment, align
from backbones.hf.architectures import Architecture
from backbones.hf.chat_parts import ChatWriter
from backbones.hf.chat_template import CLOCK, ChatTemplate, PinnedTemplate
from backbones.hf.marker_trials import signs_of_misreading
from backbones.hf.tokenizer import Frame, PlainTokenizer, special_added_tokens
from backbones.ranges import sizes_of
from backbones.text import ALL, Text, Tokenised, Tokens
from lightprobe_core.errors import UserError

CHUNK_CHARACTERS = 2_000_000
"""How much text is tokenised and sorted at a time, which bounds memory on any corpus."""


class HuggingFaceTokenReader:
    """A `TokenReader`, and the source of every token that the backbone and its editor run.

    `frame` is what goes around a plain text. A `lent` template replaces the tokenizer's own.
    """

    def __init__(
        self,
        tokenizer: Any,
        architecture: Architecture,
        frame: Frame,
        lent: PinnedTemplate | None = None,
    ) -> None:
        self.tokenizer, self.architecture, self.frame = tokenizer, architecture, frame
        self.plain, self.template = PlainTokenizer(tokenizer), ChatTemplate(tokenizer, lent)
        self._writer = ChatWriter(self.template)
        self._special = special_added_tokens(tokenizer)
        self._signs: dict[str, list[str]] = {}

    def aligned_chunks(self, texts: Sequence[Text]) -> Iterator[tuple[list[int], Alignment]]:
        """Indices into `texts`, with those texts' tokens. An id with no embedding is refused."""
        for chunk in _chunks(texts):
            alignment = align([texts[index] for index in chunk], self.plain, self.frame)
            highest = int(alignment.ids.max(initial=0))
            self.architecture.check_ids(max([highest, *self.frame.prefix, *self.frame.suffix]))
            yield chunk, alignment

    def pieces(self, texts: Sequence[Text]) -> Pieces:
        """The tokens of each word, as the vocabulary writes them."""
        by_text: dict[int, list[list[str]]] = {}
        counts, window = Counter[str](), self.architecture.window(None, self.tokenizer)
        for chunk, alignment in self.aligned_chunks(texts):
            ids, places = np.unique(alignment.ids, return_inverse=True)
            tokens = np.array(self.spell(ids.tolist()), object)[places].tolist()
            words = [tokens[start:stop] for start, stop in alignment.word_tokens.tolist()]
            for index, (start, stop) in zip(chunk, alignment.text_words.tolist(), strict=True):
                by_text[index] = words[start:stop]
            counts += alignment.count(np.arange(len(alignment.word_tokens)))
            sizes = sizes_of(alignment.text_tokens) + len(alignment.added)
            counts += Counter(windowed_texts=int((sizes > window).sum()))
        return Pieces([word for index in range(len(texts)) for word in by_text[index]], counts)

    def model_inputs(self, texts: Sequence[Text]) -> list[ModelInput]:
        """The tokens of `aligned_chunks`, text by text."""
        by_text = {}
        for chunk, alignment in self.aligned_chunks(texts):
            ranges = zip(chunk, alignment.text_tokens, alignment.text_words, strict=True)
            for index, (start, stop), (first, last) in ranges:
                if tokens := texts[index].tokens:
                    by_text[index] = self._without_frame(tokens)
                    continue
                ids, words = alignment.ids[start:stop], alignment.word_tokens[first:last] - start
                prefix, suffix = self.frame.prefix, self.frame.suffix
                by_text[index] = ModelInput(prefix, ids, suffix, words, np.arange(len(ids)))
        return [by_text[index] for index in range(len(texts))]

    def special_tokens(self, string: str) -> tuple[list[str], list[str]]:
        markers = self.template.markers_in(string)
        spelt = [token for token in self._special.values() if token in string]
        return markers, [token for token in spelt if token not in markers]

    def of_text(self, string: str) -> Tokenised:
        [ids], [offsets] = self.plain.ids_and_offsets([Text((), string, (*word_spans(string),))])
        if not ids:
            ids, offsets = [self.plain.stand_in_id], [(0, len(string))]
        text = Tokenised(string, ids, np.array(offsets), np.ones(len(ids), bool))
        return _framed(text, self.frame.prefix, self.frame.suffix)

    @cached_property
    def separates_pairs(self) -> bool:
        # Llama's tokenizer repeats the start token, though the model never learned pairs that way.
        parts = [part for part, _ in self._pair_form]
        between = parts[parts.index("first") + 1 : parts.index("second")]
        return any(part != self.tokenizer.bos_token_id for part in between)

    def of_pair(self, first: str, second: str) -> Tokenised:
        texts = {"first": (first, 0), "second": (second, len(first) + 1)}
        tokens: list[tuple[int, Sequence[int], bool, int]] = []
        for part, kind in self._pair_form:
            if isinstance(part, int):
                tokens.append((part, (0, 0), False, kind))
                continue
            text, shift = self.of_text(texts[part][0]), texts[part][1]
            for n in np.flatnonzero(text.chosen):
                tokens.append((text.ids[n], text.offsets[n] + shift, True, kind))
        ids, offsets, chosen, types = zip(*tokens, strict=True)
        string, types = f"{first}\n{second}", types if any(types) else ()
        return Tokenised(string, list(ids), np.array(offsets), np.array(chosen), types)

    def of_chat(self, chat: Conversation, role: str, prompts_reply: bool) -> Tokenised:
        written = self._writer.write(chat, prompts_reply)
        tokenised = self._with_markers(written.string)._replace(dropped=written.dropped)
        return tokenised if role == ALL else tokenised.within(self._writer.spans_of(written, role))

    def as_written(self, chat: Conversation, prompts_reply: bool) -> str:
        return self._writer.write(chat, prompts_reply).string

    def pinned_template(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        pinned = self.template.pinned
        day, given = arguments.get(CLOCK, pinned.date), {**pinned.tokens, **arguments}
        return {"source": pinned.source, "date": day, "arguments": given}

    def unread(self, arguments: Iterable[str]) -> list[str]:
        return self.template.unread(arguments)

    def is_closed(self, string: str) -> bool:
        return self.template.is_closed(string)

    def of_marked(self, string: str, role: str) -> Tokenised:
        chat = self._with_markers(string)
        if role != ALL:
            chat = chat.within(self.template.content_in(string, role))
            for sign in filter(string.__contains__, self._signs_of_misreading(role)):
                raise UserError(
                    f"data.tokens: the markers of {self.template.name} do not show where a "
                    f"{role!r} message lies in a text that holds {sign!r}. Give the chat as a "
                    "list of messages."
                )
        # Where the template opens with the start token, a text cut from its output may lack it.
        start = self.tokenizer.bos_token
        opens = bool(start) and self.template.sample.startswith(start)
        lacks_start = opens and not string.startswith(start)
        return _framed(chat, self.frame.prefix if lacks_start else [], [])

    def spell(self, ids: Sequence[int]) -> list[str]:
        return self.tokenizer.convert_ids_to_tokens(list(ids))

    def _signs_of_misreading(self, role: str) -> list[str]:
        def misread(trial: Tokenised) -> set[int]:
            by_markers = self._with_markers(trial.string)
            found = by_markers.within(self.template.content_in(trial.string, role))
            return {*np.flatnonzero(found.chosen != trial.chosen).tolist()}

        if role not in self._signs:
            self._signs[role] = signs_of_misreading(role, self.of_chat, misread)
        return self._signs[role]

    def _with_markers(self, string: str) -> Tokenised:
        """Tokenised as `apply_chat_template` does it."""
        if not self.tokenizer.is_fast:
            raise UserError(
                f"The tokenizer of {self.template.name} gives no character offsets, which a chat "
                "needs. Use a copy of the model with a tokenizer.json."
            )
        encoded = self.tokenizer(
            string, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        ids, offsets = encoded["input_ids"], np.array(encoded["offset_mapping"]).reshape(-1, 2)
        return Tokenised(string, ids, offsets, np.ones(len(ids), bool), is_chat=True)

    def _without_frame(self, tokens: Tokens) -> ModelInput:
        """No token is added. Those that stand where the frame would are taken for it.

        Only a chat can lack the start token. Its own first token, which no probe reads, is then
        the start token, and so is not edited.
        """
        ids, prefix, suffix = list(tokens.ids), self.frame.prefix, self.frame.suffix
        start = len(prefix) if ids[: len(prefix)] == prefix else 1
        stop = len(ids) - (len(suffix) if ids[len(ids) - len(suffix) :] == suffix else 0)
        inner = np.array(ids[start:stop], np.int64)
        markers = [id_ for id_ in self._special if id_ != self.plain.unknown_id]
        return ModelInput(
            ids[:start],
            inner,
            ids[stop:],
            np.clip(tokens.of_words, start, stop) - start,
            np.flatnonzero(~np.isin(inner, markers)),
            np.array(tokens.types[start:stop]) if tokens.types else None,
        )

    @cached_property
    def _pair_form(self) -> list[tuple[int | str, int]]:
        """Special ids and the places of the `first` and `second` text, each with its type."""
        encoded = self.tokenizer("a", "a", return_special_tokens_mask=True)
        ids: list[Any] = encoded["input_ids"]
        types = encoded.get("token_type_ids", [0] * len(ids))
        words = [n for n, special in enumerate(encoded["special_tokens_mask"]) if not special]
        places = {words[0]: "first", words[len(words) // 2]: "second"}
        form: list[tuple[int | str, int]] = [
            (places.get(n, ids[n]), types[n])
            for n in range(len(ids))
            if n in places or n not in words
        ]
        if not self.architecture.is_causal:
            return form
        # As for any text, the start token follows `backbone.start_token`, and types mean nothing.
        texts = [n for n, (part, _) in enumerate(form) if isinstance(part, str)]
        inner = [part for part, _ in form[texts[0] : texts[1] + 1]]
        return [(part, 0) for part in (*self.frame.prefix, *inner, *self.frame.suffix)]


def _framed(text: Tokenised, prefix: list[int], suffix: list[int]) -> Tokenised:
    sizes = (len(prefix), len(suffix))
    offsets, chosen = np.pad(text.offsets, (sizes, (0, 0))), np.pad(text.chosen, sizes)
    return text._replace(ids=[*prefix, *text.ids, *suffix], offsets=offsets, chosen=chosen)


def _chunks(texts: Sequence[Text]) -> Iterator[list[int]]:
    """Runs of indices into `texts`, each of about `CHUNK_CHARACTERS`.

    Texts that bring their own tokens are kept apart from the others.
    """
    ends = accumulate(len(text.string) for text in texts)
    keys = [
        (end // CHUNK_CHARACTERS, not text.tokens) for end, text in zip(ends, texts, strict=True)
    ]
    for _, chunk in groupby(sorted(range(len(texts)), key=keys.__getitem__), keys.__getitem__):
        yield list(chunk)
