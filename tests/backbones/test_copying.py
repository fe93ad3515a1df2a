"""Vectors leave a GPU while it runs the next batch."""

from contextlib import nullcontext

import pytest
import torch

from backbones.base import Encoded
from backbones.copying import in_main_memory


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_every_batch_arrives_whole_and_in_order(device):
    def batches():
        for number in range(4):
            ones = torch.ones(512, 512, device=device)
            yield Encoded([number], {0: ones @ ones * number, 3: ones + number})

    found = [
        (batch.indices, *(part.numpy().mean() for part in batch.vectors.values()))
        for batch in in_main_memory(batches())
    ]
    assert found == [([number], 512 * number, 1 + number) for number in range(4)]


def test_a_copy_follows_its_batch_and_is_awaited_once_the_next_has_started(monkeypatch):
    events = []

    class OnGpu:
        is_cuda, device = True, torch.device("cuda", 0)

        def to(self, device, non_blocking):
            events.append("copy")
            return torch.zeros(1, 1)

    class Stream:
        def __init__(self, device):
            pass

        def wait_stream(self, other):
            events.append(f"after {other}")

        def synchronize(self):
            events.append("wait")

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: "model")

    def batches():
        for number in range(2):
            events.append(f"run {number}")
            yield Encoded([number], {0: OnGpu()})

    events.extend(f"use {batch.indices[0]}" for batch in in_main_memory(batches()))
    started = ["run 0", "after model", "copy", "run 1", "after model", "copy"]
    assert events == [*started, "wait", "use 0", "wait", "use 1"]
