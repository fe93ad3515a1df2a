import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics as oracle
from torchmetrics import MetricCollection

from probes.metrics.intervals import holm, interval, paired_difference, resample
from probes.metrics.summed import (
    BinaryScores,
    MacroF1,
    Ratio,
    SpearmanByLength,
    WeightedF1,
    rank_correlations,
)


@pytest.mark.parametrize("seed", range(4))
def test_binary_scores_match_scikit_learn_with_ties_and_weights(seed):
    random = np.random.default_rng(seed)
    truths = random.random(500) < 0.2
    logits = (random.normal(size=500) + truths).round(1).astype(np.float32)
    weights = np.where(truths, 1, 1 + 3.5 * seed)
    metric = BinaryScores()
    for part in np.array_split(np.arange(500), 3):
        metric.update(
            *map(torch.from_numpy, (part // 7, logits[part], truths[part], weights[part]))
        )
    said = {"y_true": truths, "y_pred": logits > 0, "sample_weight": weights}
    assert {name: float(value) for name, value in metric.compute().items()} == pytest.approx(
        {
            "f1_positive": oracle.f1_score(**said),
            "f1_weighted": oracle.f1_score(**said, average="weighted"),
            "f1_macro": oracle.f1_score(**said, average="macro"),
            "accuracy": oracle.accuracy_score(**said),
            "recall": oracle.recall_score(**said),
            "false_positive_rate": 1 - oracle.recall_score(**said, pos_label=False),
            "average_precision": oracle.average_precision_score(
                truths, logits, sample_weight=weights
            ),
        }
    )


def test_weighted_f1_matches_scikit_learn_even_for_answers_that_are_never_right():
    random = np.random.default_rng(0)
    gold = random.integers(1, 8, 300)
    predicted = gold + random.integers(-3, 3, 300)
    metric = WeightedF1()
    metric.update(torch.arange(300), torch.from_numpy(predicted), torch.from_numpy(gold))
    assert float(metric.compute()) == pytest.approx(
        oracle.f1_score(gold, predicted, average="weighted")
    )


@pytest.mark.parametrize("dimensions", [1, 2])
def test_spearman_averages_within_each_length_then_over_lengths_5_to_50(dimensions):
    lengths = torch.tensor([3, 5, 5, 5, 9, 51])
    generator = torch.Generator().manual_seed(0)
    gold = torch.randint(4, (6, *[51] * dimensions), generator=generator).float()
    gold[..., 0], gold[..., 1] = 0, 3
    predicted = gold + torch.randn(gold.shape, generator=generator)

    def rho(sentence):
        n = lengths[sentence]
        rows = (distances[sentence].view(-1, 51)[:n, :n] for distances in (predicted, gold))
        return np.mean([stats.spearmanr(a, b).statistic for a, b in zip(*rows, strict=True)])

    metric = SpearmanByLength()
    metric.update(torch.arange(6), rank_correlations(predicted, gold, lengths), lengths)
    assert float(metric.compute()) == pytest.approx((np.mean([*map(rho, (1, 2, 3))]) + rho(4)) / 2)


def accuracy_resamples(hits, words):
    metrics = MetricCollection({"accuracy": Ratio()})
    metrics.update(torch.arange(len(hits)), torch.from_numpy(hits), torch.from_numpy(words))
    return resample([metrics], len(hits))[0]["accuracy"]


@pytest.mark.slow
def test_intervals_cover_the_truth_95_times_in_100_where_resampling_tokens_would_not():
    random, covered, covered_by_tokens = np.random.default_rng(0), [], []
    for _ in range(400):
        words = random.integers(5, 30, 200)
        hits = random.binomial(words, random.beta(4, 1, 200))  # Sentences differ; the mean is 0.8.
        low, high = interval(accuracy_resamples(hits, words))
        covered.append(low <= 0.8 <= high)
        low, high = stats.binomtest(hits.sum(), words.sum()).proportion_ci(method="wilson")
        covered_by_tokens.append(low <= 0.8 <= high)
    assert 0.92 <= np.mean(covered) <= 0.975
    assert np.mean(covered_by_tokens) < 0.8


@pytest.mark.parametrize(
    ("gain", "trials", "least", "most"), [(0, 400, 0.025, 0.08), (0.04, 40, 0.8, 1)]
)
@pytest.mark.slow
def test_the_paired_test_keeps_its_false_alarm_rate_and_finds_a_real_gain(
    gain, trials, least, most
):
    random, alarms = np.random.default_rng(1), []
    for _ in range(trials):
        words, ease = random.integers(5, 30, 200), 0.9 * random.beta(4, 1, 200)
        first, second = random.binomial(words, ease + gain), random.binomial(words, ease)
        value = (first.sum() - second.sum()) / words.sum()
        resamples = (accuracy_resamples(hits, words) for hits in (first, second))
        alarms.append(paired_difference(value, *resamples).p < 0.05)
    assert least <= np.mean(alarms) <= most


def test_holm_matches_a_worked_example():
    assert holm([0.01, 0.04, 0.03, 0.005, 0.6]) == pytest.approx([0.04, 0.09, 0.09, 0.025, 0.6])


def test_folds_are_resampled_apart_and_a_rare_target_never_gives_nan():
    metrics = MetricCollection({"all": Ratio(), "rare": Ratio()}, compute_groups=False)
    groups = torch.arange(200)
    metrics["all"].update(groups, groups < 100, torch.ones(200))
    metrics["rare"].update(groups, groups == 0, groups < 2)
    first, again, second = (resample([metrics], 200, fold)[0] for fold in (0, 0, 1))
    assert np.array_equal(first["all"], again["all"])
    assert abs(np.corrcoef(first["all"], second["all"])[0, 1]) < 0.1
    assert np.isfinite(first["rare"]).all()


def test_the_interval_of_macro_f1_holds_its_value_when_most_classes_are_rare():
    gold = torch.cat([torch.arange(4).repeat(50), torch.arange(4, 64)])
    metrics = MetricCollection({"f1": MacroF1()})
    metrics.update(torch.arange(len(gold)), gold % 4, gold)
    low, high = interval(resample([metrics], len(gold))[0]["f1"])
    assert low < metrics.compute()["f1"] < high
