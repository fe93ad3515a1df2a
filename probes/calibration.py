"""The bits for test targets under a code whose scale is fitted on dev.

So they do not change when a probe's outputs are all stretched, as an untrained probe's may be.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import optimize
from torch import Tensor

from probes.codes import (
    level_log_probabilities,
    tree_log_probabilities,
    uniform_tree_bits,
    with_uniform,
)

# Of ln(tau) less that of a gold edge's median distance: from a sure code to the uniform one.
LOG_TAU_RANGE = (-8, 12)
MAX_LOG_SCALE = 20


class TreeBlock(NamedTuple):
    """The arguments of `tree_log_probabilities`."""

    distances: Tensor
    edges: Tensor
    real: Tensor


class Integers(NamedTuple):
    """The arguments of `level_log_probabilities`."""

    predicted: Tensor
    gold: Tensor
    levels: Tensor

    @classmethod
    def joined(cls, parts: Sequence["Integers"]) -> "Integers":
        return cls(*(torch.cat(column).double().cpu() for column in zip(*parts, strict=True)))


def calibrated_tree_bits(dev: Sequence[TreeBlock], test: Sequence[TreeBlock]) -> float:
    """The summed bits of the test's trees, at the tau that sends dev's in the fewest."""
    unit = float(torch.cat([own.distances[own.edges] for own in dev]).median())
    unit = unit if 0 < unit < math.inf else 1

    def bits(log_tau: float, blocks: Sequence[TreeBlock]) -> float:
        found = [tree_log_probabilities(*own, [unit * math.exp(log_tau)]) for own in blocks]
        lengths = torch.cat([own.real.sum(-1) for own in blocks])
        return float(with_uniform(torch.cat(found, 1), uniform_tree_bits(lengths))[0].sum())

    best = optimize.minimize_scalar(
        bits, bounds=LOG_TAU_RANGE, args=(dev,), options={"xatol": 0.02}
    )
    return bits(best.x, test)


def calibrated_integer_bits(dev: Integers, test: Integers) -> float:
    """The summed bits of the test's targets, at dev's best slope, offset and scale."""
    if not dev.predicted.isfinite().all():
        return math.nan
    # Medians, so that a few wild predictions do not decide where the search starts.
    middle, offset = dev.predicted.median(), float(dev.gold.median())
    # Where most targets are equal, most good predictions differ only by noise, which is no unit.
    varied = int((dev.gold != offset).sum())
    apart = (dev.predicted - middle).abs().topk(varied).values
    spread = apart[apart > 0].median() if apart.any() else math.inf
    width = float(dev.gold.std(correction=0)) + 0.1

    def bits(point: np.ndarray, own: Integers) -> float:
        slope, shift, log_scale = point
        predicted = offset + width * (slope * (own.predicted - middle) / spread + shift)
        scale = width * math.exp(np.clip(log_scale, -MAX_LOG_SCALE, MAX_LOG_SCALE))
        found = level_log_probabilities(predicted, own.gold, own.levels, [scale])
        return float(with_uniform(found, own.levels.log2())[0].sum())

    options = {"initial_simplex": np.eye(4, 3) / 2, "xatol": 0.002, "fatol": math.inf}
    best = optimize.minimize(bits, np.zeros(3), (dev,), "Nelder-Mead", options=options)
    return bits(best.x, test)
