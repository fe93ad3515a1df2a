"""Batches under a token budget."""

import pytest
import torch

from backbones.batching import map_batches
from lightprobe_core.errors import UserError


def test_batches_are_full_within_the_budget_and_longest_first():
    batches = list(map_batches(list, [3, 10, 4, 25, 9, 3, 0, 4], max_tokens=20))
    assert batches == [[3], [1, 4], [2, 7, 0, 5, 6]]


def test_nothing_to_batch_gives_no_batch():
    assert list(map_batches(list, [], max_tokens=20)) == []


def test_running_out_of_memory_halves_the_budget_for_good():
    tried = []

    def run(batch):
        tried.append(len(batch))
        if len(batch) > 2:
            raise torch.OutOfMemoryError
        return batch

    assert list(map_batches(run, [5] * 8, max_tokens=1000)) == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert tried == [8, 4, 2, 2, 2, 2]


def test_running_out_of_memory_on_one_text_names_the_keys_to_change():
    def run(batch):
        raise torch.OutOfMemoryError

    with pytest.raises(UserError, match=r"one text of 7 tokens.*backbone\.dtype"):
        list(map_batches(run, [7, 7, 3], max_tokens=100))
