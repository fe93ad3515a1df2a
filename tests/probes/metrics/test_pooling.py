import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torchmetrics import MetricCollection

from probes.metrics.folds import pool
from probes.metrics.intervals import resample
from probes.metrics.ranking import Auroc
from probes.metrics.summed import BinaryScores, MacroF1, Ratio, RSquared


def collection(groups, scores, labels):
    ones = torch.ones(len(labels))
    fields = {
        Ratio: (scores.argmax(-1) == labels, ones),
        MacroF1: (scores.argmax(-1), labels),
        RSquared: (scores[:, 0], labels),
        Auroc: (scores, labels, ones),
        BinaryScores: (scores[:, 1], labels == 1, ones),
    }
    metrics = MetricCollection([kind() for kind in fields], compute_groups=False)
    for kind, arguments in fields.items():
        metrics[kind.__name__].update(groups, *arguments)
    return metrics


def items(count):
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(3, (count,), generator=generator)
    return torch.randn(count, 3, generator=generator) + torch.eye(3)[labels], labels


def test_pooled_folds_score_and_resample_as_one_test_set_and_stay_as_they_were():
    groups, (scores, labels) = torch.arange(60) // 2, items(60)
    parts = zip(*(column.split([10, 30, 20]) for column in (groups, scores, labels)), strict=True)
    folds = [(collection(ids - ids[0], *rest), len(ids) // 2) for ids, *rest in parts]
    before = [metrics.compute() for metrics, _ in folds]
    (pooled, count), whole = pool(folds), collection(groups, scores, labels)
    ranked = float(pooled.pop("Auroc").compute())
    assert ranked == pytest.approx(
        np.average([fold["Auroc"] for fold in before], weights=[1, 3, 2])
    )
    assert ranked != pytest.approx(whole.pop("Auroc").compute())
    assert (pooled.compute(), count) == (whole.compute(), 30)
    np.testing.assert_equal(*resample([pooled, whole], count))
    assert [metrics["Ratio"].table().sum(0)[1] for metrics, _ in folds] == [10, 30, 20]


def test_a_metric_covers_the_folds_that_have_it_even_with_fewer_classes():
    groups, (scores, labels) = torch.arange(20), items(40)
    first = collection(groups, scores[:20, :2], labels[:20])
    last = collection(groups, scores[20:], labels[20:])
    pooled, count = pool([(MetricCollection({}), 5), (first, 20), (last, 20)])
    assert pooled["Ratio"].table(count).toarray()[:, 1].tolist() == [0] * 5 + [1] * 40
    expected = [
        np.mean([roc_auc_score(labels[rows] == c, scores[rows, c]) for c in range(classes)])
        for rows, classes in ((slice(20), 2), (slice(20, 40), 3))
    ]
    assert float(pooled.compute()["Auroc"]) == pytest.approx(np.mean(expected))


def test_folds_that_differ_only_in_their_offsets_rank_at_chance():
    groups, folds = torch.arange(10), []
    for positives in (2, 8):  # The fold with more positives trained on fewer, and so says no.
        scores = torch.tensor([[0.0, -positives]]).expand(10, 2)
        folds.append((collection(groups, scores, (groups < positives).long()), 10))
    assert float(pool(folds)[0].compute()["Auroc"]) == 0.5
