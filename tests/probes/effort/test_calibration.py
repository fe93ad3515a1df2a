"""The codes behind `dibs_bits`, against sums over every tree and every level."""

import math

import numpy as np
import pytest
import torch
from scipy import optimize, special
from synthetic import all_trees

from probes.codes import (
    LEVEL_SCALES,
    LevelTargets,
    TreeBlock,
    calibrated_level_bits,
    calibrated_tree_bits,
    level_log_probabilities,
)

WORDS, LEVELS = 5, 12
TREES = torch.zeros(WORDS ** (WORDS - 2), WORDS, WORDS, dtype=torch.bool)
for tree, edges in zip(TREES, all_trees(WORDS), strict=True):
    for a, b in edges:
        tree[a, b] = tree[b, a] = True


def sentences(seed, signal, count=60):
    generator = torch.Generator().manual_seed(seed)
    gold = TREES[torch.randint(len(TREES), (count,), generator=generator)]
    noise = torch.rand(count, WORDS, WORDS, generator=generator).double()
    return TreeBlock(3 + noise + noise.mT - signal * gold, gold, torch.ones(count, WORDS).bool())


def bits_of_trees(block, tau):
    costs = (block.distances[:, None] * TREES).sum((2, 3)).numpy() / 2 / tau
    gold = (block.distances * block.edges).sum((1, 2)).numpy() / 2 / tau
    chances = np.exp(-gold - special.logsumexp(-costs, 1))
    return -np.log2(0.99 * chances + 0.01 / len(TREES)).sum()


def test_trees_cost_what_a_sum_over_all_trees_gives_at_devs_best_tau():
    dev, test = sentences(0, signal=0.5), sentences(1, signal=0.9)
    best = min(np.geomspace(0.05, 5, 400), key=lambda tau: bits_of_trees(dev, tau))
    found = calibrated_tree_bits([dev], [test])
    assert found == pytest.approx(bits_of_trees(test, best), rel=0.01)
    # Calibrated on the test itself, it would be clearly lower.
    assert calibrated_tree_bits([test], [test]) < 0.9 * found


@pytest.mark.parametrize("stretch", [1e-6, 1e6])
def test_stretched_distances_cost_the_same(stretch):
    splits = [sentences(seed, signal=0.7) for seed in (0, 1)]
    stretched = [[split._replace(distances=split.distances * stretch)] for split in splits]
    wanted = calibrated_tree_bits(*([split] for split in splits))
    assert calibrated_tree_bits(*stretched) == pytest.approx(wanted)
    assert wanted < 0.6 * 60 * math.log2(len(TREES))


@pytest.mark.parametrize("signal", [0, -1])
def test_useless_or_misleading_distances_cost_the_uniform_code(signal):
    found = calibrated_tree_bits([sentences(0, signal, 400)], [sentences(1, signal)])
    assert found == pytest.approx(60 * math.log2(len(TREES)), rel=0.005)


def log_chances(centres, scale):
    return special.log_softmax(-np.abs(np.arange(LEVELS) - centres[:, None]) / scale, 1)


def integers(seed, slope=2.5, count=400):
    random = np.random.default_rng(seed)
    predicted = random.normal(size=count)
    gold = [random.choice(LEVELS, p=p) for p in np.exp(log_chances(5 + slope * predicted, 0.8))]
    return LevelTargets(
        *(torch.tensor(values).double() for values in (predicted, gold, [LEVELS] * count))
    )


def bits_of_integers(point, split):
    slope, offset, log_scale = point
    every = log_chances(offset + slope * split.predicted.numpy(), np.exp(log_scale))
    chances = np.exp(every[np.arange(len(every)), split.gold.long()])
    return -np.log2(0.99 * chances + 0.01 / LEVELS).sum()


@pytest.mark.parametrize(("stretch", "shift"), [(1, 0), (1e5, 3e5), (-1e-4, 7)])
def test_integers_cost_what_devs_best_line_gives_on_any_scale(stretch, shift):
    dev, test = integers(0), integers(1)
    best = optimize.minimize(bits_of_integers, [2.5, 5, math.log(0.8)], (dev,), "Powell").x
    moved = (split._replace(predicted=split.predicted * stretch + shift) for split in (dev, test))
    found = calibrated_level_bits(*moved)
    assert found == pytest.approx(bits_of_integers(best, test), rel=0.005)
    blank = (split._replace(predicted=0 * split.predicted) for split in (dev, test))
    assert calibrated_level_bits(*blank) > 1.3 * found


def test_the_closed_form_of_a_levels_chance_is_the_softmax_also_outside_the_range():
    centres = np.array([-40, -0.3, 0, 2.2, 7, LEVELS - 1, LEVELS - 0.6, 90])
    for gold in (0, 4, LEVELS - 1):
        columns = [torch.full((len(centres),), value) for value in (gold, LEVELS)]
        wanted = [log_chances(centres, scale)[:, gold] for scale in LEVEL_SCALES]
        found = level_log_probabilities(torch.tensor(centres), *columns)
        np.testing.assert_allclose(found, wanted, atol=1e-9)
