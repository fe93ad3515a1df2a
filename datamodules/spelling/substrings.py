"""The DataModule of the substring task."""

from collections import Counter
from dataclasses import replace
from typing import Literal, Unpack

import numpy as np

from datamodules.spelling.folds import Fold
from datamodules.spelling.lexicon import Lexicon
from datamodules.spelling.substring_pairs import Pairs
from datamodules.spelling.tokens import FoldDataModule, FoldOptions
from datamodules.splitting import TUNING
from datamodules.vectors.examples import Examples, SharedPairs
from lightprobe.core.errors import UserError

# The most pairs in the balanced dev set, and in the test sample behind the loss curves.
MAX_SAMPLE_PAIRS = 10_000
MAX_TUNING_PAIRS = 500_000
TILE_WORDS = 48


class SubstringDataModule(FoldDataModule):
    """Whether a shorter string lies inside a word. Both come from the same split.

    Training, dev and a sample of the test are balanced. The test is on all pairs, or above
    `max_test_pairs` on all positives and sampled negatives that each stand for `negative_weight`.
    The split `tuning` has the dev pairs in the same way.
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
        self.negative_weight = self._tuning_weight = 1.0

    @property
    def tests(self) -> list[str]:
        return [name for name in super().tests if name != TUNING]

    def labelled_rows(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        pairs = {split: Pairs(surfaces) for split, surfaces in self.surfaces.items()}
        # A generator each, so that the test words cannot change the training pairs.
        _, *others = np.random.default_rng(self.sample_seed).spawn(5)
        randoms = iter([*np.random.default_rng(self.seed).spawn(1), *others])
        chosen = {
            "train": self._balanced("train", pairs["train"], self.max_train_pairs, next(randoms)),
            "dev": self._balanced("dev", pairs["dev"], MAX_SAMPLE_PAIRS, next(randoms)),
            "balanced": self._balanced("test", pairs["test"], MAX_SAMPLE_PAIRS, next(randoms)),
        }
        chosen["test"], self.negative_weight = _all(
            pairs["test"], self.max_test_pairs, next(randoms)
        )
        self.counts.update({f"{split}_pairs": len(part) for split, part in chosen.items()})
        self.counts += Counter(
            test_positives=len(pairs["test"].positives),
            test_unsampled_negatives=pairs["test"].count - len(chosen["test"]),
            train_unsampled_positives=len(pairs["train"].positives) - len(chosen["train"]) // 2,
        )
        most = min(self.max_test_pairs, MAX_TUNING_PAIRS)
        chosen[TUNING], self._tuning_weight = _all(pairs["dev"], most, next(randoms))
        result = {}
        for name, part in chosen.items():
            split = {"balanced": "test", TUNING: "dev"}.get(name, name)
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
        for name, weight in (("test", self.negative_weight), (TUNING, self._tuning_weight)):
            if name not in splits:  # A subclass may have `labelled_rows` of its own.
                continue
            own, weights = splits[name], np.full(len(splits[name]), weight, np.float32)
            splits[name] = SharedPairs(
                own.vectors, own.rows, own.labels, own.lengths, groups=own.groups, weights=weights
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


def _all(pairs: Pairs, limit: int, random: np.random.Generator) -> tuple[np.ndarray, float]:
    """All pairs, or all positives and a sample of negatives; and how many a negative stands for."""
    if pairs.count <= limit:
        return _in_tiles(pairs.numbered(np.arange(pairs.count))), 1.0
    positives = len(pairs.positives)
    drawn = max(limit - positives, limit // 2)
    chosen = np.concatenate([pairs.positives, pairs.random_negatives(drawn, random)])
    return _in_tiles(chosen), (pairs.count - positives) / drawn


def _in_tiles(pairs: np.ndarray) -> np.ndarray:
    """Order pairs so that a batch of them joins few words with few others."""
    return pairs[np.lexsort((pairs[:, 1], pairs[:, 0] // TILE_WORDS))]
