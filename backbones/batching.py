"""Batches of similar length under a token budget."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch

from backbones.ranges import Integers
from lightprobe.core.errors import UserError

Result = TypeVar("Result")

BAND_RATIO = 1.25
"""Items share a batch only if their lengths are within this ratio, which bounds the padding."""


def length_bands(lengths: Integers) -> Integers:
    """[items]: a number that is the same for the lengths that may share a batch."""
    return np.floor(np.log1p(lengths) / np.log(BAND_RATIO)).astype(np.int64)


def map_batches(
    run: Callable[[list[int]], Result], lengths: Sequence[int], max_tokens: int
) -> Iterator[Result]:
    """Call `run` on batches of indices into `lengths`, longest first.

    A padded batch holds at most `max_tokens` tokens, or one item. When the GPU runs out of memory,
    the budget is halved and the batch is tried again.
    """
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    start = 0
    while start < len(order):
        longest = max(lengths[order[start]], 1)
        batch = order[start : start + max(max_tokens // longest, 1)]
        try:
            result = run(batch)
        except torch.OutOfMemoryError as error:
            if len(batch) == 1:
                raise UserError(
                    f"The GPU has too little memory for one text of {longest} tokens. Try "
                    "backbone.dtype=bfloat16, backbone.device_map=auto or trainer.accelerator=cpu."
                ) from error
            max_tokens = len(batch) * longest // 2
            continue
        yield result
        start += len(batch)
