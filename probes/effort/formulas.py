"""Scores of effort: pure functions from recorded losses to numbers. See docs/methods.md."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

# Exact, so that rounding cannot move a cut by one.
PORTIONS = tuple(
    Fraction(percent) / 100
    for percent in ("0.1", "0.2", "0.4", "0.8", "1.6", "3.2", "6.25", "12.5", "25", "50", "100")
)


def dibs_steps(planned_steps: int) -> list[int]:
    """The 11 steps after which DIBS takes the test loss."""
    return [math.ceil(portion * planned_steps) for portion in PORTIONS]


def dibs_terms(test_losses: Mapping[int, float], planned_steps: int) -> list[float]:
    """The 11 terms from losses by step. After an early stop the last one reached repeats."""
    reached = [test_losses[step] for step in dibs_steps(planned_steps) if step in test_losses]
    if not reached:
        raise ValueError("Training stopped before 0.1% of the planned steps: lower max_epochs.")
    return reached + reached[-1:] * (len(PORTIONS) - len(reached))


def dibs(test_losses: Mapping[int, float], planned_steps: int) -> float:
    """The direct iteration-based score: the lower, the sooner the probe learned.

    `test_losses` are by step, and `planned_steps` is the length of a fit with no early stop.
    """
    return math.fsum(dibs_terms(test_losses, planned_steps))


def portion_sizes(examples: int) -> dict[int, float]:
    """The size of each nested portion, with the share that it stands for. No cut is empty."""
    sizes = {math.floor(portion * examples): float(portion) for portion in PORTIONS}
    return {size: portion for size, portion in sizes.items() if size}


class OnlineCode(NamedTuple):
    """The online code of Voita and Titov (2020), in bits."""

    block_bits: list[float]
    uniform_block_bits: list[float]
    bits: float
    uniform_bits: float
    compression: float


def online_code(
    uniform_block_bits: Sequence[float], later_block_bits: Sequence[float]
) -> OnlineCode:
    """The online code's `bits`, `uniform_bits` and `compression`, from the bits of its blocks.

    The first block is sent with the uniform code, and each later one with a probe fitted so far. So
    `uniform_block_bits` has every block, and `later_block_bits` all but the first.
    """
    if len(uniform_block_bits) != len(later_block_bits) + 1:
        raise ValueError("Every block but the first needs its bits.")
    block_bits = [uniform_block_bits[0], *later_block_bits]
    bits, uniform_bits = math.fsum(block_bits), math.fsum(uniform_block_bits)
    return OnlineCode(
        block_bits,
        list(uniform_block_bits),
        bits,
        uniform_bits,
        uniform_bits / bits if bits else 1.0,
    )


class Surplus(NamedTuple):
    """How much data a probe needs to bring its loss down to a threshold (Whitney et al. 2020)."""

    description_length: float
    sample_complexity: int
    is_lower_bound: bool
    """Whether the curve ended above the threshold, so that both figures are only lower bounds."""


def surplus(sizes: Sequence[int], losses: Sequence[float], threshold: float) -> Surplus:
    """The area between a loss-data curve and `threshold`, and where the curve first reaches it.

    `sizes` count training targets and begin at 0. Each loss holds until the next size.
    """
    area = math.fsum(
        (stop - start) * max(loss - threshold, 0)
        for (start, stop), loss in zip(pairwise(sizes), losses, strict=False)
    )
    reached = [size for size, loss in zip(sizes, losses, strict=True) if loss <= threshold]
    return Surplus(area, min(reached, default=sizes[-1]), not reached)
