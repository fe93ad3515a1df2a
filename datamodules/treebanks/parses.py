"""A treebank's directed, labelled trees."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Unpack

import numpy as np
import torch

from datamodules.classes import number_classes
from datamodules.formats.conllu import Sentence
from datamodules.treebanks.annotations import UNLABELLED, relations
from datamodules.treebanks.loading import Treebank
from datamodules.treebanks.sentences import SentenceOptions, TreeDataModule
from datamodules.treebanks.trees import Tree
from datamodules.vectors.examples import Examples, TreeExamples
from datamodules.vectors.gathering import Vectors
from datamodules.vectors.sources import Sources
from lightprobe.core.errors import UserError, each

ROOT = "root"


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
            split: each(lambda pair: _relations(*pair), zip(own, self.trees[split], strict=True))
            for split, own in treebank.splits.items()
        }
        """By split, for each sentence."""
        names = {split: [x for own in part for x in own] for split, part in self.relations.items()}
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


def _relations(sentence: Sentence, tree: Tree) -> Sequence[str]:
    """The root's is `root`, however the file spells it."""
    names = relations(sentence)
    for word, (head, name) in enumerate(zip(tree.heads, names, strict=True)):
        if head < 0:
            names[word] = ROOT
        elif name in (UNLABELLED, ROOT):
            raise UserError(
                f"{sentence.where(word)}: DEPREL is {name!r}, and task=parse needs this word's "
                "relation to its head. For trees without relations, set task=distance."
            )
    return names
