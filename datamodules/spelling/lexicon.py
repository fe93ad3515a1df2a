"""Tokens or words out of context, with their spellings and vectors, and folds over them."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from backbones.base import Backbone
from backbones.devices import choose_device
from backbones.text import Text
from datamodules.formats.word_lists import WordList
from datamodules.splitting import HELD_OUT_SHARE, Fold
from datamodules.stratifying import numbered
from datamodules.vectors.matrix import Matrix
from datamodules.vectors.sources import Source, Sources, extract_sources, resolve_sources
from lightprobe_core.errors import UserError


@dataclass(frozen=True)
class Lexicon:
    """The tokens or words of a spelling task, with a vector for each.

    Make one with `of_subwords` or `of_words`.
    """

    tokens: list[str]
    surfaces: list[str]
    """The text of each token, without markers such as `##`."""
    sources: list[Source]
    load: Callable[[], tuple[Sequence[Matrix], list[Counter[str]]]]
    """Gives `matrices` and `source_counts`, when they are first needed."""
    texts: dict[str, list[Text]] = field(default_factory=dict)
    """What the backbones must read for that. A vocabulary needs no pass."""

    @property
    def matrices(self) -> Sequence[Matrix]:
        """One per source, [tokens, dim]."""
        return self._loaded[0]

    @property
    def source_counts(self) -> list[Counter[str]]:
        return self._loaded[1]

    @cached_property
    def _loaded(self) -> tuple[Sequence[Matrix], list[Counter[str]]]:
        return self.load()

    @classmethod
    def of_subwords(cls, sources: Sources, *, limit: int | None = None, seed: int = 0) -> Self:
        """A model's vocabulary and input embeddings, or a seeded sample of `limit` of them."""
        resolved = [Source(backbone, 0) for backbone, _ in resolve_sources(sources)]
        tables = [backbone.token_table() for backbone, _ in resolved]
        if any(table.tokens != tables[0].tokens for table in tables):
            raise UserError("The sources of one lexicon must share a vocabulary.")
        for backbone, _ in resolved:
            backbone.release()
        chosen = seeded_sample(len(tables[0].tokens), limit, seed)
        matrices = [table.vectors if limit is None else table.vectors[chosen] for table in tables]
        counts = [table.counts for table in tables]
        return cls(
            [tables[0].tokens[index] for index in chosen],
            [tables[0].surfaces[index] for index in chosen],
            resolved,
            lambda: (matrices, counts),
        )

    @classmethod
    def of_words(
        cls,
        word_list: WordList,
        sources: Sources,
        *,
        limit: int | None = None,
        seed: int = 0,
        max_unknown: float = 0.5,
        accelerator: str = "auto",
    ) -> Self:
        """Encode each word, or a seeded sample of `limit`, as a text of its own."""
        resolved = resolve_sources(sources)
        for backbone, _ in resolved:
            require_encoder(backbone)
        texts = {"list": sample_texts(word_list, limit, seed)}
        words = [text.string for text in texts["list"]]
        counts = word_list.counts + Counter(list_words=len(words))

        def load() -> tuple[Sequence[Matrix], list[Counter[str]]]:
            found = extract_sources(resolved, texts, choose_device(accelerator), max_unknown)
            matrices = [source.matrices["list"] for source in found]
            return matrices, [source.counts + counts for source in found]

        return cls(words, words, resolved, load, texts)


def require_encoder(backbone: Backbone) -> None:
    if not backbone.contextual:
        raise UserError(
            f"{backbone.name} is a table of vectors with no encoder, so it has no word level. "
            "Set data.level=subword to probe its vocabulary."
        )


def sample_texts(word_list: WordList, limit: int | None, seed: int) -> list[Text]:
    chosen = seeded_sample(len(word_list.words), limit, seed)
    return [Text.from_words([word_list.words[index]]) for index in chosen]


def seeded_sample(count: int, limit: int | None, seed: int) -> np.ndarray:
    """At most `limit` indices below `count`, in order."""
    return np.sort(np.random.default_rng(seed).permutation(count)[:limit])


def make_folds(
    surfaces: Sequence[str], folds: int = 10, *, grouped: bool = True, seed: int = 0
) -> list[Fold]:
    """Test on each fold in turn, with a dev share cut from the others.

    `grouped` keeps spellings that differ only in case, such as `cat`, `Cat` and `##cat`, together.
    """
    keys = [surface.casefold() for surface in surfaces] if grouped else range(len(surfaces))
    groups = numbered(keys)
    if (count := int(groups.max(initial=-1)) + 1) < max(folds, 4):
        raise UserError(
            f"data.folds: {folds} folds need at least {max(folds, 4)} distinct words, and there "
            f"are {count}."
        )
    random = np.random.default_rng([seed, folds])
    group_of = random.permutation(count)[groups]
    result = []
    for fold in range(folds):
        test = group_of % folds == fold
        others = random.permutation(np.unique(group_of[~test]))
        dev = np.isin(group_of, others[: max(round(len(others) * HELD_OUT_SHARE), 1)])
        parts = {"train": ~test & ~dev, "dev": dev, "test": test}
        result.append({split: np.flatnonzero(chosen) for split, chosen in parts.items()})
    return result
