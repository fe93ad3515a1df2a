"""The text that each token of a vocabulary spells."""

import json
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import Tensor

from backbones.base import TokenTable
from backbones.hf.tokenizer import special_added_tokens

NOT_TEXT = {
    "unused_tokens": re.compile(r"\[unused\d+\]|<unused\d+>|madeupword\d+"),
    "byte_fallback_tokens": re.compile(r"<0x[0-9A-F]{2}>"),
}


def build_token_table(tokenizer: Any, embeddings: Tensor) -> TokenTable:
    """Pair the rows of `embeddings` [rows, dim] with their surfaces, and count those with none."""
    vocabulary = {id_: token for token, id_ in tokenizer.get_vocab().items()}
    added = tokenizer.added_tokens_decoder
    special = {*tokenizer.all_special_ids, *special_added_tokens(tokenizer)}
    spell = _speller(tokenizer)
    counts = Counter(tokens_without_row=sum(id_ >= len(embeddings) for id_ in vocabulary))
    surfaces = {}
    for id_ in range(len(embeddings)):
        token = vocabulary.get(id_)
        if token is None:
            counts["rows_without_token"] += 1
        elif id_ in special:
            counts["special_tokens"] += 1
        elif cause := next((key for key, form in NOT_TEXT.items() if form.fullmatch(token)), None):
            counts[cause] += 1
        # Added tokens are stored as plain text, whatever the rest of the vocabulary does.
        elif (surface := token.replace("▁", " ") if id_ in added else spell(token)) is None:
            counts["partial_utf8_tokens"] += 1
        elif not surface.strip():
            counts["empty_tokens"] += 1
        else:
            surfaces[id_] = surface.strip(" ")
    tokens = [vocabulary[id_] for id_ in surfaces]
    return TokenTable(tokens, list(surfaces.values()), embeddings[list(surfaces)].float(), +counts)


def _speller(tokenizer: Any) -> Callable[[str], str | None]:
    """From a token to its text, where a word boundary may remain as a space."""
    if not tokenizer.is_fast:
        # After another token, `##` and the like are read as markers.
        return lambda token: tokenizer.convert_tokens_to_string(["a", token]).removeprefix("a")
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    prefix = spec["model"].get("continuing_subword_prefix") or ""
    suffix = spec["model"].get("end_of_word_suffix") or ""
    steps = json.dumps([spec["pre_tokenizer"], spec["decoder"]], ensure_ascii=False)

    def unmark(token: str) -> str:
        return token.removeprefix(prefix).removesuffix(suffix) or token

    if '"ByteLevel"' in steps:
        decode = _byte_decoder()
        return lambda token: decode(unmark(token))
    if "▁" in steps:
        return lambda token: token.replace("▁", " ")
    return unmark


def _byte_decoder() -> Callable[[str], str | None]:
    """Undoes GPT-2's printable alphabet of bytes. A part of a character gives None."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    to_bytes = {ord(letter): byte for byte, letter in bytes_to_unicode().items()}

    def decode(token: str) -> str | None:
        try:
            return token.translate(to_bytes).encode("latin-1").decode("utf-8")
        except UnicodeError:
            return None

    return decode
