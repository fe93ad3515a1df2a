"""DataModules over a treebank: tags, relations, distances and depths, and whole parses."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import Literal, Unpack
from unicodedata import category

import numpy as np
import torch

from backbones.ranges import ranges_of
from backbones.text import Text
from datamodules.base import BatchOptions, ProbeDataModule
from datamodules.classes import Labelled, number_classes
from datamodules.formats.conllu import Sentence
from datamodules.treebanks.annotations import UNLABELLED, Annotation, Tree, read_tree, relations
from datamodules.treebanks.loading import Treebank
from datamodules.vectors.examples import Examples, TreeExamples
from datamodules.vectors.gathering import Vectors
from datamodules.vectors.sources import Sources, extract_sources, resolve_sources
from lightprobe_core.errors import UserError, each, each_line

ROOT = "root"


class SentenceOptions(BatchOptions, total=False):
    spacing: Literal["spaces", "treebank"]
    max_unknown: float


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
        **options: Unpack[BatchOptions],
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
        sentences = self.treebank.splits[split]
        return [value for sentence in sentences for value in getattr(sentence, name)]

    def forms(self, split: str) -> list[str]:
        return self.column(split, "words")

    def texts(self) -> dict[str, list[Text]]:
        return {
            split: [sentence.text(self.spacing) for sentence in sentences]
            for split, sentences in self.treebank.splits.items()
        }

    def build(self) -> dict[str, Examples]:
        texts = self.texts()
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


class TaggingDataModule(SentenceDataModule, Labelled):
    """A tag for each word. The classes are the training split's, and `_` is no target.

    `tags` is `upos`, `xpos`, or a function from a `Sentence` to the tags of its words.
    """

    def __init__(
        self,
        treebank: Treebank,
        sources: Sources,
        tags: Literal["upos", "xpos"] | Annotation = "upos",
        **options: Unpack[SentenceOptions],
    ) -> None:
        super().__init__(treebank, sources, **options)
        annotate: Annotation = attrgetter(tags) if isinstance(tags, str) else tags
        self.names: dict[str, list[str]] = {}
        for split, sentences in treebank.splits.items():
            self.names[split] = []
            for sentence in sentences:
                if len(names := annotate(sentence)) != len(sentence.words):
                    raise UserError(
                        f"{sentence.where()}: {len(names)} tags for {len(sentence.words)} words."
                    )
                self.names[split] += names
            if set(self.names[split]) == {UNLABELLED}:
                raise UserError(
                    f"No word in the {split} sentences of {sentences[0].path} has a label for "
                    "this task: all are '_'."
                )
        origin = treebank.splits["train"][0].path
        self.classes, self.labels, counts = number_classes(self.names, origin, UNLABELLED)
        self.counts += counts

    def gold(self, split: str) -> list[str]:
        return self.names[split]

    def examples(
        self, split: str, vectors: Vectors, rows: np.ndarray, lengths: np.ndarray
    ) -> Examples:
        return Examples(vectors, rows, self.labels[split][np.newaxis], lengths)


class RelationDataModule(TaggingDataModule):
    """The relation of each word to its head, from the head's vector joined with its own."""

    def __init__(
        self, treebank: Treebank, sources: Sources, **options: Unpack[SentenceOptions]
    ) -> None:
        self.trees = _read_trees(treebank)
        super().__init__(treebank, sources, relations, **options)

    def examples(
        self, split: str, vectors: Vectors, rows: np.ndarray, lengths: np.ndarray
    ) -> Examples:
        heads = np.concatenate([tree.heads for tree in self.trees[split]])
        first_rows = ranges_of(lengths)[:, 0].repeat(lengths)
        pairs = np.stack([np.where(heads < 0, rows, first_rows + heads), rows], axis=1)
        return super().examples(split, vectors, pairs, lengths)


class TreeDataModule(SentenceDataModule):
    """Each word's depth and, for `distance`, the distances between all words of a sentence."""

    def __init__(
        self,
        treebank: Treebank,
        sources: Sources,
        target: Literal["distance", "depth"] = "distance",
        **options: Unpack[SentenceOptions],
    ) -> None:
        super().__init__(treebank, sources, **options)
        if self.controls and target == "distance":
            raise UserError("controls change a word's label, and distances belong to no one word.")
        self.target = target
        self.trees = _read_trees(treebank)
        self.counts["test_edges"] = sum(
            head >= 0 and "PUNCT" not in (sentence.upos[word], sentence.upos[head])
            for sentence, tree in zip(treebank.splits["test"], self.trees["test"], strict=True)
            for word, head in enumerate(tree.heads)
        )
        for split in (split for split in treebank.splits if split not in ("train", "dev")):
            if not self._punctuation(split).any():
                marks = sum(map(_is_punctuation, self.forms(split)))
                self.counts += Counter({f"{split}_unmarked_punctuation": marks})

    def gold(self, split: str) -> object:
        return [tree.heads for tree in self.trees[split]]

    def examples(
        self, split: str, vectors: Vectors, rows: np.ndarray, lengths: np.ndarray
    ) -> Examples:
        trees = self.trees[split]
        return TreeExamples(
            vectors,
            rows,
            np.concatenate([tree.depths for tree in trees])[np.newaxis],
            lengths,
            self._punctuation(split),
            trees if self.target == "distance" else None,
        )

    def _punctuation(self, split: str) -> np.ndarray:
        """[words], boolean."""
        return np.array([tag == "PUNCT" for tag in self.column(split, "upos")])


@dataclass(frozen=True)
class ParseExamples(TreeExamples):
    """Sentences labelled with relations."""

    heads: np.ndarray
    """[items], as in `Tree.heads`."""

    def batch(self, ids: np.ndarray) -> dict[str, object]:
        batch = super().batch(ids)
        return batch | {"heads": torch.from_numpy(self.heads[self.items(batch["ids"].numpy())])}


class ParseDataModule(TreeDataModule):
    """Each word's head and universal relation, and the distances between all words of a sentence.

    The classes are the training split's relations, with `root` among them.
    """

    def __init__(
        self, treebank: Treebank, sources: Sources, **options: Unpack[SentenceOptions]
    ) -> None:
        super().__init__(treebank, sources, "distance", **options)
        self.relations = {
            split: each(_relations_with_root, part) for split, part in treebank.splits.items()
        }
        """By split, for each sentence."""
        names = {split: list(chain.from_iterable(part)) for split, part in self.relations.items()}
        origin = treebank.splits["train"][0].path
        self.classes, self.labels, counts = number_classes(names, origin)
        self.counts += counts
        del self.counts["test_edges"]  # They leave punctuation out, which is scored here.
        self.root = self.classes.index(ROOT)
        self.mean_length = self.counts["train_words"] / self.counts["train_sentences"]

    def gold_heads(self, split: str) -> np.ndarray:
        """[words], as in `Tree.heads`."""
        return np.concatenate([tree.heads for tree in self.trees[split]])

    def gold(self, split: str) -> object:
        return [super().gold(split), self.relations[split]]

    def exported(self, part: str) -> dict[str, torch.Tensor]:
        return super().exported(part) | {"tree_heads": torch.from_numpy(self.gold_heads(part))}

    def examples(
        self, split: str, vectors: Vectors, rows: np.ndarray, lengths: np.ndarray
    ) -> Examples:
        labels, trees = self.labels[split][np.newaxis], self.trees[split]
        return ParseExamples(
            vectors, rows, labels, lengths, self._punctuation(split), trees, self.gold_heads(split)
        )


def _relations_with_root(sentence: Sentence) -> Sequence[str]:
    """The root's is `root`, however the file spells it."""
    names = relations(sentence)
    for word, (head, name) in enumerate(zip(sentence.heads, names, strict=True)):
        if int(head) == 0:
            names[word] = ROOT
        elif name in (UNLABELLED, ROOT):
            raise UserError(
                f"{sentence.where(word)}: DEPREL is {name!r}, and task=parse needs this word's "
                "relation to its head. For trees without relations, set task=distance."
            )
    return names


def _is_punctuation(word: str) -> bool:
    return all(category(character).startswith("P") for character in word)


def _read_trees(treebank: Treebank) -> dict[str, list[Tree]]:
    trees = each(lambda part: each_line(read_tree, part), treebank.splits.values())
    return dict(zip(treebank.splits, trees, strict=True))
