"""Texts, pairs and chats as the ids that a Hugging Face model gets in real use."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from backbones.corpus import word_spans
from backbones.hf.chat_template import ChatTemplate
from backbones.hf.tokenizer import Frame, PlainTokenizer, special_added_tokens
from backbones.text import ALL, Message, Text, Tokenised
from lightprobe.core.errors import UserError


class HuggingFaceTokenReader:
    """A `TokenReader`. `frame` is what the backbone puts around a plain text."""

    def __init__(self, plain: PlainTokenizer, frame: Frame, is_causal: bool) -> None:
        self.plain, self.tokenizer = plain, plain.tokenizer
        self.frame, self.is_causal = frame, is_causal
        self.template = ChatTemplate(self.tokenizer)

    def special_tokens(self, string: str) -> tuple[list[str], list[str]]:
        markers = self.template.markers_in(string)
        return markers, [own for own in self._special if own in string and own not in markers]

    def of_text(self, string: str) -> Tokenised:
        [ids], [offsets] = self.plain.ids_and_offsets([Text((), string, (*word_spans(string),))])
        if not ids:
            ids, offsets = [self.plain.stand_in_id], [(0, len(string))]
        own = Tokenised(string, ids, np.array(offsets), np.ones(len(ids), bool))
        return _framed(own, self.frame.prefix, self.frame.suffix)

    def of_pair(self, first: str, second: str) -> Tokenised:
        texts = {"first": (first, 0), "second": (second, len(first) + 1)}
        tokens: list[tuple[int, Sequence[int], bool, int]] = []
        for part, kind in self._pair_form:
            if isinstance(part, int):
                tokens.append((part, (0, 0), False, kind))
                continue
            own, shift = self.of_text(texts[part][0]), texts[part][1]
            for n in np.flatnonzero(own.chosen):
                tokens.append((own.ids[n], own.offsets[n] + shift, True, kind))
        ids, offsets, chosen, types = zip(*tokens, strict=True)
        string, types = f"{first}\n{second}", types if any(types) else ()
        return Tokenised(string, list(ids), np.array(offsets), np.array(chosen), types)

    def of_chat(self, messages: Sequence[Message], role: str, prompts_reply: bool) -> Tokenised:
        own = self._with_markers(self.template.render(messages, prompts_reply))
        if role == ALL:
            return own
        return own.within(self.template.content_of(messages, role, prompts_reply))

    def of_marked(self, string: str, role: str) -> Tokenised:
        own = self._with_markers(string)
        if role != ALL:
            own = own.within(self.template.content_in(string, role))
        # Where the template opens with the start token, a text cut from its output may lack it.
        start = self.tokenizer.bos_token
        opens = bool(start) and self.template.sample.startswith(start)
        return _framed(own, self.frame.prefix * (opens and not string.startswith(start)), [])

    def spell(self, ids: Sequence[int]) -> list[str]:
        return self.tokenizer.convert_ids_to_tokens(list(ids))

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

    @cached_property
    def _special(self) -> list[str]:
        return list(special_added_tokens(self.tokenizer).values())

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
        if not self.is_causal:
            return form
        # As for any text, the start token follows `backbone.start_token`, and types mean nothing.
        texts = [n for n, (part, _) in enumerate(form) if isinstance(part, str)]
        inner = [part for part, _ in form[texts[0] : texts[1] + 1]]
        return [(part, 0) for part in (*self.frame.prefix, *inner, *self.frame.suffix)]


def _framed(own: Tokenised, prefix: list[int], suffix: list[int]) -> Tokenised:
    sizes = (len(prefix), len(suffix))
    offsets, chosen = np.pad(own.offsets, (sizes, (0, 0))), np.pad(own.chosen, sizes)
    return own._replace(ids=[*prefix, *own.ids, *suffix], offsets=offsets, chosen=chosen)
