"""Timing one piece of work, and stating ratios of such times."""

import gc
import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import TypeVar

import torch

Answer = TypeVar("Answer")


def timed(work: Callable[[], Answer]) -> tuple[float, Answer]:
    gc.collect()
    started = time.perf_counter()
    answer = work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started, answer


def speed_up(ratios: Sequence[float], places: int = 1) -> str:
    """The median of the turns, and their range."""
    return f"{median(ratios):.{places}f}x ({min(ratios):.{places}f} to {max(ratios):.{places}f})"
