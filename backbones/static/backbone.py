"""A table of word vectors as a backbone."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from gensim.models import KeyedVectors
from gensim.models.fasttext import FastTextKeyedVectors

from backbones.base import Backbone, Encoded, Init, Pieces, TokenTable
from backbones.static.formats import VectorFile, inspect_file
from backbones.text import Text
from lightprobe_core.downloads import fetch
from lightprobe_core.errors import UserError
from lightprobe_core.storage import file_digest

URL = "https://github.com/RaRe-Technologies/gensim-data/releases/download"
# Each name ends in its width. The values are the MD5 sums in gensim-data's list.json.
NAMES = {
    "glove-wiki-gigaword-50": "c289bc5d7f2f02c6dc9f2f9b67641813",
    "glove-wiki-gigaword-100": "40ec481866001177b8cd4cb0df92924f",
    "glove-wiki-gigaword-200": "59652db361b7a87ee73834a6c391dfc1",
    "glove-wiki-gigaword-300": "29e9329ac2241937d55b852e8284e89b",
    "glove-twitter-25": "50db0211d7e7a2dcd362c6b774762793",
    "glove-twitter-50": "c168f18641f8c8a00fe30984c4799b2b",
    "glove-twitter-100": "b04f7bed38756d64cf55b58ce7e97b15",
    "glove-twitter-200": "e52e8392d1860b95d5308a525817d8f9",
    "word2vec-google-news-300": "a5e5354d40acb95f9ec66d5977d140ef",
    "word2vec-ruscorpora-300": "9bdebdc8ae6d17d20839dd9b5af10bc4",
    "fasttext-wiki-news-subwords-300": "de2bb3a20c46ce65c9c131e1ad9a77af",
    "conceptnet-numberbatch-17-06-300": "fd642d457adcd0ea94da0cd21b150847",
}
SPECIAL_TOKENS = frozenset({"<s>", "</s>", "<unk>", "<eos>", "<pad>"})
TEXTS_PER_BATCH = 256


@dataclass
class StaticBackbone(Backbone):
    """word2vec, GloVe or fastText vectors, as one layer.

    A word takes the first of these that exists: its own vector, that of its lower-case form, one
    built from fastText's n-grams, and a fixed stand-in.
    """

    contextual: ClassVar[bool] = False

    name: str
    """A file, or one of gensim's named sets."""
    init: Init = "pretrained"
    init_seed: int = 0
    lowercase: bool = False
    """Whether to put every word in lower case first, even if its own form has a vector."""
    encoding: str = "utf-8"

    def __post_init__(self) -> None:
        if self.init == "random_above_embeddings":
            raise UserError(
                "random_above_embeddings would change nothing, since static vectors have nothing "
                "above their embeddings. Use random."
            )

    @property
    def widths(self) -> Sequence[int]:
        if self.name in NAMES:  # Known without a download.
            return [int(self.name.rpartition("-")[2])]
        return [self._file.width]

    @cached_property
    def fingerprint(self) -> dict[str, Any]:
        return {
            "kind": "static",
            "vectors": file_digest(self._file.path),
            "encoding": self.encoding,
            "lowercase": self.lowercase,
            "init": self.init,
            "init_seed": None if self.init == "pretrained" else self.init_seed,
        }

    def encode(
        self, texts: Sequence[Text], layers: Sequence[int], device: torch.device
    ) -> Iterator[Encoded]:
        # Not the mean vector, which is zero in a centred table.
        noise = np.random.default_rng(0).standard_normal(self._table.vector_size, np.float32)
        stand_in = noise * _scale(self._table)
        for start in range(0, len(texts), TEXTS_PER_BATCH):
            batch = range(len(texts))[start : start + TEXTS_PER_BATCH]
            counts = {index: Counter[str]() for index in batch}
            keys = [
                self._key(word, counts[index]) for index in batch for word in texts[index].words
            ]
            rows = [stand_in if key is None else self._table[key] for key in keys]
            vectors, by_text = torch.from_numpy(np.stack(rows)), list(counts.values())
            yield Encoded(batch, {0: vectors}, sum(by_text, Counter()), by_text)

    def pieces(self, texts: Sequence[Text]) -> Pieces:
        counts: Counter[str] = Counter()
        keys = [self._key(word, counts) for text in texts for word in text.words]
        return Pieces([["<unk>" if key is None else key] for key in keys], counts)

    def token_table(self) -> TokenTable:
        keys = self._table.key_to_index
        kept = {key: index for key, index in keys.items() if key and key not in SPECIAL_TOKENS}
        vectors = torch.from_numpy(self._table.vectors[list(kept.values())])
        left_out = +Counter(special_tokens=len(keys) - len(kept))
        return TokenTable(list(kept), list(kept), vectors, left_out)

    def release(self) -> None:
        vars(self).pop("_table", None)

    def _key(self, word: str, counts: Counter[str]) -> str | None:
        table = self._table
        if self.lowercase:
            word = word.lower()
        if word in table.key_to_index:
            return word
        if word.lower() in table.key_to_index:
            counts["lowercased_words"] += 1
            return word.lower()
        if word in table and table[word].any():  # Only fastText has these.
            counts["ngram_words"] += 1
            return word
        counts["unknown_words"] += 1
        return None

    @cached_property
    def _file(self) -> VectorFile:
        path = fetch_named(self.name) if self.name in NAMES else Path(self.name).expanduser()
        if not path.is_file():
            raise UserError(f"backbone.name: {path} is not a file, nor one of {', '.join(NAMES)}.")
        return inspect_file(path, self.encoding)

    @cached_property
    def _table(self) -> KeyedVectors:
        table = self._file.read()
        if self.init == "random":
            _randomize(table, self.init_seed)
        return table


def fetch_named(name: str) -> Path:
    """The set's data file alone: `gensim.downloader` would also fetch Python, and run it."""
    gensim_data = Path(os.environ.get("GENSIM_DATA_DIR", "~/gensim-data")).expanduser()
    if (earlier := gensim_data / name / f"{name}.gz").is_file():
        return earlier
    return fetch(f"vectors/{name}.gz", f"{URL}/{name}/{name}.gz", f"md5:{NAMES[name]}")


def _scale(table: KeyedVectors) -> np.float32:
    """The typical size of a coordinate, judged from the first words."""
    return np.sqrt(np.square(table.vectors[:10_000]).mean())


def _randomize(table: KeyedVectors, seed: int) -> None:
    """Replace what was learnt with noise. fastText's words still share their n-grams."""
    has_ngrams = isinstance(table, FastTextKeyedVectors)
    generator, scale = np.random.default_rng([1, seed]), _scale(table)
    for matrix in (table.vectors_vocab, table.vectors_ngrams) if has_ngrams else (table.vectors,):
        generator.standard_normal(dtype=np.float32, out=matrix)
        matrix *= scale
    if has_ngrams:
        table.adjust_vectors()
