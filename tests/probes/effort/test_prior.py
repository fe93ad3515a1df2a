import itertools
import math

import numpy as np
import pytest
import torch
from synthetic import all_trees, blobs, trainer
from torch import nn

from datamodules import TensorDataModule
from probes import (
    BinaryProbe,
    ClassifierProbe,
    DepthProbe,
    DistanceProbe,
    Levels,
    Member,
    RegressionProbe,
    feed_forward,
    fit_portions,
    online_code_of,
)
from probes.codes import PSEUDO_COUNTS, class_prior_bits
from probes.effort.portions import prior_bits


@pytest.mark.parametrize(
    ("probe", "choices", "lengths"),
    [
        (ClassifierProbe(nn.Identity()), [range(3), [-1], range(3), range(3)], [4]),
        (BinaryProbe(nn.Identity()), [range(2), [-1], range(2), range(2)], [4]),
        (RegressionProbe(nn.Identity(), Levels(5, 0.5, 3)), [[5, 5.5, 6]] * 2, [1, 1]),
        (DepthProbe(nn.Identity()), [range(2), range(2), range(1)], [2, 1]),
    ],
)
def test_a_prior_is_a_true_code_as_all_messages_add_up_to_one(probe, choices, lengths):
    messages = map(torch.tensor, itertools.product(*choices))
    total = sum(2 ** -float(probe.prior(labels, torch.tensor(lengths), 3)) for labels in messages)
    assert total == pytest.approx(1, abs=1e-9)


def test_the_prior_for_distances_counts_trees():
    bits = DistanceProbe(nn.Identity()).prior(torch.zeros(10), torch.tensor([1, 4, 5]), 3)
    assert 2 ** float(bits) == pytest.approx(len([*all_trees(4)]) * len([*all_trees(5)]))


def test_the_class_prior_equals_sending_labels_one_by_one():
    counts, chances = np.zeros(4), np.ones(len(PSEUDO_COUNTS))
    for label in np.random.default_rng(0).choice(4, 40, p=[0.8, 0.15, 0.05, 0]):
        chances *= [(counts[label] + a) / (counts.sum() + 4 * a) for a in PSEUDO_COUNTS]
        counts[label] += 1
    bits = class_prior_bits(torch.from_numpy(counts))
    assert float(bits) == pytest.approx(-math.log2((chances[0] + chances[1:].mean()) / 2))


def test_each_member_gets_the_prior_of_its_own_labels_and_some_probes_have_none():
    data = blobs(0, count=40, controls=["shuffle"])
    data.setup()
    data.splits["train"].labels[1, 20:] = -1
    bank = ClassifierProbe([Member(feed_forward([8, 4]), labels=labels) for labels in (1, 0, 1)])
    without_levels = RegressionProbe(feed_forward([8, 1]))
    bank.trainer = without_levels.trainer = trainer()
    assert prior_bits(bank, data) == pytest.approx([40, 80, 40], abs=3)
    assert prior_bits(without_levels, data) is None


@pytest.mark.parametrize("kind", [int, float])
def test_skew_alone_compresses_over_the_uniform_code_but_not_over_the_prior(kind):
    random, vectors, labels = np.random.default_rng(0), {}, {}
    for split in ("train", "dev", "test"):
        labels[split] = (random.random(900) < 0.05).astype(kind)
        noise = random.normal(size=(900, 2))
        vectors[split] = torch.from_numpy(noise + 6 * labels[split][:, None]).float()
    data = TensorDataModule(vectors, labels, batch_size=300, min_steps=20, controls=["shuffle"])

    def make_probe():
        size, lr = (2, 0.2) if kind is int else (1, 0.1)
        members = [Member(feed_forward([2, size]), labels=labels, lr=lr) for labels in (0, 1)]
        return (
            ClassifierProbe(members) if kind is int else RegressionProbe(members, Levels(0, 1, 2))
        )

    bank, portions = fit_portions(make_probe, lambda schedule: trainer(schedule, epochs=1), data)
    real, shuffled = (online_code_of(portions, member) for member in (0, 1))
    real_prior, shuffled_prior = prior_bits(bank, data)
    assert shuffled.compression > 1.5
    assert 0.5 < shuffled_prior / shuffled.bits < 1.02
    assert real_prior / real.bits > 1.5
