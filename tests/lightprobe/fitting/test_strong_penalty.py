"""A very strong penalty shrinks the weights, and must not lose their direction."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import lightprobe
from backbones import UserError


def fit(vectors, labels, penalty):
    splits = ("train", "dev", "test")
    parts = (dict(zip(splits, np.split(array, 3), strict=True)) for array in (vectors, labels))
    keys = {"scores": [], "probe.solver": "exact", "probe.penalty": penalty}
    return lightprobe.probe_tensors(*parts, keys, return_probe=True)


@pytest.mark.parametrize("penalty", [1e5, 1e12, 1e300, [1e9, 1e7, 1e6, 1e5]])
@pytest.mark.parametrize("one_in", [2, 8])
def test_the_ranking_is_that_of_the_true_optimum(penalty, one_in):
    labels = (np.arange(600) % one_in == 0).astype(int)
    vectors = np.random.default_rng(0).normal(size=(600, 30)).astype(np.float32)
    vectors[:, 0] += labels
    results, probe = fit(vectors, labels, penalty)
    # As the penalty grows, the optimum turns to the difference of the standardised class means.
    train, is_second = vectors[:200], labels[:200] == 1
    limit = (train[is_second].mean(0) - train[~is_second].mean(0)) / train.var(0)
    assert probe.direction.numpy() == pytest.approx(limit / np.linalg.norm(limit), abs=1e-3)
    expected = roc_auc_score(labels[400:], vectors[400:] @ limit)
    assert results["metrics"]["auroc"] == pytest.approx(expected, abs=0.002)
    assert expected > 0.65
    assert results["metrics"]["log_loss"] == pytest.approx(
        results["baselines"]["frequencies"], abs=0.002
    )


@pytest.mark.parametrize("penalty", ["auto", 1e9])
@pytest.mark.parametrize("scale", [0, 1], ids=["constant", "twins"])
def test_vectors_that_hold_nothing_are_said_to(penalty, scale):
    # Each vector comes once with each label.
    vectors = 0.3 + scale * np.random.default_rng(0).normal(size=(90, 5)).repeat(2, 0)
    vectors += np.arange(180)[:, None] // 60  # So that no split copies another.
    results, probe = fit(vectors.astype(np.float32), np.arange(180) % 2, penalty)
    assert any("Nothing was found" in warning["message"] for warning in results["warnings"])
    low, high = results["intervals"]["auroc"]
    assert low < 0.4 < 0.6 < high
    assert len(probe.probabilities(vectors).unique(dim=0)) == 1
    with pytest.raises(UserError, match="Nothing was found"):
        _ = probe.direction
