"""Whether a threshold from other fits' negatives keeps its rate, in a seeded simulation."""

from statistics import median

import numpy as np
import pytest
import torch
from scipy.stats import norm

from probes.metrics.folds import HeldOut, Scale, threshold_from

ROWS, WIDTH, FOLDS, TRIALS = 260, 40, 5, 150
LABELS, FOLD_OF = np.arange(ROWS) % 2 == 1, np.arange(ROWS) // 2 % FOLDS


def ridge(vectors, labels, penalty):
    covariance = vectors.T @ vectors / len(vectors) + penalty * np.eye(WIDTH)
    return np.linalg.solve(covariance, vectors.T @ (labels - 0.5) / len(vectors))


def rates(seed, gap, rate, scale_of):
    """Of the fit to all rows on new negatives, and of the folds on their own."""
    random = np.random.default_rng(seed)
    vectors = random.normal(size=(ROWS, WIDTH))
    vectors[:, 0] += gap * (LABELS - 0.5)
    penalties = 10 ** random.uniform(-3, 2, FOLDS)  # As small dev splits choose them.
    folds = []
    for fold, penalty in enumerate(penalties):
        train, test = fold != FOLD_OF, fold == FOLD_OF
        scores = torch.from_numpy(vectors @ ridge(vectors[train], LABELS[train], penalty))
        is_positive, groups = torch.from_numpy(LABELS[test]), torch.arange(test.sum())
        folds.append(HeldOut(scores[test], is_positive, groups, scale_of(scores[train])))
    weights = ridge(vectors, LABELS, median(penalties))
    saved = threshold_from(folds, scale_of(torch.from_numpy(vectors @ weights)), rate)
    # A new negative's score is normal, so its chance of a flag is known exactly.
    chance = norm.sf(saved.log_odds, -gap / 2 * weights[0], np.linalg.norm(weights))
    flagged = [
        fold.log_odds[~fold.is_positive]
        > threshold_from(folds[:n] + folds[n + 1 :], fold.scale, rate).log_odds
        for n, fold in enumerate(folds)
    ]
    return chance, float(torch.cat(flagged).double().mean())


def mean_rates(gap, rate, scale_of=Scale.of):
    return np.mean([rates(seed, gap, rate, scale_of) for seed in range(TRIALS)], axis=0)


@pytest.mark.parametrize(("gap", "rate"), [(0, 0.01), (2, 0.01), (6, 0.01), (2, 0.05)])
def test_the_rate_holds_for_the_saved_probe_and_in_the_folds(gap, rate):
    saved, in_folds = mean_rates(gap, rate)
    assert rate / 3 < saved <= rate
    assert in_folds == pytest.approx(rate, rel=0.2)


def test_unscaled_scores_would_break_it():
    _, in_folds = mean_rates(0, 0.01, lambda scores: Scale(0, 1))
    assert in_folds > 0.015


def test_a_constant_probe_flags_nothing():
    scores, labels = torch.full((200,), 0.3), torch.arange(200) % 2 == 1
    fold = HeldOut(scores, labels, torch.arange(200), Scale.of(scores))
    found = fold.flagged_above(threshold_from([fold], fold.scale, 0.05)).compute()
    assert found == {"recall_at_fpr": 0, "false_positive_rate": 0}
