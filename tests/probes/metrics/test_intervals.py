"""Seeded simulations of coverage, on the product's own metrics and resamples."""

import subprocess
import sys
from functools import cache

import numpy as np
import pytest
import torch
from scipy import special, stats

from probes.metrics.folds import FoldAuroc
from probes.metrics.intervals import interval, resample, score_difference, score_interval
from probes.metrics.ranking import Auroc
from probes.metrics.summed import MacroF1, Ratio, collect

ONES = np.ones(1000)


@cache
def draws(groups):
    drawn = np.random.default_rng(0).multinomial(groups, np.full(groups, 1 / groups), 300)
    return np.vstack([np.ones(groups), drawn])


def filled(kind, *fields):
    (metric := kind()).update(*map(torch.as_tensor, fields))
    return metric


def measured(metric, groups):
    """The value and its resamples."""
    with np.errstate(all="ignore"):
        values = metric.score(draws(groups) @ metric.table(groups))
    return values[0], np.where(np.isnan(values[1:]), values[0], values[1:])


def ranked(scores, labels, groups):
    return filled(Auroc, groups, scores, labels, np.ones(len(labels)))


def auroc_interval(metric, groups, **options):
    units = {"auroc": metric.units(groups), "accuracy": groups}
    return score_interval("auroc", *measured(metric, groups), units, **options)


def coverage(intervals, truth):
    low, high = np.transpose(intervals)
    return np.mean((low <= truth) & (truth <= high))


@pytest.mark.parametrize("rows", [30, 45, 100, 300])
def test_the_exact_coverage_of_accuracy_is_92_in_100_up_to_a_true_0_995(rows):
    truths, right = np.linspace(0.5, 0.995, 199), np.arange(rows + 1)
    resamples = stats.binom.ppf(np.arange(0.5, 1000)[:, None] / 1000, rows, right / rows).T / rows
    chances = stats.binom.pmf(right[:, None], rows, truths)

    def least_coverage(intervals):
        low, high = np.array(intervals).T[..., None]
        return (chances * ((low <= truths) & (truths <= high))).sum(0).min()

    found = [score_interval("accuracy", k / rows, resamples[k], {"accuracy": rows}) for k in right]
    assert least_coverage(found) >= 0.92
    assert least_coverage([interval(values, rows) for values in resamples]) < 0.8
    for count, (low, high) in zip(right, found, strict=True):
        wilson = stats.binomtest(count, rows).proportion_ci(method="wilson")
        assert low <= wilson.low + 1e-9
        assert high >= wilson.high - 1e-9
        assert high - low < 1.25 * (wilson.high - wilson.low)


@pytest.mark.parametrize(
    "metric",
    [
        "accuracy",
        "accuracy_unseen",
        "root_accuracy",
        "recall_at_fpr",
        "f1_macro",
        "span_f1",
        "uuas",
        "las",
    ],
)
@pytest.mark.parametrize("of_words", [False, True])
def test_a_perfect_share_is_not_certain(metric, of_words):
    found = score_interval(metric, 1, ONES, {metric: 30}, of_words=of_words)
    assert found == pytest.approx([0.8865, 1], abs=1e-4)


def test_no_false_alarm_and_a_perfect_ranking_are_not_certain_either():
    rate = score_interval("false_positive_rate", 0, 0 * ONES, {"false_positive_rate": 30})
    assert rate == pytest.approx([0, 0.1135], abs=1e-4)
    # Newcombe's equation, (1 - t)^2 = 1.96^2 x variance, for 15 rows of each class.
    low, high = score_interval("auroc", 1, ONES, {"auroc": 30, "accuracy": 30})
    variance = low * (1 - low) * (1 + 14 * ((1 - low) / (2 - low) + low / (1 + low))) / 15**2
    assert (1 - low, high) == pytest.approx((1.96 * variance**0.5, 1))
    assert low < 0.9


def test_other_scores_and_many_words_keep_the_bootstraps_width():
    spread = special.ndtri(np.arange(0.5, 1000) / 1000)
    assert score_interval("mse", 9, 9 + spread, {"mse": 5000}) == pytest.approx([7.04, 10.96], 0.01)
    resampled = 0.94 + 0.0016 * spread
    words = score_interval("accuracy", 0.94, resampled, {"accuracy": 2000}, of_words=True)
    assert words == pytest.approx(interval(resampled), abs=0.001)


@pytest.mark.parametrize("truth", [0.5, 0.9, 0.995])
@pytest.mark.parametrize(
    ("rows", "positives", "group_size"), [(30, 15, 1), (40, 4, 1), (200, 30, 1), (120, 60, 4)]
)
def test_auroc_is_covered(rows, positives, group_size, truth):
    random, intervals = np.random.default_rng(0), []
    labels, groups = (np.arange(rows) >= positives).astype(int), np.arange(rows) // group_size
    for _ in range(150):
        noise = 0.8 * random.normal(size=rows)[groups] + 0.6 * random.normal(size=rows)
        scores = noise + 2**0.5 * special.ndtri(truth) * (labels == 0)
        intervals.append(auroc_interval(ranked(scores[:, None], labels, groups), groups[-1] + 1))
    assert coverage(intervals, truth) >= 0.92


@pytest.mark.parametrize("sizes", [(10, 10, 10), (60, 57, 3)])
@pytest.mark.parametrize("gap", [1, 3.6])
def test_means_over_several_classes_are_covered(sizes, gap):
    random = np.random.default_rng(0)

    def metrics(times):
        labels = np.repeat(np.arange(3), np.multiply(sizes, times))
        scores = random.normal(size=(len(labels), 3)) + gap * np.eye(3)[labels]
        groups = np.arange(len(labels))
        return ranked(scores, labels, groups), filled(MacroF1, groups, scores.argmax(1), labels)

    truths, rows = [float(metric.compute()) for metric in metrics(1000)], sum(sizes)
    aurocs, f1s = [], []
    for auroc, f1 in (metrics(1) for _ in range(150)):
        aurocs.append(auroc_interval(auroc, rows))
        f1s.append(score_interval("f1_macro", *measured(f1, rows), {"f1_macro": f1.units(rows)}))
    assert min(coverage(aurocs, truths[0]), coverage(f1s, truths[1])) >= 0.92


def cross_validate(random, rows, dim, gap):
    """Class means in 5 folds: the pooled AUROC and accuracy, and their probes' true scores."""
    labels, folds = np.arange(rows) % 2, np.arange(rows) // (rows // 5)
    vectors = random.normal(size=(rows, dim))
    vectors[:, 0] += gap * (0.5 - labels)
    auroc, right, true_gaps = FoldAuroc(), [], []
    for fold in range(5):
        test = folds == fold
        weights = (0.5 - labels[~test]) @ vectors[~test]
        scores = vectors[test] @ weights
        groups = np.arange(len(scores))
        auroc.add_fold(ranked(scores[:, None], labels[test], groups), test.argmax(), len(groups))
        right.extend((scores < 0) == labels[test])
        true_gaps.append(gap * weights[0] / np.linalg.norm(weights))
    truths = special.ndtr(np.divide.outer(true_gaps, [2**0.5, 2])).mean(0)
    return auroc, filled(Ratio, np.arange(rows), right, np.ones(rows)), truths


@pytest.mark.parametrize(("rows", "gap"), [(30, 0), (30, 5), (200, 0), (200, 1), (200, 4)])
@pytest.mark.slow
def test_cross_validated_scores_are_covered(rows, gap):
    random, found, truths = np.random.default_rng(0), {True: [], False: []}, []
    for _ in range(300):
        *metrics, true = cross_validate(random, rows, 50, gap)
        units = {"auroc": metrics[0].units(rows), "accuracy": rows}
        truths.append(true)
        scores = [measured(metric, rows) for metric in metrics]
        for told, intervals in found.items():
            intervals += [
                score_interval(name, *score, units, cross_validated=told)
                for name, score in zip(units, scores, strict=True)
            ]
    for column, truth in enumerate(np.transpose(truths)):
        assert coverage(found[True][column::2], truth) >= 0.92
    if (rows, gap) == (200, 0):
        assert coverage(found[False][0::2], 0.5) < 0.9


@pytest.mark.parametrize("rows", [30, 200])
@pytest.mark.parametrize(("wins", "losses"), [(0.005, 0), (0.02, 0), (0.07, 0.005), (0.2, 0.1)])
def test_the_difference_of_two_good_probes_is_covered(rows, wins, losses):
    random, intervals = np.random.default_rng(0), []
    for _ in range(300):
        values = draws(rows) @ random.choice([1, -1, 0], rows, p=[wins, losses, 1 - wins - losses])
        value, resampled = values[0] / rows, values[1:] / rows
        intervals.append(score_difference("accuracy", value, resampled, 0, rows).interval)
    assert coverage(intervals, wins - losses) >= 0.92


def test_two_perfect_probes_may_yet_differ():
    _, (low, high), p = score_difference("auroc", 0, ONES, ONES, 30)
    assert p == 1
    assert -low == high == pytest.approx(0.1, abs=0.01)
    assert score_interval("selectivity", 0, 0 * ONES, {"selectivity": 30}) == [low, high]


def test_intervals_need_no_torch():
    code = "import sys, probes.metrics.intervals; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_an_interval_over_folds_holds_only_possible_values():
    losses = np.linspace(0, 0.002, 1000)
    low, high = score_interval("log_loss", 0.001, losses, {"log_loss": 12}, cross_validated=True)
    assert (low, high > 0.002) == (0, True)
    assert score_interval("r2", 0.999, 1 - losses, {"r2": 12}, cross_validated=True)[1] == 1


def test_a_small_test_gets_the_resamples_that_a_large_one_would(monkeypatch):
    random, groups = np.random.default_rng(0), np.arange(60) // 2
    labels, scores = random.integers(2, size=60), random.normal(size=(60, 2))
    f1 = filled(MacroF1, groups, scores.argmax(1), labels)
    metrics = collect({"auroc": ranked(scores, labels, groups), "f1": f1})
    at_once = [resample([metrics], 30, fold)[0] for fold in (0, 1)]
    monkeypatch.setattr("probes.metrics.intervals.SMALL_TEST", 0)
    for fold, found in enumerate(at_once):
        np.testing.assert_equal(found, resample([metrics], 30, fold)[0])
