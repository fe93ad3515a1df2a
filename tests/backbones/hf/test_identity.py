"""Weights are the same through any rounding that loading does, and through no training."""

import json
from itertools import product

import pytest
import torch

from backbones.hf.identity import describe_tensors, identity_differences, same_weights

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def weights(seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = [(64,), (900, 64), (64, 700), (4, 64, 128)]
    return [0.02 * torch.randn(shape, generator=generator) for shape in shapes]


def described(tensors, dtype=torch.float32):
    return json.loads(json.dumps(describe_tensors(tensor.to(dtype) for tensor in tensors)))


@pytest.mark.parametrize(("saved", "trained", "used"), list(product(DTYPES, repeat=3)))
def test_dtypes_make_no_difference(saved, trained, used):
    first, other = ([tensor.to(saved) for tensor in weights(seed)] for seed in (0, 1))
    assert same_weights(described(first, trained), described(first, used))
    assert not same_weights(described(first, trained), described(other, used))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("tensor", "place"),
    [(0, 17), (1, 899), (1, (..., 63)), (2, 5), (2, (..., 699)), (3, (3, 60))],
)
def test_one_changed_row_or_column_shows(dtype, tensor, place):
    changed = weights()
    changed[tensor][place] += 1e-7 if dtype == torch.float32 else 1e-3
    assert not same_weights(described(weights(), dtype), described(changed, dtype))


def test_a_step_smaller_than_the_checkpoints_rounding_shows_in_float32():
    saved = [tensor.bfloat16().float() for tensor in weights()]
    tuned = [tensor * (1 + 1e-5) for tensor in saved]
    assert not same_weights(described(saved), described(tuned))


def test_a_huge_matrix_is_sampled_and_never_copied():
    huge = torch.ones(1, 1).expand(200_000, 200_000)  # A copy would take 160 GB.
    assert not same_weights(describe_tensors([huge]), describe_tensors([huge[1:]]))


def test_states_are_compared_only_in_one_dtype():
    stored = {"weights": described(weights()), "trial": [2.1]}
    assert identity_differences(stored, stored | {"trial": [1.7]}) == ["trial"]
    halved = {"weights": described(weights(), torch.bfloat16), "trial": [1.0]}
    assert identity_differences(stored, halved) == []
