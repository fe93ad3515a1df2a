import pytest
import torch
from torch import nn

from probes import AttentionPooling, feed_forward
from probes.networks.layers import by_token, linear_weights, run_on_bags, token_scores

SIZES = torch.tensor([3, 1, 6])


@pytest.fixture
def vectors():
    return torch.randn(10, 4, generator=torch.Generator().manual_seed(0)).sub(3).mul(40)


def test_it_starts_as_the_mean(vectors):
    means = torch.stack([text.mean(0) for text in vectors.split(SIZES.tolist())])
    torch.testing.assert_close(AttentionPooling(4)(vectors, SIZES), means)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("scale", [0.02, 50])
def test_outputs_and_gradients_are_those_of_each_text_alone(vectors, scale, device):
    network = nn.Sequential(AttentionPooling(4), *feed_forward([4, 2])).to(device)
    query, vectors, sizes = network[0].query.weight, vectors.to(device), SIZES.to(device)
    query.data = torch.tensor([[1.0, -2, 0.5, 0]], device=device) * scale
    parts = vectors.split(SIZES.tolist())
    expected = torch.stack([(text @ query[0]).softmax(0) @ network[1](text) for text in parts])
    found = run_on_bags(nn.Sequential(network, nn.Identity()), vectors, sizes)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)
    gradients = [torch.autograd.grad(output.sum(), query)[0] for output in (found, expected)]
    torch.testing.assert_close(*gradients, atol=0.05, rtol=1e-3)
    weights, outputs = by_token(network, vectors, sizes)
    shares = (weights * token_scores(outputs, 0)).split(SIZES.tolist())
    odds = torch.stack([text.sum() for text in shares])
    torch.testing.assert_close(odds, expected[:, 1] - expected[:, 0], atol=1e-3, rtol=1e-4)


def test_only_a_network_without_a_nonlinearity_has_one_matrix(vectors):
    network = feed_forward([4, 2], bottleneck=3, dropout=0.5).eval()
    found = vectors @ linear_weights(network).float().T + network(torch.zeros(4))
    torch.testing.assert_close(found, network(vectors), atol=1e-4, rtol=1e-4)
    assert linear_weights(feed_forward([4, 3, 2])) is None
