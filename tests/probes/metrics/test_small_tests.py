"""Seeded simulations of false alarms and coverage. AUROC is counted pair by pair, for speed."""

from functools import cache, partial

import numpy as np
import pytest
from scipy import special, stats

from probes.metrics.intervals import interval, paired_difference


@cache
def draws(groups):
    """[1 + resamples, groups]: the whole test set, then how often each group was drawn."""
    drawn = np.random.default_rng(0).multinomial(groups, np.full(groups, 1 / groups), 500)
    return np.vstack([np.ones(groups), drawn])


def auroc(scores, truths, groups):
    member = np.eye(groups.max() + 1)[groups]
    counts, positives, negatives = draws(member.shape[1]), member[truths], member[~truths]
    wins = positives.T @ (scores[truths, None] > scores[~truths]) @ negatives
    with np.errstate(invalid="ignore"):
        pairs = (counts @ positives.sum(0)) * (counts @ negatives.sum(0))
        values = (counts @ wins * counts).sum(1) / pairs
    return np.where(np.isnan(values), values[0], values)


def accuracy_gap(random, rows, gain, discordant=0.6):
    chances = [discordant * (1 + gain) / 2, discordant * (1 - gain) / 2, 1 - discordant]
    return draws(rows) @ random.choice([1, -1, 0], rows, p=chances) / rows


def rare_accuracy_gap(random, rows, gain):
    return accuracy_gap(random, rows, gain, discordant=0.2)


def auroc_gap(random, rows, gain, positive=0.3):
    truths, (first, second) = np.arange(rows) < rows * positive, random.normal(size=(2, rows))
    groups = np.arange(rows)
    return auroc(first + 3 * gain * truths, truths, groups) - auroc(second, truths, groups)


def mse_gap(random, rows, gain):
    shared, first, second = random.normal(size=(3, rows))
    return draws(rows) @ ((shared + (1 + 2 * gain) * first) ** 2 - (shared + second) ** 2) / rows


def alarm_rate(gap, rows, groups, trials, gain=0):
    random, alarms = np.random.default_rng(0), 0
    for _ in range(trials):
        values = gap(random, rows, gain)
        _, (low, high), p = paired_difference(values[0], values[1:], 0 * values[1:], groups)
        assert groups is None or (p < 0.05) == (not low <= 0 <= high)
        alarms += p < 0.05
    return alarms / trials


GAPS = [accuracy_gap, rare_accuracy_gap, auroc_gap, mse_gap]


@pytest.mark.parametrize("gap", GAPS)
@pytest.mark.parametrize("rows", [10, 20, 50])
@pytest.mark.slow
def test_false_alarms_stay_near_5_in_100_on_small_tests(gap, rows):
    trials = 500
    assert alarm_rate(gap, rows, rows, trials) <= stats.binom.ppf(0.99, trials, 0.05) / trials


def test_they_do_not_without_the_count_of_groups():
    assert alarm_rate(partial(accuracy_gap, discordant=1), 10, None, 500) > 0.075


def test_auroc_on_two_positives_needs_the_count_of_the_rarer_class():
    rare = partial(auroc_gap, positive=0.2)
    assert alarm_rate(rare, 10, 2 * 2, 300) < 0.05 < alarm_rate(rare, 10, 10, 300)


@pytest.mark.parametrize("gap", GAPS)
def test_a_real_gain_is_still_found(gap):
    assert alarm_rate(gap, 50, 50, 60, gain=0.9) > 0.7


@pytest.mark.parametrize("rows", range(1, 9))
def test_rows_that_all_differ_are_judged_as_by_the_sign_test(rows):
    _, (low, _), p = paired_difference(1, np.ones(1000), np.zeros(1000), rows)
    exact = stats.binomtest(rows, rows).pvalue
    assert p == pytest.approx(exact, rel=0.35)
    assert (p < 0.05) == (exact < 0.05) == (low > 0)


def test_equal_scores_do_not_differ():
    assert paired_difference(0, np.ones(1000), np.ones(1000), 10) == (0, [0, 0], 1)


@pytest.mark.slow
def test_intervals_cover_correlated_rows_only_when_their_groups_are_drawn():
    random, covered = np.random.default_rng(0), []
    groups, truth = np.arange(80) // 4, special.ndtr([0.6, 1.2 / 2**0.5])
    for _ in range(400):
        truths = (random.random(20) < 0.5)[groups]
        scores = 0.8 * random.normal(size=20)[groups] + random.normal(1.2 * truths - 0.6, 0.6)
        for units in (groups, np.arange(80)):
            count = units.max() + 1
            accuracy = draws(count) @ np.bincount(units, (scores > 0) == truths) / 80
            both = (accuracy, auroc(scores, truths, units))
            low, high = np.transpose([interval(values[1:], count) for values in both])
            covered.append((low <= truth) & (truth <= high))
    assert np.mean(covered[0::2], 0) == pytest.approx([0.95, 0.95], abs=0.045)
    assert np.mean(covered[1::2], 0).max() < 0.9


def test_the_expanded_interval_of_a_normal_mean_is_students():
    resampled = special.ndtri(np.linspace(0, 1, 100_001)[1:-1]) * (9 / 10) ** 0.5
    assert interval(resampled, 10) == pytest.approx(stats.t.interval(0.95, 9), abs=0.005)
