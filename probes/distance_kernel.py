"""The distance probe's loss and gradient on a CPU, as loops that numba compiles on first use.

They visit each pair of words once, with no padding and no temporary tensor.
"""

from collections.abc import Sequence

import numba
import numpy as np
import torch
from torch import Tensor


@torch.compiler.disable  # It would trace into numba's compiler.
def by_loops(
    points: Tensor, gold_blocks: Sequence[Tensor], lengths: Tensor, with_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    """What `distance_errors` returns, [members], and its gradient [members, words, rank]."""
    x = np.ascontiguousarray(points.numpy(force=True))
    golds = [np.ascontiguousarray(block.numpy()) for block in gold_blocks]
    sizes = lengths.long().tolist()
    # Compiled loops check no index.
    widths = [min(gold.shape[1:]) for gold in golds for _ in range(len(gold))]
    if not (
        sum(sizes) == x.shape[1]
        and len(sizes) == len(widths)
        and all(0 <= n <= width for n, width in zip(sizes, widths, strict=True))
    ):
        raise ValueError("The batch's lengths do not match its words and its gold distances.")
    totals, gradient = np.zeros(len(x)), np.zeros_like(x)
    starts = np.cumsum([0, *sizes])
    for gold in golds:
        _add_block(x, starts, gold, totals, gradient, with_gradient)
        starts = starts[len(gold) :]
    total = torch.from_numpy(totals.astype(x.dtype))
    return total, torch.from_numpy(gradient) if with_gradient else None


# Sums may be reordered, so that they are vectorised, but NaN and infinity still spread.
# There is no cache on disk: with one, a read-only installation could not be imported.
@numba.njit(fastmath={"reassoc", "contract"})
def _add_block(
    points: np.ndarray,
    starts: np.ndarray,
    gold: np.ndarray,
    totals: np.ndarray,
    gradient: np.ndarray,
    with_gradient: bool,
) -> None:
    """Add one block's sentences to `totals` and `gradient`. starts: their first words, and more."""
    number, rank = points.dtype.type, points.shape[2]
    for member in range(len(points)):
        for sentence in range(len(gold)):
            first, n = starts[sentence], starts[sentence + 1] - starts[sentence]
            for i in range(n):
                weight = 1 / (n * n)
                x, pull_on_x = points[member, first + i], gradient[member, first + i]
                errors = np.float64(abs(gold[sentence, i, i]))
                for j in range(i):
                    y, pull_on_y = points[member, first + j], gradient[member, first + j]
                    distance = number(0)
                    for k in range(rank):
                        distance += (x[k] - y[k]) * (x[k] - y[k])
                    there, back = distance - gold[sentence, i, j], distance - gold[sentence, j, i]
                    errors += abs(there) + abs(back)
                    if with_gradient:
                        slope = number(2 * weight) * (np.sign(there) + np.sign(back))
                        for k in range(rank):
                            pull = slope * (x[k] - y[k])
                            pull_on_x[k] += pull
                            pull_on_y[k] -= pull
                totals[member] += weight * errors
