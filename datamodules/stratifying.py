"""Dividing whole groups into parts that each hold their share of every label.

scikit-learn's grouped splitter makes only equal parts, and promises nothing to a rare class.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from functools import cache
from itertools import repeat

import numpy as np

QUANTILES = 10
ROWS_PER_QUANTILE = 20
# A row too many costs more in a rare stratum, up to a limit, so that a long tail of rare classes
# cannot outweigh the parts' sizes.
MAX_STRATUM_WEIGHT = 20
SIZE_WEIGHT = 4
# A held-out part must still resemble the whole, so rare strata get only so many reserved places.
RESERVED_SHARE = 0.25
MIN_RESERVED = 5
MIN_SAMPLED_GROUPS = 20

ALL = 0
"""The stratum that every row is in, which keeps count of the parts' sizes."""

Content = tuple[tuple[int, int], ...]
"""Each stratum of a group, with its count of rows."""


def numbered(keys: Iterable[Hashable]) -> np.ndarray:
    """[keys]: equal keys share a number, counted from 0 in order of appearance."""
    numbers: dict[Hashable, int] = {}
    return np.fromiter(map(numbers.setdefault, keys, map(len, repeat(numbers))), int)


def equal_parts(
    groups: np.ndarray, labels: Sequence[Hashable], count: int, random: np.random.Generator
) -> np.ndarray:
    """[rows]: each row's part, from `groups` [rows] that are `numbered`."""
    return _Assignment(groups, labels, [1 / count] * count, random).finish()[groups]


def hold_out(
    groups: np.ndarray,
    labels: Sequence[Hashable],
    shares: Sequence[float],
    random: np.random.Generator,
) -> np.ndarray:
    """[rows]: each row's place in `shares`, or one past the last for training. No part is empty."""
    assignment = _Assignment(groups, labels, [*shares, 1 - sum(shares)], random)
    assignment.reserve()
    return assignment.finish()[groups]


def sample_groups(
    groups: np.ndarray, labels: Sequence[Hashable], limit: int, random: np.random.Generator
) -> np.ndarray:
    """The sorted indices of at most `limit` rows, in whole groups, each stratum with its share.

    Where groups are so large that only a few would fit, rows are drawn from all of them instead.
    """
    if len(groups) <= limit:
        return np.arange(len(groups))
    if np.bincount(groups)[groups].mean() > max(limit / MIN_SAMPLED_GROUPS, min(limit / 2, 2)):
        groups = np.arange(len(groups))
    sizes, strata = np.bincount(groups), _strata(labels)[:, 1]
    # A group of mixed labels is known by the least and the greatest of its strata.
    least, greatest = np.full(len(sizes), strata.max()), np.zeros(len(sizes), int)
    np.minimum.at(least, groups, strata)
    np.maximum.at(greatest, groups, strata)
    kinds = numbered(zip(least.tolist(), greatest.tolist(), strict=True))
    counts, shuffled = np.bincount(kinds), np.lexsort((random.random(len(kinds)), kinds))
    ranks = shuffled.argsort() - (counts.cumsum() - counts)[kinds]
    # Each kind is spread evenly along one queue. If there is room, each has a place at its head.
    has_room = len(counts) <= max(RESERVED_SHARE * limit, MIN_RESERVED)
    offsets = np.zeros(len(counts)) if has_room else random.random(len(counts))
    queue = np.argsort((ranks + offsets[kinds]) / counts[kinds], kind="stable")
    is_kept, room = np.zeros(len(sizes), bool), limit
    for group, size in zip(queue.tolist(), sizes[queue].tolist(), strict=True):
        if size <= room:
            is_kept[group], room = True, room - size
    return np.flatnonzero(is_kept[groups])


def _strata(labels: Sequence[Hashable]) -> np.ndarray:
    """[rows, 1 + subtasks]: `ALL`, and then the row's class, or its quantile of each quantity."""
    if isinstance(labels[0], float | tuple):
        count = min(max(len(labels) // ROWS_PER_QUANTILE, 2), QUANTILES)
        columns = []
        for values in np.array(labels, float).reshape(len(labels), -1).T:
            edges = np.quantile(values, np.arange(1, count) / count)
            # Binning from both sides gives a much repeated value a stratum to itself.
            columns.append(np.digitize(values, edges) + np.digitize(values, edges, right=True))
    else:
        columns = [numbered(labels)]
    cells = np.stack([np.zeros(len(labels), int), *columns], axis=1)
    cells = cells * cells.shape[1] + np.arange(cells.shape[1])
    _, first_seen, which = np.unique(cells.ravel(), return_index=True, return_inverse=True)
    return first_seen.argsort().argsort()[which].reshape(cells.shape)


def _contents(groups: np.ndarray, strata: np.ndarray) -> list[Content]:
    """By group. Groups that are alike share one, since most are one row of one of a few classes."""
    _, first_rows, sizes = np.unique(groups, return_index=True, return_counts=True)
    alone = cache(lambda row: tuple((stratum, 1) for stratum in row))
    rows = list(zip(*strata.T.tolist(), strict=True))
    contents = [alone(rows[row]) for row in first_rows.tolist()]
    larger: dict[int, list[int]] = {}
    [shared] = np.nonzero(sizes[groups] > 1)
    for row, group in zip(shared.tolist(), groups[shared].tolist(), strict=True):
        larger.setdefault(group, []).extend(rows[row])
    for group, members in larger.items():
        contents[group] = tuple(Counter(members).items())
    return contents


class _Assignment:
    """Places groups one by one in parts, each of which should get its share of every stratum."""

    def __init__(
        self,
        groups: np.ndarray,
        labels: Sequence[Hashable],
        shares: Sequence[float],
        random: np.random.Generator,
    ) -> None:
        strata, sizes = _strata(labels), np.bincount(groups)
        self.shares = list(shares)
        self.totals = np.bincount(strata.ravel())
        self.contents, self.sizes = _contents(groups, strata), sizes
        # Large groups tend to go first, so that small ones can even out what they leave.
        self.order = np.argsort(-sizes * random.random(len(sizes))).tolist()
        # Groups are placed one by one, for which lists are many times faster than arrays.
        self.held = [[0] * len(self.totals) for _ in shares]
        self.parts = [-1] * len(sizes)

    def place(self, group: int, part: int) -> None:
        self.parts[group] = part
        for stratum, count in self.contents[group]:
            self.held[part][stratum] += count

    def reserve(self) -> None:
        """Give the parts, from the last, a group of each stratum that they might well miss."""
        holders: list[list[int]] = [[] for _ in self.totals]
        for group in self.order:
            for stratum, _ in self.contents[group]:
                holders[stratum].append(group)
        commonest_first = sorted(range(1, len(holders)), key=lambda stratum: -len(holders[stratum]))
        spare = len(self.order) - len(self.shares)
        for part, share in reversed(list(enumerate(self.shares))):
            is_training, size = part == len(self.shares) - 1, share * self.totals[ALL]
            places = size if is_training else max(RESERVED_SHARE * size, MIN_RESERVED)
            rare = [stratum for stratum in commonest_first if share * len(holders[stratum]) < 2]
            taken = 0
            for stratum in [*rare, ALL]:
                if self.held[part][stratum] or taken >= min(places, spare + 1):
                    continue
                candidates = holders[stratum] if is_training else reversed(holders[stratum])
                unplaced = (group for group in candidates if self.parts[group] < 0)
                if (group := next(unplaced, -1)) < 0:
                    continue
                # A part with one class can't be scored, so a second may overfill it a little.
                room = max(size, self.totals[ALL] / 4) if taken < 2 else size
                if stratum == ALL or self.held[part][ALL] + self.sizes[group] <= room:
                    self.place(group, part)
                    taken += 1
            spare -= taken - 1

    def finish(self) -> np.ndarray:
        """[groups]: their parts. Each goes where it adds least to the sum of count^2 / share.

        For single rows of one stratum, that is how Sainte-Laguë apportions seats.
        """
        weights = np.minimum(self.totals[ALL] / self.totals, MAX_STRATUM_WEIGHT).tolist()
        weights[ALL] = SIZE_WEIGHT
        parts = list(enumerate(zip(self.held, self.shares, strict=True)))
        for group in self.order:
            if self.parts[group] < 0:
                content, least, best = self.contents[group], math.inf, 0
                for part, (held, share) in parts:
                    growth = 0.0
                    for stratum, count in content:
                        growth += weights[stratum] * count * (2 * held[stratum] + count)
                    if growth / share < least:
                        least, best = growth / share, part
                self.place(group, best)
        return np.array(self.parts)
