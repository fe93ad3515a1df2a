"""The DataModule of the substring task."""

from collections import Counter
from dataclasses import replace
from typing import Literal, Unpack

import numpy as np

from datamodules.spelling.folds import Fold
from datamodules.spelling.lexicon import Lexicon
from datamodules.spelling.substring_pairs import Pairs
from datamodules.spelling.tokens import FoldDataModule, FoldOptions
from datamodules.vectors.examples import Examples, SharedPairs
from lightprobe.core.errors import UserError

# The most pairs in the balanced dev set, and in the test sample behind the loss curves.
MAX_SAMPLE_PAIRS = 10_000
TILE_WORDS = 48


class SubstringDataModule(FoldDataModule):
    """Whether a shorter string lies inside a word. Both come from the same split.

    Training, dev and a sample of the test are balanced. The test is on all pairs, or above
    `max_test_pairs` on all positives and sampled negatives that each stand for `negative_weight`.
    """

    def __init__(
        self,
        lexicon: Lexicon,
        fold: Fold,
        *,
        negatives: Literal["random", "length_matched"] = "random",
        max_train_pairs: int = 2_000_000,
        max_test_pairs: int = 5_000_000,
        **options: Unpack[FoldOptions],
    ) -> None:
        super().__init__(lexicon, fold, **options)
        self.negatives = negatives
        self.max_train_pairs = max_train_pairs
        self.max_test_pairs = max_test_pairs
        self.negative_weight = 1.0

    def labelled_rows(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        pairs = {split: Pairs(surfaces) for split, surfaces in self.surfaces.items()}
        # A generator each, so that the test words cannot change the training pairs.
        _, *others = np.random.default_rng(self.sample_seed).spawn(4)
        randoms = iter([*np.random.default_rng(self.seed).spawn(1), *others])
        chosen = {
            "train": self._balanced("train", pairs["train"], self.max_train_pairs, next(randoms)),
            "dev": self._balanced("dev", pairs["dev"], MAX_SAMPLE_PAIRS, next(randoms)),
            "balanced": self._balanced("test", pairs["test"], MAX_SAMPLE_PAIRS, next(randoms)),
            "test": _in_tiles(self._all(pairs["test"], next(randoms))),
        }
        self.counts.update({f"{split}_pairs": len(part) for split, part in chosen.items()})
        self.counts += Counter(
            test_positives=len(pairs["test"].positives),
            test_unsampled_negatives=pairs["test"].count - len(chosen["test"]),
            train_unsampled_positives=len(pairs["train"].positives) - len(chosen["train"]) // 2,
        )
        result = {}
        for name, part in chosen.items():
            split = "test" if name == "balanced" else name
            labels = pairs[split].is_positive(part).astype(np.int8)[np.newaxis]
            result[name] = (self.fold[split][part], labels)
        return result

    def build(self) -> dict[str, Examples]:
        splits = super().build()
        order = self.fold["test"].argsort()
        # Pairs that share their longer word are not independent.
        for name in ("balanced", "test"):
            groups = order[self.fold["test"].searchsorted(splits[name].rows[:, 0], sorter=order)]
            splits[name] = replace(splits[name], groups=groups)
        test = splits["test"]
        weights = np.full(len(test), self.negative_weight, np.float32)
        splits["test"] = SharedPairs(
            test.vectors, test.rows, test.labels, test.lengths, groups=test.groups, weights=weights
        )
        return splits

    def _balanced(
        self, split: str, pairs: Pairs, limit: int, random: np.random.Generator
    ) -> np.ndarray:
        positives = random.permutation(pairs.positives)[: limit // 2]
        if self.negatives == "length_matched":
            positives, negatives = pairs.matched_negatives(positives, random)
        elif pairs.count > len(pairs.positives):
            negatives = pairs.random_negatives(len(positives), random)
        else:
            negatives = positives[:0]
        if not len(negatives):
            raise UserError(
                f"The {len(self.surfaces[split]):,} {split} words of a fold do not give both "
                "substrings and non-substrings. Use more words (data.limit) or fewer data.folds."
            )
        return np.concatenate([positives, negatives])

    def _all(self, pairs: Pairs, random: np.random.Generator) -> np.ndarray:
        if pairs.count <= self.max_test_pairs:
            return pairs.numbered(np.arange(pairs.count))
        positives = len(pairs.positives)
        drawn = max(self.max_test_pairs - positives, self.max_test_pairs // 2)
        self.negative_weight = (pairs.count - positives) / drawn
        return np.concatenate([pairs.positives, pairs.random_negatives(drawn, random)])


def _in_tiles(pairs: np.ndarray) -> np.ndarray:
    """Order pairs so that a batch of them joins few words with few others."""
    return pairs[np.lexsort((pairs[:, 1], pairs[:, 0] // TILE_WORDS))]
