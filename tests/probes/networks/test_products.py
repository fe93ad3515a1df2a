from copy import deepcopy

import pytest
import torch

from probes import feed_forward
from probes.networks import products
from probes.networks.products import can_stack

pytestmark = pytest.mark.skipif(
    not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="torch was built without oneDNN"
)


@pytest.fixture(autouse=True)
def onednn_at_any_size(monkeypatch):
    monkeypatch.setattr(products, "PREFERS_ONEDNN", True)
    monkeypatch.setattr(products, "MIN_ONEDNN_SIZE", 1)
    torch.manual_seed(0)


@pytest.mark.parametrize("words", [0, 1, 37])
@pytest.mark.parametrize("outputs", [1, 5])
def test_a_network_has_the_outputs_and_gradients_of_plain_torch(words, outputs):
    ours = feed_forward([12, 9, outputs], bottleneck=4)
    plain, inputs = deepcopy(ours).double(), torch.randn(words, 12)
    with torch.profiler.profile() as profile:
        found = products.run_network(ours, inputs)
    assert any("mkldnn" in event.name for event in profile.events()) == bool(words)
    expected = plain(inputs.double())
    (found.sin().sum() + expected.sin().sum()).backward()
    torch.testing.assert_close(found, expected.float())
    for parameter, other in zip(ours.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(parameter.grad, other.grad.float())


@pytest.mark.parametrize("loss", [torch.sum, torch.norm])
def test_a_batched_product_has_the_gradients_of_plain_torch(loss):
    sides = [torch.randn(3, rows, 8, requires_grad=True) for rows in (5, 7)]
    found, expected = products.batched_product(*sides), torch.einsum("gmd,gnd->gmn", *sides)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss(output), sides) for output in (found, expected))
    )


def test_a_layer_with_hooks_is_really_called():
    network, inputs = feed_forward([12, 5]), torch.randn(7, 12)
    assert can_stack([network, deepcopy(network)])
    network[0].register_forward_hook(lambda layer, inputs, outputs: -outputs)
    torch.testing.assert_close(products.run_network(network, inputs), network(inputs))
    assert not can_stack([feed_forward([12, 5]), network])
