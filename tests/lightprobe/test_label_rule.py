"""Tables and tensors read labels by one rule, and close the same leaks."""

import numpy as np
import pandas as pd
import pytest

import lightprobe
from backbones import UserError
from datamodules import load_table

VECTORS = np.random.default_rng(0).normal(size=(120, 4))


def of_tensors(labels, label_type):
    overrides = {"data.label_type": label_type}
    return sorted(
        lightprobe.probe_tensors(VECTORS, labels, overrides, return_probe=True)[1].classes
    )


def of_table(labels, label_type):
    source = pd.DataFrame({"text": [f"t{n}" for n in range(120)], "label": labels})
    rows = load_table(source, label_type=label_type).splits["train"]
    return sorted({row.label for row in rows if isinstance(row.label, str)})


@pytest.mark.parametrize("read", [of_table, of_tensors])
@pytest.mark.parametrize(
    ("labels", "label_type", "classes"),
    [
        (range(1900, 2020), "auto", []),
        (["Pos", "pos", "pos", "NEG", "neg", "NEG"], "auto", ["NEG", "pos"]),
        (["Pos", "pos", "neg"], "classes", ["Pos", "neg", "pos"]),
        (["A", "a", "b"], "auto", ["A", "a", "b"]),
        ([0.0, 1.0], "auto", ["0.0", "1.0"]),
        (["1.0", "1", "1", "0", "NA", "2"], "auto", ["0", "1", "2"]),
        ([1, 2, 3], "numbers", []),
        (range(24), "classes", sorted(map(str, range(24)))),
    ],
)
def test_labels_are_classes_or_quantities_by_one_rule(read, labels, label_type, classes):
    assert read(list(labels) * (120 // len(labels)), label_type) == classes


@pytest.mark.parametrize("read", [of_table, of_tensors])
@pytest.mark.parametrize("labels", [range(24), range(1, 31), ["0,3", "2", "1,12"]])
def test_labels_that_may_be_ids_or_quantities_must_be_settled(read, labels):
    with pytest.raises(UserError, match=r"data.label_type=classes or data.label_type=numbers"):
        read(list(labels) * (120 // len(labels)), "auto")


def test_tensors_drop_training_copies_of_the_test():
    random = np.random.default_rng(0)
    vectors, coins = random.normal(size=(450, 400)), random.integers(2, size=450)
    results = lightprobe.probe_tensors(
        {"train": vectors[:300], "test": vectors[150:]}, {"train": coins[:300], "test": coins[150:]}
    )
    assert results["counts"]["train_copies_of_test"] == 150
    assert results["metrics"]["auroc"] == pytest.approx(0.5, abs=0.1)


def test_a_limit_samples_sorted_tensors():
    labels = np.arange(120) >= 60
    vectors = VECTORS + 9 * labels[:, None]
    results = lightprobe.probe_tensors(vectors, labels, {"data.limit": 20})
    assert (results["counts"]["train_examples"], results["metrics"]["auroc"]) == (20, 1)


@pytest.mark.parametrize(
    "override", ["data.source_column=site", "data.background=texts.txt", "data.cross_validate=true"]
)
def test_tensors_refuse_the_keys_of_a_table(override):
    with pytest.raises(UserError, match=f"{override.partition('=')[0]} has no effect on tensors"):
        lightprobe.probe_tensors(VECTORS, [0, 1] * (len(VECTORS) // 2), [override])
