"""Batches of similar length under a token budget."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from backbones.devices import free_bytes
from backbones.ranges import Integers
from lightprobe_core.errors import UserError

Result = TypeVar("Result")

PASS_COST = 1 / 32
"""Of one more pass, however small, as a share of a full batch: it reads all the weights again."""
DEFAULT_TOKENS = 2048
"""In a batch, where no GPU's memory decides."""
BATCH_SHARE = 0.5
"""Of a GPU's free memory."""
MAX_BATCH_NUMBERS = 2**25
"""In one layer's states: 8,192 tokens of an 8B model, which are enough to keep a GPU busy."""
WORKING_STATES = 32
"""What a block holds while it runs, in states of one layer. Most of it is the MLP's."""
MEMORY_ADVICE = "Try backbone.dtype=bfloat16, backbone.device_map=auto or trainer.accelerator=cpu."
WINDOW_ADVICE = "Set backbone.window to fewer tokens, and a longer text is read in windows."


def batch_tokens(devices: Iterable[torch.device], width: int, layers: int) -> int:
    """How many tokens to run at once, keeping so many layers, on a model's devices."""
    if not (gpus := {device for device in devices if device.type == "cuda"}):
        return DEFAULT_TOKENS
    # A layer is held as computed, in float32, as pooled, and while the last batch is copied.
    token_bytes = 4 * width * (4 * layers + WORKING_STATES)
    fitting = int(BATCH_SHARE * min(map(free_bytes, gpus)) / token_bytes)
    return max(min(fitting, MAX_BATCH_NUMBERS // width), 1)


def length_bands(lengths: Integers, max_tokens: int) -> Integers:
    """[items]: the longest length in each item's band, within which items may share a batch.

    The bands are those that cost least in padding and passes together.
    """
    sizes, places, counts = np.unique(lengths, return_inverse=True, return_counts=True)
    before = np.append(0, counts.cumsum())
    # For the n shortest sizes: their least cost, and where the last of their bands then starts.
    costs, starts = np.zeros(len(before)), np.zeros(len(before), np.int64)
    for stop, size in enumerate(sizes.tolist(), start=1):
        totals = costs[:stop] + (before[stop] - before[:stop]) * size + PASS_COST * max_tokens
        starts[stop], costs[stop] = totals.argmin(), totals.min()
    longest, stop = np.empty_like(sizes), len(sizes)
    while stop:
        longest[starts[stop] : stop], stop = sizes[stop - 1], int(starts[stop])
    return longest[places]


def map_batches(
    run: Callable[[list[int]], Result],
    lengths: Sequence[int],
    max_tokens: int,
    item: str | None = None,
) -> Iterator[Result]:
    """Call `run` on batches of indices into `lengths`, longest first.

    A padded batch holds at most `max_tokens` tokens, or one item. When memory runs out,
    the budget is halved and the batch is tried again. `item` names one in a message, where
    `lengths` do not count tokens.
    """
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    start = 0
    while start < len(order):
        longest = max(lengths[order[start]], 1)
        batch = order[start : start + max(max_tokens // longest, 1)]
        try:
            result = run(batch)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            if len(batch) == 1:
                raise UserError(_too_little_memory(error, item, longest)) from error
            max_tokens = len(batch) * longest // 2
            continue
        yield result
        start += len(batch)


def is_out_of_memory(error: BaseException) -> bool:
    """torch has a type for it on a GPU. On a CPU, only its allocator's message tells."""
    is_typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_typed or "DefaultCPUAllocator" in str(error)


def _too_little_memory(error: BaseException, item: str | None, tokens: int) -> str:
    is_gpu = isinstance(error, torch.OutOfMemoryError)
    sentences = [
        f"{'The GPU' if is_gpu else 'This machine'} has too little memory for one "
        f"{item or f'text of {tokens} tokens'}."
    ]
    if item is None:
        sentences.append(WINDOW_ADVICE)
    if is_gpu:
        sentences.append(MEMORY_ADVICE)
    return " ".join(sentences)


def map_bands(
    run: Callable[[Integers], Result], lengths: Integers, bands: Integers, max_tokens: int
) -> Iterator[Result]:
    """As `map_batches`, but only items of one band share a batch. The highest band is first."""

    def map_band(items: Integers) -> Iterator[Result]:
        return map_batches(lambda batch: run(items[batch]), lengths[items].tolist(), max_tokens)

    for band in np.unique(bands)[::-1]:
        yield from map_band(np.flatnonzero(bands == band))


def pad_ids(
    sequences: Sequence[Sequence[int] | Integers],
    device: torch.device,
    side: Literal["left", "right"] = "right",
) -> tuple[Tensor, Tensor]:
    """Ids padded with 0, and a mask that is 0 at the pads, both [sequences, tokens]."""
    rows = [torch.as_tensor(ids, dtype=torch.long) for ids in sequences]
    padded = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side=side).to(device)
    return padded.clamp(min=0), (padded >= 0).long()
