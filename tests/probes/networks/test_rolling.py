import pytest
import torch
from torch import nn

from probes import feed_forward
from probes.networks.layers import by_token, linear_weights, run_on_bags
from probes.networks.rolling import RollingAttention
from probes.networks.running import advance

SIZES = [1, 3, 4, 5, 23, 2]


def network_and_texts(outputs, window=4):
    generator = torch.Generator().manual_seed(outputs)
    network = RollingAttention(6, feed_forward([6, outputs]), window).requires_grad_(False)
    network.query.weight.normal_(generator=generator)
    return network, torch.randn(sum(SIZES), 6, generator=generator)


def by_the_formula(network, text):
    weights, scores = (text @ network.query.weight.T).exp(), network.scorer(text)
    parts = [slice(n, n + network.window) for n in range(max(len(text) - network.window, 0) + 1)]
    windows = torch.stack([(weights[p] * scores[p]).sum(0) / weights[p].sum() for p in parts])
    if windows.shape[1] == 2:
        return max(windows, key=lambda window: window[1] - window[0])
    return windows.amax(0)


@pytest.mark.parametrize("outputs", [1, 2, 3])
def test_a_batch_scores_each_text_by_its_strongest_window(outputs):
    network, vectors = network_and_texts(outputs)
    expected = torch.stack([by_the_formula(network, text) for text in vectors.split(SIZES)])
    found = run_on_bags(nn.Sequential(network, nn.Identity()), vectors, torch.tensor(SIZES))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("outputs", [1, 2, 3])
@pytest.mark.parametrize("window", [1, 4])
@pytest.mark.parametrize("step", [1, 3, 7, 100])
def test_the_score_so_far_is_that_of_the_text_so_far(outputs, window, step):
    network, text = network_and_texts(outputs, window)
    state, found = (), []
    for tokens in text.split(step):
        so_far, state = advance(network.running, tokens[None], [len(tokens)], state)
        found.append(so_far[0])
        assert state[0].shape == (1, window)
    expected = [by_the_formula(network, text[: n + 1]) for n in range(len(text))]
    torch.testing.assert_close(torch.cat(found), torch.stack(expected))


def test_the_tokens_shares_add_up_to_the_score():
    network, vectors = network_and_texts(2)
    weights, outputs = by_token(network, vectors, torch.tensor(SIZES))
    sums = [part.sum(0) for part in (weights[:, None] * outputs).split(SIZES)]
    torch.testing.assert_close(torch.stack(sums), network(vectors, torch.tensor(SIZES)))
    assert [int(part.count_nonzero()) for part in weights.split(SIZES)] == [1, 3, 4, 4, 4, 2]
    torch.testing.assert_close(linear_weights(network).float(), network.scorer[0].weight)
