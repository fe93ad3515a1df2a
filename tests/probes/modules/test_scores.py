"""What a test gives. The networks are identities, so that the features are the outputs."""

import math

import numpy as np
import pytest
import torch
from sklearn import metrics as oracle
from synthetic import trainer
from torch import nn
from torchmetrics import MetricCollection

from probes import BinaryProbe, ClassifierProbe, Member, RegressionProbe
from probes.metrics.summed import Ratio
from probes.modules.classifier import MAX_RANKED_CLASSES


def batches(outputs, labels, **extras):
    """outputs: [words, size]. labels: [words], or [label sets, words]."""
    return [
        {"features": outputs[None, ids], "labels": labels.view(-1, len(outputs))[:, ids]}
        | {"ids": ids, "lengths": torch.ones_like(ids)}
        | {name: values[ids] for name, values in extras.items()}
        for ids in torch.arange(len(outputs)).split(64)
    ]


def scores_of(probe, data):
    trainer().test(probe, iter(data), verbose=False)
    return probe.scores[0]


def logits_and_labels(classes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(classes, (200,), generator=generator)
    return torch.randn(200, classes, generator=generator) + torch.eye(classes)[labels], labels


@pytest.mark.parametrize("classes", [2, 5])
def test_a_classifiers_scores_match_scikit_learn(classes):
    (logits, gold), probe = logits_and_labels(classes), ClassifierProbe(nn.Identity())
    chances, predicted = logits.double().softmax(-1), logits.argmax(-1)
    ranked = chances[:, 1] if classes == 2 else chances
    assert scores_of(probe, batches(logits, gold)) == pytest.approx(
        {
            "accuracy": oracle.accuracy_score(gold, predicted),
            "f1_macro": oracle.f1_score(gold, predicted, average="macro"),
            "log_loss": oracle.log_loss(gold, chances) / math.log(2),
            "auroc": oracle.roc_auc_score(gold, ranked, multi_class="ovr"),
        }
    )
    assert probe.resampled[0].keys() == probe.scores[0].keys()
    torch.testing.assert_close(probe.predictions[0]["probabilities"], chances.float())
    torch.testing.assert_close(probe.predictions[0]["probability"], chances.amax(-1).float())


def test_gaps_unseen_labels_and_classes_that_are_never_gold():
    (logits, gold), probe = logits_and_labels(5), ClassifierProbe(nn.Identity())
    gold[gold == 2], gold[:70] = 5, -1
    scores = scores_of(probe, data := batches(logits, gold))
    said = {"y_true": gold[70:], "y_pred": logits[70:].argmax(-1), "average": "macro"}
    assert scores["f1_macro"] == pytest.approx(oracle.f1_score(**said, labels=[0, 1, 3, 4, 5]))
    assert scores["f1_macro"] > oracle.f1_score(**said)
    assert scores["log_loss"] == pytest.approx(probe.measure(data).mean.item())
    assert scores_of(probe, batches(logits, torch.full_like(gold, -1))) == {}


def test_too_many_classes_are_not_ranked():
    probe = ClassifierProbe(nn.Identity())
    scores = scores_of(probe, batches(*logits_and_labels(MAX_RANKED_CLASSES + 1)))
    assert scores.keys() == {"accuracy", "f1_macro", "log_loss"}
    assert probe.predictions[0].keys() == {"label", "probability"}


def test_thresholds_come_from_each_members_dev_negatives():
    (dev, dev_gold), (logits, gold) = logits_and_labels(2, seed=1), logits_and_labels(2)
    probe = ClassifierProbe([Member(nn.Identity(), labels=labels) for labels in (0, 1)])
    data = batches(logits, gold.repeat(2, 1))
    assert "recall_at_fpr" not in scores_of(probe, data)
    probe.set_thresholds(batches(dev, torch.stack([dev_gold, 2 * dev_gold - 1])), 0.1)
    negatives = dev.double().diff()[dev_gold == 0, 0]
    lowest = negatives.sort().values[-((len(negatives) + 1) // 10)]
    assert probe.thresholds == {0: (lowest, len(negatives))}
    scores, yes = scores_of(probe, data), logits.double().diff()[:, 0] > lowest
    rates = oracle.confusion_matrix(gold, yes, normalize="true")[:, 1]
    assert [scores["false_positive_rate"], scores["recall_at_fpr"]] == pytest.approx(rates)
    assert not probe.scores[1].keys() & {"false_positive_rate", "recall_at_fpr"}
    probe.set_thresholds(batches(torch.zeros(200, 3), gold.repeat(2, 1)), 0.1)
    assert not probe.thresholds
    with pytest.raises(ValueError, match="under 1"):
        probe.set_thresholds(data, 5)


@pytest.mark.parametrize(("logit", "label"), [(math.nan, 1), (0.0, 0), (0.0, -1)])
def test_no_threshold_is_tuned_without_positives_or_finite_logits(logit, label):
    probe, usual = BinaryProbe(nn.Identity()), batches(torch.eye(4, 1), torch.tensor([1, 0, 0, 0]))
    probe.trainer = trainer()
    probe.tune_thresholds(usual)
    assert scores_of(probe, usual)["f1_tuned"] == 1
    probe.tune_thresholds(batches(torch.full((4, 1), logit), torch.full((4,), label)))
    assert "f1_tuned" not in scores_of(probe, usual)


def test_measuring_leaves_each_part_of_a_network_in_its_own_mode():
    frozen, other = nn.Dropout().eval(), nn.Dropout()
    probe = ClassifierProbe(nn.Sequential(frozen, other))
    probe.trainer = trainer()
    probe.measure(batches(*logits_and_labels(2)))
    assert (probe.training, frozen.training, other.training) == (True, False, True)


def test_a_binary_probe_weighs_its_sampled_negatives():
    logits, gold = logits_and_labels(2)
    logits, weights, gold[:70] = logits.diff().round(), torch.linspace(1, 9, 200), -1
    data = batches(logits, gold, weights=weights, groups=torch.arange(200) // 7)
    scores = scores_of(BinaryProbe(nn.Identity()), data)
    said, test_weights = (
        (gold[70:], logits[70:, 0].double().sigmoid()),
        weights.where(gold == 0, 1)[70:],
    )
    assert scores["auroc"] == pytest.approx(oracle.roc_auc_score(*said, sample_weight=test_weights))
    assert scores["auroc"] != pytest.approx(oracle.roc_auc_score(*said))
    nats = oracle.log_loss(*said, sample_weight=test_weights)
    assert scores["log_loss"] == pytest.approx(nats / math.log(2))


@pytest.mark.parametrize(("mean", "scale"), [(0, 1), (2000, 0.01), (1e7, 3), (0, 1e-25)])
def test_r2_matches_scikit_learn_at_any_mean_and_scale(mean, scale):
    gold, noise = torch.randn(2, 200, generator=torch.Generator().manual_seed(0))
    gold, values = mean + scale * gold, mean + scale * (gold + noise / 2)
    scores = scores_of(RegressionProbe(nn.Identity(), whole=False), batches(values[:, None], gold))
    assert scores["r2"] == pytest.approx(oracle.r2_score(gold.double(), values.double()), rel=1e-9)


def test_constant_targets_have_no_r2_and_a_constant_draw_does_not_blow_up():
    probe, values = RegressionProbe(nn.Identity(), whole=False), torch.zeros(7, 1)
    assert "r2" not in scores_of(probe, batches(values, torch.full((7,), 0.1)))
    scores_of(probe, batches(values[:6], torch.tensor([0.1, 0.7], dtype=torch.float64).repeat(3)))
    assert np.abs(probe.resampled[0]["r2"]).max() < 100


class CountsHits(ClassifierProbe):
    def make_metrics(self):
        return MetricCollection({"hits": Ratio(), "never_updated": Ratio()}, compute_groups=False)

    def score(self, member, output, metrics):
        answers = self.predict(output.values, output.batch)
        hits = answers["label"] == output.labels
        metrics["hits"].update(output.batch["ids"], hits, output.labels >= 0)
        return answers


def test_a_subclass_is_scored_by_the_metrics_that_it_updates():
    logits, gold = logits_and_labels(3)
    scores = scores_of(CountsHits(nn.Identity()), batches(logits, gold))
    assert scores == {"hits": oracle.accuracy_score(gold, logits.argmax(-1))}
