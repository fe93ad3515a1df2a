"""Cutting a text that is too long for a model into windows that overlap."""

import numpy as np

from backbones.ranges import Integers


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
