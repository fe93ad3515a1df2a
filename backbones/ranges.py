"""Half-open ranges of integers, many at a time."""

from collections.abc import Iterable
from itertools import takewhile
from operator import eq

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]


def ranges_of(sizes: Integers) -> Integers:
    """[n, 2]: the ranges that n items of these sizes take when laid end to end."""
    stops = np.cumsum(sizes)
    return np.stack([stops - sizes, stops], axis=1)


def sizes_of(ranges: Integers) -> Integers:
    """[n]: the size of each of the ranges [n, 2]."""
    return ranges[:, 1] - ranges[:, 0]


def members_of(ranges: Integers) -> Integers:
    """Every integer in the first of the ranges [n, 2], then in the second, and so on."""
    sizes = sizes_of(ranges)
    return np.arange(sizes.sum()) + (ranges[:, 1] - sizes.cumsum()).repeat(sizes)


def common_length(first: Iterable[object], second: Iterable[object]) -> int:
    """Of the opening that two sequences share."""
    return sum(takewhile(bool, map(eq, first, second)))
