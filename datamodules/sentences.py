"""DataModules over a treebank: tags and trees. Vectors are extracted on first use."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from backbones.errors import UserError
from datamodules.base import ProbeDataModule
from datamodules.control_labels import CONTROLS
from datamodules.dependency_trees import read_tree
from datamodules.examples import NO_TARGET, Examples, TreeExamples
from datamodules.sources import Sources, extract_sources, resolve_sources
from datamodules.treebank import Treebank
from datamodules.vectors import Vectors

MAX_CLASSES = 10_000


class SentenceDataModule(ProbeDataModule):
    """One example per sentence. Labels are checked at once, before any model loads.

    `spacing` is `spaces` or `treebank`. A share of unknown words above `max_unknown` is an error.
    The other options are those of `ProbeDataModule`.
    """

    def __init__(
        self,
        treebank: Treebank,
        sources: Sources,
        *,
        spacing: Literal["spaces", "treebank"] = "spaces",
        max_unknown: float = 0.5,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.treebank = treebank
        self.sources = resolve_sources(sources)
        self.spacing = spacing
        self.max_unknown = max_unknown
        for split, sentences in treebank.splits.items():
            self.counts[f"{split}_sentences"] = len(sentences)
            self.counts[f"{split}_words"] = sum(len(sentence.words) for sentence in sentences)

    @abstractmethod
    def examples(
        self, split: str, vectors: Vectors, rows: np.ndarray, lengths: np.ndarray
    ) -> Examples:
        """Join a split's vectors to its labels."""

    def column(self, split: str, name: str) -> list[str]:
        """One attribute of `Sentence`, for all the words of a split."""
        return [x for sentence in self.treebank.splits[split] for x in getattr(sentence, name)]

    def build(self) -> dict[str, Examples]:
        texts = {
            split: [sentence.text(self.spacing) for sentence in sentences]
            for split, sentences in self.treebank.splits.items()
        }
        found = extract_sources(self.sources, texts, self.device, self.max_unknown)
        self.source_counts = [source.counts for source in found]
        rows = {split: np.arange(self.counts[f"{split}_words"]) for split in texts}
        self.fit_statistics([source.matrices["train"] for source in found], rows["train"])
        return {
            split: self.examples(
                split,
                self.vectors_of([source.matrices[split] for source in found]),
                rows[split],
                np.array([len(text.words) for text in texts[split]]),
            )
            for split in texts
        }


class TaggingDataModule(SentenceDataModule):
    """A tag for each word. The classes are the training split's, and `_` is no target.

    `controls` adds label sets after the real one: `word_type`, `shuffle`.
    """

    def __init__(
        self,
        treebank: Treebank,
        sources: Sources,
        tags: Literal["upos", "xpos"] = "upos",
        *,
        controls: Sequence[str] = (),
        **options: Any,
    ) -> None:
        super().__init__(treebank, sources, **options)
        self.controls = controls
        self.tags = {split: self.column(split, tags) for split in treebank.splits}
        for split, sentences in treebank.splits.items():
            if set(self.tags[split]) == {"_"}:
                raise UserError(f"{sentences[0].path} has no {tags.upper()} tags: all are '_'.")
        frequencies = Counter(self.tags["train"])
        self.classes = sorted(frequencies.keys() - {"_"})
        if not 2 <= len(self.classes) <= MAX_CLASSES:
            raise UserError(
                f"A classifier needs 2 to {MAX_CLASSES:,} classes, and the training sentences "
                f"of {treebank.splits['train'][0].path} have {len(self.classes):,}."
            )
        self._frequencies = np.array([frequencies[name] for name in self.classes])

    def examples(
        self, split: str, vectors: Vectors, rows: np.ndarray, lengths: np.ndarray
    ) -> Examples:
        ids = {name: index for index, name in enumerate(self.classes)} | {"_": NO_TARGET}
        real = np.array([ids.get(tag, len(self.classes)) for tag in self.tags[split]])
        self.counts += Counter(
            {
                f"{split}_unlabelled_words": int((real == NO_TARGET).sum()),
                f"{split}_unseen_labels": int((real == len(self.classes)).sum()),
            }
        )
        forms = self.column(split, "words")
        controls = [CONTROLS[name](forms, real, self._frequencies, self.seed) for name in self.controls]
        return Examples(vectors, rows, np.stack([real, *controls]), lengths)


class TreeDataModule(SentenceDataModule):
    """Each word's depth and, for `distance`, the distances between all words of a sentence."""

    def __init__(
        self,
        treebank: Treebank,
        sources: Sources,
        target: Literal["distance", "depth"] = "distance",
        **options: Any,
    ) -> None:
        super().__init__(treebank, sources, **options)
        self.target = target
        self.trees = {
            split: [read_tree(sentence) for sentence in sentences]
            for split, sentences in treebank.splits.items()
        }
        self.counts["test_edges"] = sum(
            head >= 0 and "PUNCT" not in (sentence.upos[word], sentence.upos[head])
            for sentence, tree in zip(treebank.splits["test"], self.trees["test"], strict=True)
            for word, head in enumerate(tree.heads)
        )

    def examples(
        self, split: str, vectors: Vectors, rows: np.ndarray, lengths: np.ndarray
    ) -> Examples:
        trees = self.trees[split]
        return TreeExamples(
            vectors,
            rows,
            np.concatenate([tree.depths for tree in trees])[np.newaxis],
            lengths,
            np.array([tag == "PUNCT" for tag in self.column(split, "upos")]),
            trees if self.target == "distance" else None,
        )
