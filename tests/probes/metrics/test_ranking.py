import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from probes.metrics.ranking import Auroc
from probes.metrics.thresholds import describe_shortfall, log_odds, threshold_at


def auroc_of(scores, labels, weights):
    metric = Auroc()
    metric.update(*map(torch.from_numpy, (np.arange(len(labels)) // 3, scores, labels, weights)))
    return metric


@pytest.mark.parametrize(("signal", "decimals"), [(0, 0), (1, 1), (1, 8), (5, 0), (-2, 1)])
def test_auroc_matches_scikit_learn_with_ties_weights_and_any_draw_of_groups(signal, decimals):
    random = np.random.default_rng(0)
    labels, weights = random.choice([0, 1, 3, 4], 90), random.uniform(1, 3, 90)
    # Class 2 has no positive, and label 4 has no column.
    scores = (random.normal(size=(90, 4)) + signal * np.eye(5)[labels, :4]).round(decimals)
    metric = auroc_of(scores, labels, weights)
    draws = np.vstack([np.ones(30), random.integers(3, size=(2, 30))])
    expected = [
        np.mean([roc_auc_score(labels == c, scores[:, c], sample_weight=drawn) for c in (0, 1, 3)])
        for drawn in weights * draws.repeat(3, 1)
    ]
    assert float(metric.compute()) == pytest.approx(expected[0], abs=1e-12)
    with np.errstate(invalid="ignore"):
        assert metric.score(draws @ metric.table()) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(("score", "labels"), [(0, [1, 1]), (0, []), (np.nan, [0, 1])])
def test_auroc_is_nan_without_both_sides_or_without_scores(score, labels):
    scores = np.full((len(labels), 2), score, float)
    assert auroc_of(scores, np.array(labels, int), np.ones(len(labels))).compute().isnan()


def test_log_odds_keep_an_order_that_probabilities_lose():
    logits = torch.randn(20, 5, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    torch.testing.assert_close(log_odds(logits), logits.softmax(-1).logit())
    sure = torch.tensor([[0.0, 800], [0, 900]])
    assert sure.double().softmax(-1)[:, 1].tolist() == [1, 1]
    assert log_odds(sure).tolist() == [[-800, 800], [-900, 900]]


@pytest.mark.parametrize("decimals", [0, 8])
@pytest.mark.parametrize("count", [1, 7, 100])
def test_an_in_sample_threshold_is_the_lowest_that_keeps_the_rate(count, decimals):
    negatives = np.random.default_rng(0).normal(size=count).round(decimals)
    for rate in (0, 0.01, 0.29, 0.5, 0.999):
        lowest = min(score for score in negatives if (negatives > score).mean() <= rate)
        assert threshold_at(torch.from_numpy(negatives), rate, in_sample=True) == (lowest, count)


@pytest.mark.parametrize("count", [0, 1, 15, 98, 99, 199, 250])
@pytest.mark.parametrize("percent", [0, 1, 7, 29, 99])
def test_a_threshold_is_the_kth_highest_or_there_is_none(count, percent):
    negatives = np.random.default_rng(0).normal(size=count)
    rank = percent * (count + 1) // 100
    expected = (np.sort(negatives)[-rank], count) if rank else None
    assert threshold_at(torch.from_numpy(negatives), percent / 100) == expected


@pytest.mark.parametrize(("count", "rate"), [(99, 0.01), (150, 0.01), (30, 0.1)])
def test_new_negatives_pass_a_threshold_at_no_more_than_the_rate(count, rate):
    # A uniform score passes a threshold t with the chance 1 - t.
    samples = torch.from_numpy(np.random.default_rng(0).random((2000, count)))

    def passing(**options):
        return np.mean([1 - threshold_at(row, rate, **options).log_odds for row in samples])

    assert passing() < 1.05 * rate
    assert count == 99 or passing(in_sample=True) > 1.25 * rate


@pytest.mark.parametrize("count", [1, 2, 9, 15, 22, 98, 99, 2345])
def test_the_rate_that_a_shortfall_offers_can_be_had(count):
    message = describe_shortfall(count, 0.0001)
    assert "takes 9,999 negatives" in message
    offered, negatives = float(message.split()[-1].rstrip(".")), torch.arange(float(count))
    assert threshold_at(negatives, offered) == (count - 1, count)
    assert threshold_at(negatives, 0.9 * offered) is None
