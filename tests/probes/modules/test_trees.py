import math

import pytest
import torch
from synthetic import all_trees

from probes import DepthProbe, DistanceProbe, projection
from probes.codes import (
    UNIFORM_SHARE,
    LevelTargets,
    calibrated_level_bits,
    level_log_probabilities,
    log_tree_sum,
    mixture_bits,
    tree_log_probabilities,
    with_uniform,
)
from probes.networks.trees import spanning_trees, squared_distances


def points(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def adjacency(edges, n):
    matrix = torch.zeros(n, n, dtype=torch.bool)
    for a, b in edges:
        matrix[a, b] = matrix[b, a] = True
    return matrix


def test_distances_from_the_gram_matrix_survive_a_large_offset():
    words = points(2, 7, 5)
    assert torch.allclose(
        squared_distances(words.float() + 1000).double(), torch.cdist(words, words) ** 2, atol=0.01
    )


@pytest.mark.parametrize("n", range(1, 7))
def test_spanning_trees_match_brute_force_and_skip_excluded_words(n):
    distances = squared_distances(points(5, n + 2, 3, seed=n))
    kept = torch.stack([points(n + 2, seed=s).argsort()[:n].sort().values for s in range(5)])
    included = torch.zeros(5, n + 2, dtype=torch.bool).scatter(1, kept, True)
    trees = list(all_trees(n))
    for links, matrix, words in zip(
        spanning_trees(distances, included), distances, kept.tolist(), strict=True
    ):
        best = min(trees, key=lambda tree: sum(matrix[words[a], words[b]] for a, b in tree))
        found = {frozenset((a, b)) for a, b in enumerate(links.tolist()) if b >= 0}
        assert found == {frozenset((words[a], words[b])) for a, b in best}


def test_zero_distances_are_edges_too():
    links = spanning_trees(torch.zeros(1, 6, 6), torch.ones(1, 6, dtype=torch.bool))
    assert (links >= 0).sum() == 5


@pytest.mark.parametrize("spread", [0.5, 30])
@pytest.mark.parametrize("n", range(1, 7))
def test_the_probabilities_of_all_trees_sum_to_one_at_every_scale(n, spread):
    edges = torch.stack([adjacency(tree, n + 1) for tree in all_trees(n)])
    distances = squared_distances(spread * points(1, n + 1, 3)).expand(len(edges), -1, -1)
    real = (torch.arange(n + 1) < n).expand(len(edges), -1)
    log_probabilities = tree_log_probabilities(distances, edges, real)
    uniform = torch.full((len(edges),), (n - 2) * math.log2(n), dtype=torch.float64)
    totals = (2 ** -with_uniform(log_probabilities, uniform)).sum(1)
    assert totals.tolist() == pytest.approx([1] * len(totals))
    assert n < 3 or log_probabilities.std(1).min() > 0  # It is not merely uniform.


def test_the_sum_over_trees_is_the_laplacians_cofactor():
    weights = (-squared_distances(points(12, 3))).exp() * (1 - torch.eye(12))
    laplacian = weights.sum(0).diag() - weights
    assert float(log_tree_sum(weights)) == pytest.approx(float(laplacian[1:, 1:].logdet()))


def test_a_trees_probability_has_a_gradient_and_the_same_value_with_it():
    edges, real = adjacency(next(iter(all_trees(4))), 5)[None], (torch.arange(5) < 4)[None]

    def log_probabilities(coordinates):
        return tree_log_probabilities(squared_distances(coordinates), edges, real, [0.5, 3])

    plain, tracked = points(1, 5, 3), points(1, 5, 3).requires_grad_()
    torch.testing.assert_close(log_probabilities(tracked), log_probabilities(plain))
    assert torch.autograd.gradcheck(log_probabilities, tracked)


def test_the_probabilities_of_all_levels_sum_to_one_and_peak_at_the_prediction():
    levels = torch.full((7,), 7)
    probabilities = level_log_probabilities(torch.full((7,), 2.2), torch.arange(7), levels).exp()
    assert probabilities.sum(1).tolist() == pytest.approx([1] * len(probabilities))
    assert set(probabilities.argmax(1).tolist()) == {2}


@pytest.mark.parametrize("predicted", [-9.0, 0.0, 1.3, 2.0, 40.0])
def test_a_level_has_its_share_of_the_weights_and_one_past_the_last_has_none(predicted):
    gold, levels = torch.arange(5), torch.full((5,), 3)
    found = level_log_probabilities(torch.full((5,), predicted), gold, levels, [2]).exp()[0]
    expected = (-(gold[:3] - predicted).abs() / 2).softmax(0)
    assert found.tolist() == pytest.approx([*expected.tolist(), 0, 0], rel=1e-5)


@pytest.mark.parametrize("noise", [1e-5, 0.01])
def test_calibration_finds_the_scale_where_most_targets_are_equal(noise):
    gold, levels = 5.0 * (torch.arange(300) % 10 == 0).double(), torch.full((300,), 16.0)
    split = LevelTargets(7 * (gold + noise * points(300)) - 3, gold, levels)
    least = -300 * math.log2(1 - UNIFORM_SHARE + UNIFORM_SHARE / 16)
    assert calibrated_level_bits(split, split) == pytest.approx(least, rel=0.01)


def test_a_mixture_costs_what_sending_the_targets_one_by_one_does():
    probabilities = points(3, 20).sigmoid()
    belief, bits = torch.ones(3, dtype=torch.float64) / 3, 0
    for target in probabilities.T:
        bits -= math.log2(belief @ target)
        belief = belief * target / (belief @ target)
    assert float(mixture_bits(-probabilities.log2().sum(1))) == pytest.approx(bits)


def test_structural_losses_match_the_textbook_formulas():
    lengths, features = [4, 2, 3], points(1, 9, 6)
    golds = [points(n, n, seed=n).abs() for n in lengths]
    blocks = [golds[0][None], torch.zeros(2, 3, 3, dtype=torch.float64)]
    blocks[1][0, :2, :2], blocks[1][1] = golds[1], golds[2]
    depths = points(1, 9).abs()
    batch = {"features": features, "labels": depths, "distances": blocks}
    batch |= {"lengths": torch.tensor(lengths), "ids": torch.arange(3)}
    network = projection(6, 4).double()
    sentences = network(features[0]).detach().split(lengths)
    distance = sum(
        ((s[:, None] - s[None]).square().sum(-1) - gold).abs().sum() / len(s) ** 2
        for s, gold in zip(sentences, golds, strict=True)
    )
    depth = sum(
        (s.square().sum(-1) - gold).abs().sum() / len(s)
        for s, gold in zip(sentences, depths[0].split(lengths), strict=True)
    )
    for probe, total in ((DistanceProbe, distance), (DepthProbe, depth)):
        mean = probe(network).double().batch_losses(batch, [0]).mean
        assert mean.item() == pytest.approx(total.item() / 3)
