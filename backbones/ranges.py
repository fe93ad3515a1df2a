"""Half-open ranges of integers, many at a time, and the windows of a text that is too long."""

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


def cut_windows(start: int, stop: int, size: int, causal: bool) -> tuple[Integers, Integers]:
    """Cover tokens `start` to `stop` with windows of `size`, each half a window after the last.

    Returns two arrays of ranges [windows, 2]: the tokens that each window reads, and those whose
    states it supplies. A token takes its state from the window that gives it the most context:
    before it in a causal model, and on its shorter side in any other.
    """
    starts = np.append(np.arange(start, stop - size, max(size // 2, 1)), stop - size)
    stops = starts + size
    handovers = stops[:-1] if causal else (starts[1:] + stops[:-1]) // 2
    edges = np.concatenate([[start], handovers, [stop]])
    return np.stack([starts, stops], axis=1), np.stack([edges[:-1], edges[1:]], axis=1)
