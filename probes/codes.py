"""True codelengths, in bits, for targets that a probe predicts with no probability attached.

Each code has a scale that says how far to trust the prediction. The online code prices a target at
every scale of a grid, and `mixture_bits` then weighs the scales by the targets already sent. The
`prior` codes do the same with no prediction at all. The `calibrated` codes fit the scale on dev,
so they do not change when a probe's outputs are all stretched, as an untrained probe's may be.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import optimize
from torch import Tensor

from probes.batches import Code

BITS_PER_NAT = 1 / math.log(2)
UNIFORM_SHARE = 0.01
"""Mixed into each target's probability, so that one gross error cannot cost without bound."""
TREE_SCALES = [2 ** (half / 2) for half in range(-8, 7)]
LEVEL_SCALES = [2 ** (half / 2) for half in range(-8, 15)]
# No edge weighs less than exp(-this) of a sentence's heaviest, so that products stay in float64.
MAX_EDGE_NATS = 200
# A half, then from nearly all targets in one class to, in effect, the uniform code.
PSEUDO_COUNTS = [0.5, *(4.0**power for power in range(-3, 7))]
PRIOR_LOCATIONS = 512
# Of ln(tau) less that of a gold edge's median distance: from a sure code to the uniform one.
LOG_TAU_RANGE = (-8, 12)
MAX_LOG_SCALE = 20


def mixture_bits(bits: Tensor) -> Tensor:
    """[..., codes] to [...]: the cost of a block under the Bayesian mixture of several codes.

    It equals sending the targets one by one, weighing each code by how it did on those before.
    """
    return math.log2(bits.shape[-1]) - BITS_PER_NAT * (-bits / BITS_PER_NAT).logsumexp(-1)


def uniform_tree_bits(lengths: Tensor) -> Tensor:
    """[sentences]: n words have n to the power n - 2 trees."""
    n = lengths.double()
    return (n - 2) * n.log2()


def with_uniform(log_probabilities: Tensor, uniform_bits: Tensor) -> Tensor:
    """The bits of each target, [scales + 1, targets]. The last code is the uniform one itself.

    log_probabilities: [scales, targets]. uniform_bits: [targets].
    """
    uniform = math.log(UNIFORM_SHARE) - uniform_bits / BITS_PER_NAT
    mixed = torch.logaddexp(log_probabilities + math.log1p(-UNIFORM_SHARE), uniform)
    return torch.cat([-BITS_PER_NAT * mixed, uniform_bits.unsqueeze(0)])


def level_log_probabilities(
    predicted: Tensor, gold: Tensor, levels: Tensor, scales: Sequence[float] = LEVEL_SCALES
) -> Tensor:
    """[scales, targets]: log p(gold), where p(y) falls as exp(-|y - predicted| / scale).

    All are [targets]. A target is a whole number from 0 to its `levels` - 1. A higher one, as a
    control may give a word of a short sentence, has no probability.
    """
    last = levels.double() - 1
    centre = predicted.double().clamp(min=0).minimum(last)  # Further out, p no longer changes.
    below, rates = centre.floor(), 1 / centre.new_tensor(scales).unsqueeze(-1)

    def log_series(gap: Tensor, count: Tensor) -> Tensor:
        """The weights on one side of the centre are a geometric series."""
        return -rates * gap + ((-rates * count).expm1() / (-rates).expm1()).log()

    sides = log_series(centre - below, below + 1), log_series(below + 1 - centre, last - below)
    found = -rates * (gold - centre).abs() - torch.logaddexp(*sides)
    return found.masked_fill(gold > last, -torch.inf)


def level_code(predicted: Tensor, gold: Tensor, levels: Tensor) -> Code:
    """The bits of those targets at each scale, and under the uniform code."""
    uniform = levels.double().log2()
    bits = with_uniform(level_log_probabilities(predicted, gold, levels), uniform)
    return Code(bits.sum(-1), uniform.sum())


def class_prior_bits(counts: Tensor) -> Tensor:
    """The bits for targets with these counts, [classes], each sent by the frequencies before it.

    Every class starts at a pseudo-count, and the code is the mixture over `PSEUDO_COUNTS`. The
    product of those running frequencies does not depend on the targets' order.
    """
    start = torch.tensor(PSEUDO_COUNTS, dtype=torch.float64).unsqueeze(-1)
    numerators = ((start + counts).lgamma() - start.lgamma()).sum(-1)
    total = len(counts) * start.squeeze(-1)
    denominators = (total + counts.sum()).lgamma() - total.lgamma()
    bits = BITS_PER_NAT * (denominators - numerators)
    # The first gets half the weight: it is the best for a rare class, where one bit is much.
    return mixture_bits(torch.stack([bits[0], mixture_bits(bits[1:])]))


def level_prior_bits(gold: Tensor, levels: Tensor) -> Tensor:
    """The bits for targets as in `level_log_probabilities`, with one prediction for them all.

    Both are [targets]. The code is the mixture over a grid of locations and scales, so it learns
    both as it goes, and ends near the best that a constant prediction could have done.
    """
    size = int(levels.max())
    kinds, counts = ((levels.long() - 1) * size + gold.long()).unique(return_counts=True)
    last, gold = kinds // size, kinds % size
    uniform = (last + 1).double().log2()
    # Every level is a location, with equal steps between them.
    steps = (size - 1) * math.ceil(PRIOR_LOCATIONS / size)
    locations = torch.linspace(0, size - 1, steps + 1, dtype=torch.float64)
    errors = (torch.arange(size) - locations.unsqueeze(-1)).abs()
    bits = []
    for scale in LEVEL_SCALES:
        log_weights = -errors / scale
        log_probabilities = log_weights[:, gold] - log_weights.logcumsumexp(-1)[:, last]
        bits.append(with_uniform(log_probabilities, uniform) @ counts.double())
    return mixture_bits(torch.cat(bits))


def tree_log_probabilities(
    distances: Tensor, edges: Tensor, real: Tensor, scales: Sequence[float] = TREE_SCALES
) -> Tensor:
    """[scales, sentences]: log p(tree), where an edge weighs exp(-distance / scale).

    distances: [sentences, n, n]. edges: the same, boolean and symmetric. real: [sentences, n].
    """
    n = real.shape[1]
    pairs = real.unsqueeze(-1) & real.unsqueeze(-2) & ~torch.eye(n, device=real.device).bool()
    distances = distances.double().masked_fill(~pairs, torch.inf)
    distances = distances - distances.amin((1, 2), keepdim=True).nan_to_num(posinf=0)
    costs = (distances / distances.new_tensor(scales).view(-1, 1, 1, 1)).clamp(max=MAX_EDGE_NATS)
    weights = (-costs).exp() * pairs
    # A pad hangs from the first word by an edge of weight 1, which changes no tree's weight.
    weights[..., 0, :] += ~real
    weights[..., :, 0] += ~real
    return -(costs * (edges & pairs)).sum((2, 3)) / 2 - log_tree_sum(weights)


def log_tree_sum(weights: Tensor) -> Tensor:
    """[..., n, n] to [...]: the log of the summed weight of all spanning trees.

    This is the log-determinant of the Laplacian's cofactor. Eliminating words one at a time needs
    no subtraction, where an LU factorisation cancels to noise once weights differ by 1e16.
    """
    total = weights.new_zeros(weights.shape[:-2])
    for last in range(weights.shape[-1] - 1, 0, -1):
        links = weights[..., last, :last]
        degree = links.sum(-1, keepdim=True)
        total += degree.squeeze(-1).log()
        weights = weights[..., :last, :last].addcmul(
            (links / degree).unsqueeze(-1), links.unsqueeze(-2)
        )
    return total


class TreeBlock(NamedTuple):
    """The arguments of `tree_log_probabilities`."""

    distances: Tensor
    edges: Tensor
    real: Tensor


class LevelTargets(NamedTuple):
    """The arguments of `level_log_probabilities`."""

    predicted: Tensor
    gold: Tensor
    levels: Tensor

    @classmethod
    def joined(cls, parts: Sequence["LevelTargets"]) -> "LevelTargets":
        return cls(*(torch.cat(column).double().cpu() for column in zip(*parts, strict=True)))


def calibrated_tree_bits(dev: Sequence[TreeBlock], test: Sequence[TreeBlock]) -> float:
    """The summed bits of the test's trees, at the tau that sends dev's in the fewest."""
    unit = float(torch.cat([block.distances[block.edges] for block in dev]).median())
    unit = unit if 0 < unit < math.inf else 1

    def bits(log_tau: float, blocks: Sequence[TreeBlock]) -> float:
        found = [tree_log_probabilities(*block, [unit * math.exp(log_tau)]) for block in blocks]
        lengths = torch.cat([block.real.sum(-1) for block in blocks])
        return float(with_uniform(torch.cat(found, 1), uniform_tree_bits(lengths))[0].sum())

    best = optimize.minimize_scalar(
        bits, bounds=LOG_TAU_RANGE, args=(dev,), options={"xatol": 0.02}
    )
    return bits(best.x, test)


def calibrated_level_bits(dev: LevelTargets, test: LevelTargets) -> float:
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

    def bits(point: np.ndarray, split: LevelTargets) -> float:
        slope, shift, log_scale = point
        predicted = offset + width * (slope * (split.predicted - middle) / spread + shift)
        scale = width * math.exp(np.clip(log_scale, -MAX_LOG_SCALE, MAX_LOG_SCALE))
        found = level_log_probabilities(predicted, split.gold, split.levels, [scale])
        return float(with_uniform(found, split.levels.log2())[0].sum())

    options = {"initial_simplex": np.eye(4, 3) / 2, "xatol": 0.002, "fatol": math.inf}
    best = optimize.minimize(bits, np.zeros(3), (dev,), "Nelder-Mead", options=options)
    return bits(best.x, test)
