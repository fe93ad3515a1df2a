"""The distance probe's loss and gradient on a CPU, as loops that numba compiles on first use.

They visit each pair of words once, with no padding and no tensor of pairs.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from probes.kernels.compiling import compiled

MISMATCH = "The batch's lengths do not match its words and its gold distances."


@torch.compiler.disable  # It would trace into numba's compiler.
def by_loops(
    points: Tensor, gold_blocks: Sequence[Tensor], lengths: Tensor, with_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    """What `distance_errors` returns, [members], and its gradient [members, words, rank]."""
    array = np.ascontiguousarray(points.numpy(force=True))
    sizes = np.ascontiguousarray(lengths.numpy(), np.int64)
    totals, gradient = np.zeros(len(array)), np.zeros(array.shape, array.dtype)
    word = sentence = 0
    for block in gold_blocks:
        gold = np.ascontiguousarray(block.numpy())
        word = _add_block(array, word, sizes[sentence:], gold, totals, gradient, with_gradient)
        sentence += len(gold)
    if (word, sentence) != (array.shape[1], len(sizes)):
        raise ValueError(MISMATCH)
    total = torch.from_numpy(totals.astype(array.dtype))
    return total, torch.from_numpy(gradient) if with_gradient else None


@compiled
def _add_block(
    points: np.ndarray,
    first: int,
    lengths: np.ndarray,
    gold: np.ndarray,
    totals: np.ndarray,
    gradient: np.ndarray,
    with_gradient: bool,
) -> int:
    """Add the sentences from word `first` on to `totals` and `gradient`. Returns the next word."""
    number, (members, words, rank) = points.dtype.type, points.shape
    sentences, height, width = gold.shape
    distances, slopes = np.empty(width, points.dtype), np.empty(width, points.dtype)
    for sentence in range(sentences):
        n = lengths[sentence] if sentence < len(lengths) else -1
        if not 0 <= n <= min(height, width, words - first):  # Compiled loops check no index.
            raise ValueError(MISMATCH)
        for member in range(members):
            x, pulls = points[member, first : first + n], gradient[member, first : first + n]
            # Three loops over j, so that no pair waits for the one before it.
            for i in range(n):
                for j in range(i):
                    distance = number(0)
                    for k in range(rank):
                        distance += (x[i, k] - x[j, k]) * (x[i, k] - x[j, k])
                    distances[j] = distance
                weight, errors = 1 / (n * n), np.float64(abs(gold[sentence, i, i]))
                for j in range(i):
                    there = distances[j] - gold[sentence, i, j]
                    back = distances[j] - gold[sentence, j, i]
                    errors += abs(there) + abs(back)
                    slopes[j] = number(2 * weight) * (np.sign(there) + np.sign(back))
                totals[member] += weight * errors
                for j in range(i if with_gradient else 0):
                    slope = slopes[j]
                    for k in range(rank):
                        pull = slope * (x[i, k] - x[j, k])
                        pulls[i, k] += pull
                        pulls[j, k] -= pull
        first += n
    return first
