"""The closed form against scikit-learn's ridge, fitted again without each group."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from probes.solvers.left_out import PENALTIES, left_out_loss


def loss_of(*arrays):
    return left_out_loss(*map(torch.from_numpy, arrays))


def refitted(vectors, targets, groups):
    largest = np.linalg.norm(vectors - vectors.mean(0), 2) ** 2
    losses = []
    for penalty in PENALTIES.tolist():
        predicted = np.empty_like(targets)
        for left_out in (groups == group for group in set(groups)):
            ridge = Ridge(penalty * largest).fit(vectors[~left_out], targets[~left_out])
            predicted[left_out] = ridge.predict(vectors[left_out]).reshape(left_out.sum(), -1)
        losses.append(np.mean((predicted.clip(targets.min(0), targets.max(0)) - targets) ** 2))
    return min(losses) / targets.var(0).mean()


@pytest.mark.parametrize("dim", [5, 60])
@pytest.mark.parametrize("kind", ["classes", "quantity"])
def test_it_is_the_loss_of_fits_without_each_group(dim, kind):
    random = np.random.default_rng(0)
    vectors = random.normal(3, 1, (30, 5)) @ random.normal(size=(5, dim))
    vectors += random.normal(0, 0.3, vectors.shape)
    signal = vectors[:, :3] - vectors[:, :3].mean(0) + random.normal(0, 0.5, (30, 3))
    targets = np.eye(3)[signal.argmax(1)] if kind == "classes" else 100 + signal[:, :1]
    groups = random.permutation(np.repeat(2 * np.arange(10), [1, 1, 1, 2, 2, 3, 3, 3, 5, 9]))
    expected = refitted(vectors, targets, groups)
    assert expected < 0.8
    assert loss_of(vectors, targets, groups) == pytest.approx(expected)


def test_related_rows_do_not_give_each_other_away():
    random = np.random.default_rng(0)
    groups = np.arange(80) // 2
    vectors = random.normal(size=(40, 100))[groups] + random.normal(0, 0.1, (80, 100))
    coin_flips = np.eye(2)[random.integers(2, size=40)][groups]
    assert loss_of(vectors, coin_flips, groups) > 0.9
    assert loss_of(vectors, coin_flips, np.arange(80)) < 0.1


def test_constant_vectors_predict_the_mean_of_the_other_rows():
    targets = np.eye(2)[np.arange(10) % 2]
    assert loss_of(np.ones((10, 3)), targets, np.arange(10)) == pytest.approx((10 / 9) ** 2)
