"""How often a run's 95% intervals hold the true score, by the steps that a run takes to them.

`pytest -s` prints the figures.
"""

import numpy as np
import pytest
import torch
from scipy import special, stats
from torchmetrics import MetricCollection

import lightprobe
from lightprobe.outcome import outcomes_of
from probes.metrics.folds import pool
from probes.metrics.intervals import interval, score_interval
from probes.metrics.ranking import Auroc
from probes.metrics.summed import Ratio

TRIALS = 100
METRICS = ("auroc", "accuracy")


def scored(odds, labels):
    """As a classifier's test leaves them: the metrics, and their count of groups."""
    odds, labels = torch.from_numpy(odds), torch.from_numpy(labels)
    groups, ones = torch.arange(len(labels)), torch.ones(len(labels))
    auroc, accuracy = Auroc(), Ratio()
    auroc.update(groups, torch.stack([-odds, odds], 1), labels, ones)
    accuracy.update(groups, (odds > 0) == labels, ones)
    return MetricCollection({"auroc": auroc, "accuracy": accuracy}, compute_groups=False), len(odds)


def intervals_of(tests):
    """[2, metrics, 2]: those of a run, and the bootstrap's plain ones."""
    metrics, groups = pool(tests) if len(tests) > 1 else tests[0]
    [found] = outcomes_of([metrics], groups)
    options = {"units": found.units, "cross_validated": len(tests) > 1}
    return [
        [
            score_interval(name, found.metrics[name], found.resampled[name], **options)
            for name in METRICS
        ],
        [interval(found.resampled[name]) for name in METRICS],
    ]


def trial(random, rows, folds, gap):
    """Class means in 5 dimensions. Returns their tests, and their true scores, [metrics]."""
    total = rows if folds > 1 else rows + 100
    labels, vectors = np.arange(total) % 2, random.normal(size=(total, 5))
    vectors[:, 0] += gap * (labels - 0.5)
    tests, gaps = [], []
    for test in np.split(np.arange(rows), folds):
        weights = np.delete(labels - 0.5, test) @ np.delete(vectors, test, axis=0)
        tests.append(scored(vectors[test] @ weights, labels[test]))
        gaps.append(gap * weights[0] / np.linalg.norm(weights))
    return tests, special.ndtr(np.divide.outer(gaps, [2**0.5, 2])).mean(0)


# The gaps give true AUROCs of about 0.75 and 0.995, and a true accuracy of about 0.995.
@pytest.mark.slow
@pytest.mark.parametrize(("rows", "gap"), [(30, 1), (30, 3.7), (30, 5.2)])
@pytest.mark.parametrize("folds", [1, 5])
def test_92_intervals_in_100_hold_the_true_score(folds, rows, gap):
    random, held, truths = np.random.default_rng(0), [], []
    for _ in range(TRIALS):
        tests, truth = trial(random, rows, folds, gap)
        low, high = np.moveaxis(intervals_of(tests), -1, 0)
        held.append((low <= truth) & (truth <= high))
        truths.append(truth)
    covered, plain = np.mean(held, 0)
    print(f"{folds=} {rows=} true={np.mean(truths, 0).round(4)} {covered=} {plain=}")
    assert covered.min() >= 0.92
    assert (rows, gap) != (30, 5.2) or plain.max() < 0.5


@pytest.mark.parametrize("gap", [1, 20])
def test_a_run_reports_those_intervals(gap):
    labels = np.arange(90) % 2
    vectors = np.float32(np.random.default_rng(0).normal(size=(90, 3)) + gap * labels[:, None])
    splits = ("train", "dev", "test")
    parts = (dict(zip(splits, np.split(array, 3), strict=True)) for array in (vectors, labels))
    results, probe = lightprobe.probe_tensors(*parts, {"scores": []}, return_probe=True)
    expected, _ = intervals_of([scored(probe(vectors[60:]).diff()[:, 0].numpy(), labels[60:])])
    np.testing.assert_allclose([results["intervals"][name] for name in METRICS], expected)
    wilson = stats.binomtest(30, 30).proportion_ci(method="wilson")
    assert results["intervals"]["accuracy"][0] < wilson.low + 1e-4
