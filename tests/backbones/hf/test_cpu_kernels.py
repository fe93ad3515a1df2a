"""The faster kernels, against the modules that they stand in for."""

import pytest
import torch
from transformers.activations import NewGELUActivation

from backbones.hf.cpu_kernels import use_fast_cpu_kernels


@pytest.mark.parametrize("shape", [(3, 700, 100), (2, 0, 4)])
def test_gelu_is_that_of_transformers(shape):
    inputs = 4 * torch.randn(shape, generator=torch.Generator().manual_seed(0)).mT
    inputs[:, :2, :1] = torch.tensor([[-1e30], [1e30]])
    use_fast_cpu_kernels(fast := NewGELUActivation())
    expected = NewGELUActivation()(inputs.double()).float()
    torch.testing.assert_close(fast(inputs), expected, atol=1e-6, rtol=1e-6)
