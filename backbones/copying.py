"""Copies to and from a GPU that do not keep it waiting."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from backbones.base import Encoded


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """An ordinary copy would make the caller wait for all that the GPU has yet to compute."""
    tensor = torch.from_numpy(values)
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def in_main_memory(batches: Iterator[Encoded]) -> Iterator[Encoded]:
    """The same batches on the CPU. A GPU runs the next while one is copied and handed over."""
    under_way: list[_Copy] = []
    for batch in batches:
        under_way.append(_Copy(batch))
        while under_way and (len(under_way) > 1 or not under_way[0].streams):
            yield under_way.pop(0).finished()
    for copy in under_way:
        yield copy.finished()


class _Copy:
    """It runs on a stream of its own on each GPU, beside that on which the model runs."""

    def __init__(self, batch: Encoded) -> None:
        # Until the copy ends, the GPU must not give this memory to the next batch.
        self.source = batch
        self.vectors = dict(batch.vectors)
        self.streams: dict[torch.device, torch.cuda.Stream] = {}
        if not torch.cuda.is_initialized():
            return
        for layer, vectors in batch.vectors.items():
            if not vectors.is_cuda:
                continue
            if (gpu := vectors.device) not in self.streams:
                self.streams[gpu] = torch.cuda.Stream(gpu)
                self.streams[gpu].wait_stream(torch.cuda.current_stream(gpu))
            with torch.cuda.stream(self.streams[gpu]):
                self.vectors[layer] = vectors.to("cpu", non_blocking=True)

    def finished(self) -> Encoded:
        for stream in self.streams.values():
            stream.synchronize()
        return replace(self.source, vectors={n: part.cpu() for n, part in self.vectors.items()})
