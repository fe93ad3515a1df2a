"""Scores of effort: pure functions from recorded losses to numbers. See docs/methods.md."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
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
    """The 11 terms of DIBS from losses by step. After an early stop the last one reached repeats."""
    reached = [test_losses[step] for step in dibs_steps(planned_steps) if step in test_losses]
    if not reached:
        raise ValueError("Training stopped before 0.1% of the planned steps: lower max_epochs.")
    return reached + reached[-1:] * (len(PORTIONS) - len(reached))


def dibs(test_losses: Mapping[int, float], planned_steps: int) -> float:
    """The direct iteration-based score: the lower, the sooner the probe learned."""
    return math.fsum(dibs_terms(test_losses, planned_steps))


def portion_sizes(examples: int) -> dict[int, float]:
    """The size of each nested portion, with the share that it stands for. No cut is empty."""
    sizes = {math.floor(portion * examples): float(portion) for portion in PORTIONS}
    return {size: portion for size, portion in sizes.items() if size}


class OnlineCode(NamedTuple):
    """The online code of Voita and Titov (2020), in bits."""

    block_bits: list[float]
    bits: float
    uniform_bits: float
    compression: float


def online_code(
    block_targets: Sequence[int], later_block_bits: Sequence[float], classes: int
) -> OnlineCode:
    """Send the first block with the uniform code, and each later one with a probe fitted so far."""
    if len(block_targets) != len(later_block_bits) + 1:
        raise ValueError("Every block but the first needs its bits.")
    block_bits = [block_targets[0] * math.log2(classes), *later_block_bits]
    bits, uniform_bits = math.fsum(block_bits), sum(block_targets) * math.log2(classes)
    return OnlineCode(block_bits, bits, uniform_bits, uniform_bits / bits)
