"""The substring task: pairs (word, shorter string) from one list, and their DataModule."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, Unpack

import numpy as np

from datamodules.spelling.lexicon import Lexicon
from datamodules.spelling.tokens import FoldDataModule, FoldOptions
from datamodules.splitting import BALANCED, TUNING, Fold
from datamodules.vectors.examples import Examples, SharedPairs
from lightprobe_core.errors import UserError

# A draw that hits a substring is repeated, up to this many times.
MAX_DRAWS = 100
# The most pairs in the balanced dev set, and in the test sample behind the loss curves.
MAX_SAMPLE_PAIRS = 10_000
MAX_TUNING_PAIRS = 500_000
TILE_WORDS = 48


def positive_pairs(surfaces: Sequence[str]) -> np.ndarray:
    """[pairs, 2]: each word with each shorter entry that it contains, found through an index."""
    index: dict[str, list[int]] = defaultdict(list)
    for position, surface in enumerate(surfaces):
        index[surface].append(position)
    sizes = sorted({len(surface) for surface in index})
    words: list[int] = []
    parts: list[int] = []
    for position, surface in enumerate(surfaces):
        length, found = len(surface), set[int]()
        for size in sizes:
            if size >= length:
                break
            for start in range(length - size + 1):
                found.update(index.get(surface[start : start + size], ()))
        words += [position] * len(found)
        parts += sorted(found)
    return np.array([words, parts], dtype=np.int64).T


class Pairs:
    """All pairs whose second entry is shorter than the first, numbered rather than stored."""

    def __init__(self, surfaces: Sequence[str]) -> None:
        self.positives = positive_pairs(surfaces)
        self._lengths = np.array([len(surface) for surface in surfaces])
        self._by_length = np.argsort(self._lengths, kind="stable")
        self._sorted_lengths = self._lengths[self._by_length]
        self._shorter = self._sorted_lengths.searchsorted(self._lengths)
        self._ends = self._shorter.cumsum()
        self._positive_keys = self._keys(self.positives)
        self.count = int(self._ends[-1])

    def numbered(self, numbers: np.ndarray) -> np.ndarray:
        """[n] numbers below `count` to [n, 2] pairs."""
        words = self._ends.searchsorted(numbers, side="right")
        rank = numbers - (self._ends - self._shorter)[words]
        return np.stack([words, self._by_length[rank]], axis=1)

    def is_positive(self, pairs: np.ndarray) -> np.ndarray:
        keys = self._keys(pairs)
        found = self._positive_keys.searchsorted(keys)
        return np.append(self._positive_keys, -1)[found] == keys

    def random_negatives(self, count: int, random: np.random.Generator) -> np.ndarray:
        """[count, 2], drawn uniformly and with replacement. At least one negative must exist."""
        share = 1 - len(self.positives) / self.count
        found = np.empty((0, 2), dtype=np.int64)
        while len(found) < count:
            draws = int((count - len(found)) / share) + 1
            pairs = self.numbered(random.integers(self.count, size=draws))
            found = np.concatenate([found, pairs[~self.is_positive(pairs)]])
        return found[:count]

    def matched_negatives(
        self, positives: np.ndarray, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each positive, the same word with another string of the same length.

        Returns the positives for which one was found, and their negatives.
        """
        sizes = self._lengths[positives[:, 1]]
        low = self._sorted_lengths.searchsorted(sizes)
        high = self._sorted_lengths.searchsorted(sizes, side="right")
        negatives = positives.copy()
        open_rows = np.arange(len(positives))
        for _ in range(MAX_DRAWS):
            negatives[open_rows, 1] = self._by_length[
                random.integers(low[open_rows], high[open_rows])
            ]
            open_rows = open_rows[self.is_positive(negatives[open_rows])]
        return np.delete(positives, open_rows, axis=0), np.delete(negatives, open_rows, axis=0)

    def _keys(self, pairs: np.ndarray) -> np.ndarray:
        return pairs[:, 0] * len(self._lengths) + pairs[:, 1]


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
            BALANCED: self._balanced("test", pairs["test"], MAX_SAMPLE_PAIRS, next(randoms)),
        }
        chosen["test"], self.negative_weight = _all_or_sampled(
            pairs["test"], self.max_test_pairs, next(randoms)
        )
        self.counts.update({f"{split}_pairs": len(part) for split, part in chosen.items()})
        self.counts += Counter(
            test_positives=len(pairs["test"].positives),
            test_unsampled_negatives=pairs["test"].count - len(chosen["test"]),
            train_unsampled_positives=len(pairs["train"].positives) - len(chosen["train"]) // 2,
        )
        most = min(self.max_test_pairs, MAX_TUNING_PAIRS)
        chosen[TUNING], self._tuning_weight = _all_or_sampled(pairs["dev"], most, next(randoms))
        result = {}
        for name, part in chosen.items():
            split = {BALANCED: "test", TUNING: "dev"}.get(name, name)
            labels = pairs[split].is_positive(part).astype(np.int8)[np.newaxis]
            result[name] = (self.fold[split][part], labels)
        return result

    def build(self) -> dict[str, Examples]:
        splits = super().build()
        order = self.fold["test"].argsort()
        # Pairs that share their longer word are not independent.
        for name in (BALANCED, "test"):
            groups = order[self.fold["test"].searchsorted(splits[name].rows[:, 0], sorter=order)]
            splits[name] = replace(splits[name], groups=groups)
        for name, weight in (("test", self.negative_weight), (TUNING, self._tuning_weight)):
            part, weights = splits[name], np.full(len(splits[name]), weight, np.float32)
            splits[name] = SharedPairs(
                part.vectors,
                part.rows,
                part.labels,
                part.lengths,
                groups=part.groups,
                weights=weights,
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


def _all_or_sampled(
    pairs: Pairs, limit: int, random: np.random.Generator
) -> tuple[np.ndarray, float]:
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
