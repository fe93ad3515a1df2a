"""`Trainer.predict` gives what a test gives, and reads no labels."""

import subprocess
import sys

import pytest
import torch
from synthetic import REPOSITORY, NoiseLayers, blobs, trainer
from torch import nn

import probes
from datamodules import TreeDataModule, load_treebank
from probes import Member, feed_forward

INPUTS = ("features", "lengths", "ids", "punctuation", "bags")
FAMILIES = {
    "classifier": (probes.ClassifierProbe, 5),
    "binary": (probes.BinaryProbe, 1),
    "regression": (probes.RegressionProbe, 1),
    "distance": (probes.DistanceProbe, 3),
    "depth": (probes.DepthProbe, 3),
    "parse": (lambda members: probes.ParseProbe(members, rank=3, root=0, mean_length=8), 43),
}


@pytest.fixture(scope="module")
def batches():
    data = TreeDataModule(load_treebank("sample"), NoiseLayers("predict"), min_steps=1)
    data.prepare_data()
    data.setup("test")
    return [
        {**batch, "heads": torch.zeros_like(batch["labels"][0]), "labels": batch["labels"].long()}
        for batch in data.test_dataloader()
    ]


def unlabelled(batches):
    return [{key: batch[key] for key in INPUTS if key in batch} for batch in batches]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_predicts_without_labels_what_it_does_in_a_test(family, batches):
    make, outputs = FAMILIES[family]
    probe = make([Member(feed_forward([4, outputs], seed)) for seed in range(2)])
    trainer().test(probe, iter(batches), verbose=False)
    tested, probe.predictions = probe.predictions, []
    by_batch = trainer().predict(probe, iter(unlabelled(batches)))
    torch.testing.assert_close(probe.predictions, tested)
    assert [len(answers) for answers in by_batch] == [2] * len(batches)
    assert by_batch[0][0].keys() == tested[0].keys()
    name = next(iter(tested[0]))
    assert not torch.equal(tested[0][name], tested[1][name])


def test_a_datamodule_predicts_its_test_split_in_order():
    data, probe = blobs(10, standardise=False), probes.ClassifierProbe(nn.Identity())
    trainer().predict(probe, datamodule=data)
    assert probe.predictions[0]["label"].tolist() == data.splits["test"].labels[0].tolist()


def test_an_attention_probe_predicts_for_each_token_too():
    network = nn.Sequential(probes.AttentionPooling(4), feed_forward([4, 2]))
    batch = {"features": torch.ones(1, 6, 4), "bags": torch.tensor([2, 4])}
    batch |= {"ids": torch.tensor([1, 0]), "lengths": torch.tensor([1, 1])}
    trainer().predict(probe := probes.ClassifierProbe(network), iter([batch]))
    assert probe.predictions[0]["token_weights"].tolist() == [0.25] * 4 + [0.5] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        ("networks.layers networks.products networks.trees", "lightning torchmetrics scipy"),
        ("metrics.intervals", "torch"),
    ],
)
def test_what_is_read_back_imports_nothing_of_training(modules, absent):
    imports = ", ".join(f"probes.{name}" for name in modules.split())
    command = [sys.executable, "-c", f"import sys, {imports}; print(*sys.modules)"]
    loaded = set(subprocess.check_output(command, cwd=REPOSITORY, text=True).split())
    assert "numpy" in loaded
    assert not loaded & set(absent.split())
