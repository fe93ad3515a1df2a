"""Batches under a token budget."""

from itertools import combinations

import numpy as np
import pytest
import torch

from backbones.batching import length_bands, map_batches
from lightprobe_core.errors import UserError


def test_batches_are_full_within_the_budget_and_longest_first():
    batches = list(map_batches(list, [3, 10, 4, 25, 9, 3, 0, 4], max_tokens=20))
    assert batches == [[3], [1, 4], [2, 7, 0, 5, 6]]


@pytest.mark.parametrize("seed", range(5))
def test_no_other_bands_cost_less_in_padding_and_passes(seed):
    lengths = np.random.default_rng(seed).choice([1, 2, 5, 9, 10, 30, 33, 90], 40)

    def cost(tops):
        return sum(min(top for top in tops if top >= n) for n in lengths) + 64 * len(tops)

    *shorter, longest = np.unique(lengths)
    every = (tops for size in range(8) for tops in combinations(shorter, size))
    bands = length_bands(lengths, max_tokens=2048)
    assert (bands >= lengths).all()
    assert bands.sum() + 64 * len(set(bands)) == min(cost([*tops, longest]) for tops in every)


def test_nothing_to_batch_gives_no_batch():
    assert list(map_batches(list, [], max_tokens=20)) == []
    assert not len(length_bands(np.zeros(0, np.int64), 20))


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
