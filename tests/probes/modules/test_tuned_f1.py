"""`f1_tuned`, against scikit-learn at every threshold."""

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score, recall_score
from synthetic import trainer
from torch import nn

from probes import BinaryProbe

WEIGHT = 30.0


def pairs(seed, count=600):
    """Half are positive, and each negative stands for many. The one feature is the logit."""
    truths = torch.arange(count) % 2
    logits = 3 * truths - 1.5 + torch.randn(count, generator=torch.Generator().manual_seed(seed))
    return {
        "features": logits.view(1, -1, 1),
        "labels": truths[None],
        "lengths": torch.ones(count).long(),
        "ids": torch.arange(count),
        "weights": torch.full((count,), WEIGHT),
    }


def f1_at(threshold, batch):
    truths = batch["labels"][0].numpy()
    said = batch["features"].flatten() >= threshold
    return f1_score(truths, said, sample_weight=np.where(truths, 1, WEIGHT))


def test_the_threshold_is_devs_best_at_the_natural_rate_and_the_test_only_uses_it():
    dev, test, probe = pairs(0, 200), pairs(1), BinaryProbe(nn.Identity())
    probe.trainer = trainer()
    probe.tune_thresholds([dev])
    best = max(dev["features"].flatten().tolist(), key=lambda cut: f1_at(cut, dev))
    assert probe.thresholds == {0: best}
    [scores] = probe.measure_scores([test], [0])
    assert scores["f1_tuned"] == pytest.approx(f1_at(best, test))
    assert scores["f1_tuned"] > scores["f1_positive"] + 0.1
    truths, said = test["labels"][0], test["features"].flatten() > 0
    assert scores["recall"] == pytest.approx(recall_score(truths, said))
    assert scores["false_positive_rate"] == pytest.approx(1 - recall_score(1 - truths, ~said))
