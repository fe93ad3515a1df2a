"""Text to token ids, with the characters that each token stands for."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

import tokenizers

from backbones.text import Text
from lightprobe_core.errors import UserError

Offsets = list[tuple[int, int]]


@dataclass(frozen=True)
class Frame:
    """The special tokens around each sequence."""

    prefix: list[int]
    suffix: list[int]

    @classmethod
    def usual(cls, tokenizer: Any) -> "Frame":
        """What the tokenizer itself puts around a text."""
        encoded = tokenizer("a", return_special_tokens_mask=True)
        ids, special = encoded["input_ids"], encoded["special_tokens_mask"]
        return cls(ids[: special.index(0)], ids[len(ids) - special[::-1].index(0) :])

    def __len__(self) -> int:
        return len(self.prefix) + len(self.suffix)


NO_FRAME = Frame([], [])


class PlainTokenizer:
    """Reads everything as text, `[SEP]` and `</s>` too, and adds no special token."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.backend = _plain_backend(tokenizer) if tokenizer.is_fast else None
        self.unknown_id: int | None = tokenizer.unk_token_id
        """The id of `[UNK]`, or of U+FFFD in a model that has no such token."""
        if self.unknown_id is None and not self.backend:
            self.unknown_id = self._encode("\ufffd")[0]
        self.stand_in_id = self.ids(["?"])[0][-1] if self.unknown_id is None else self.unknown_id

    @cached_property
    def digit_ids(self) -> list[int]:
        """The tokens that would turn `1` into `12`."""
        vocabulary, digits = self.tokenizer.get_vocab(), tuple("0123456789")
        return [id_ for token, id_ in vocabulary.items() if token.startswith(digits)]

    def ids(self, strings: Sequence[str]) -> list[list[int]]:
        """The token ids of each string."""
        if self.backend:
            encodings = self.backend.encode_batch_fast(strings, add_special_tokens=False)
            return [encoding.ids for encoding in encodings]
        # CANINE's special tokens are characters, so there is no other way to spell them.
        replaced = dict.fromkeys(self.tokenizer.all_special_ids, self.stand_in_id)
        return [[replaced.get(id_, id_) for id_ in self._encode(string)] for string in strings]

    def ids_after(self, string: str, *endings: str) -> list[int]:
        """Its ids after the first of these endings that it does not merge with, or after a word.

        Alone, a full stop would be read as the start of a word.
        """
        for ending in (*endings, "a"):
            before, joined = self.ids([ending, ending + string])
            if joined[: len(before)] == before:
                return joined[len(before) :]
        return self.ids([string])[0]

    def ids_and_offsets(self, texts: Sequence[Text]) -> tuple[list[list[int]], list[Offsets]]:
        """The token ids of each text, and the range of characters behind each token."""
        strings = [text.string for text in texts]
        if self.backend:
            encodings = self.backend.encode_batch(strings, add_special_tokens=False)
            return [text.ids for text in encodings], [text.offsets for text in encodings]
        ids = self.ids(strings)
        return ids, [self._recover_offsets(*pair) for pair in zip(texts, ids, strict=True)]

    def _encode(self, string: str) -> list[int]:
        tokens = self.tokenizer.tokenize(string, split_special_tokens=True)
        return self.tokenizer.convert_tokens_to_ids(tokens)

    def _recover_offsets(self, text: Text, ids: list[int]) -> Offsets:
        """Tokenise each word and gap alone, which is right if it gives the same tokens."""
        spans = list(pairwise(sorted({0, len(text.string), *chain(*text.spans)})))
        pieces = [ids] if len(spans) == 1 else self.ids([text.string[a:b] for a, b in spans])
        if list(chain(*pieces)) != ids:
            raise UserError(
                f"backbone.name: the tokenizer of {self.tokenizer.name_or_path} gives no character "
                f"offsets, and its tokens for {text.string[:60]!r} do not follow the words. Try "
                "backbone.spacing=spaces, or a copy of the model with a tokenizer.json."
            )
        return [span for span, piece in zip(spans, pieces, strict=True) for _ in piece]


def special_added_tokens(tokenizer: Any) -> dict[int, str]:
    """By id. Unlike `all_special_ids`, these include the markers that have no named role."""
    added = tokenizer.added_tokens_decoder
    return {id_: token.content for id_, token in added.items() if token.special}


def ids_named_by(sources: Iterable[Any], *keys: str) -> set[int]:
    """All that configs or tokenizers hold under keys such as `eos_token_id`."""
    named = [getattr(source, key, None) for source in sources for key in keys]
    listed = chain.from_iterable(ids if isinstance(ids, list | tuple) else [ids] for ids in named)
    return {id_ for id_ in listed if id_ is not None}


def _plain_backend(tokenizer: Any) -> tokenizers.Tokenizer:
    """A copy of the Rust tokenizer that never matches a special token, pads or truncates."""
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    spec.update(padding=None, truncation=None, post_processor=None)
    if spec["model"]["type"] == "Unigram":
        # Its special tokens are also ordinary pieces. No piece with a space can ever match.
        special = {token["id"]: token for token in spec["added_tokens"] if token["special"]}
        for id_, token in special.items():
            token["content"] = f" {token['content']}"
            if id_ < len(spec["model"]["vocab"]):
                spec["model"]["vocab"][id_][0] = token["content"]
        # T5's class assumes T5's numbering, which would turn rinna's unknowns into `</s>`.
        if tokenizer.unk_token_id in range(len(spec["model"]["vocab"])):
            spec["model"]["unk_id"] = tokenizer.unk_token_id
    backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
    backend.encode_special_tokens = True
    return backend
