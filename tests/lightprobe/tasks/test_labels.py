import csv
import itertools
from pathlib import Path

import numpy as np
import pytest
import torch

import lightprobe
from backbones import UserError
from datamodules import TensorDataModule, load_table

STEMS = ["".join(letters) for letters in itertools.product("bcdfghjk", "aeiou", "lmnpr")]
TENSORS = {"trainer.lr": 0.05, "trainer.max_epochs": 5, "trainer.min_steps": 1, "scores": []}


def save_table(rows, header=("Text", "Label")):
    with Path("table.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([header, *rows])
    return "task=label data.train=table.csv output=out trainer.max_epochs=10"


def test_a_spreadsheets_table_gives_a_result_with_baseline_and_interval(quick):
    rows = [
        (f"they {stem}{end}.", name)
        for stem in STEMS
        for end, name in (("ted", "past"), ("ing", "now"))
    ]
    settings = "data.cross_validate=false scores=[dibs,online,curve] controls=[shuffle,word_type]"
    results = quick(save_table(rows), settings)
    assert results["intervals"]["accuracy"][0] > 0.9 > results["baselines"]["majority"]
    assert [results["counts"][f"{split}_examples"] for split in ("train", "dev", "test")] == [
        320,
        40,
        40,
    ]
    assert any("split at random" in note for note in results["notes"])
    assert lightprobe.load_probe("out").label(["they waited.", "they sing."]) == ["past", "now"]


def test_a_marked_word_is_labelled_apart_from_its_sentence(quick):
    rows = [(f"{s}ted and {s}ing", end, f"{s}{end}") for s in STEMS for end in ("ted", "ing")]
    results = quick(save_table(rows, ("text", "label", "span")))
    assert results["metrics"]["accuracy"] == 1
    assert results["baselines"]["most_frequent_tag"] == 0.5


def test_large_quantities_are_learned_as_fast_as_small_ones(quick):
    rows = [
        (stem + end, year) for stem in STEMS for end, year in (("ted", "1900,5"), ("ing", "2000"))
    ]
    results = quick(save_table(rows), "scores=[online]")
    assert results["headline"] == "mse"
    assert results["metrics"]["mse"] < 0.05 * results["baselines"]["mean"]
    assert results["metrics"]["compression"] > 1
    assert lightprobe.load_probe("out").label(["sing"]) == pytest.approx([2000], abs=15)
    with pytest.raises(UserError, match="variational needs classes"):
        quick(save_table(rows), "scores=[variational]")


def test_ones_own_tensors_are_probed_as_classes_or_as_quantities():
    vectors = np.random.default_rng(0).normal(size=(500, 6))
    signs = lightprobe.probe_tensors(
        vectors, vectors[:, 0] > 0, TENSORS | {"controls": ["shuffle"]}
    )
    assert (
        signs["metrics"]["accuracy"]
        > 0.9
        > 0.7
        > signs["controls"]["shuffle"]["metrics"]["accuracy"]
    )
    splits = dict(zip(("train", "dev", "test"), np.split(vectors, [300, 400]), strict=True))
    sums = lightprobe.probe_tensors(splits, {k: part.sum(1) for k, part in splits.items()}, TENSORS)
    assert sums["metrics"]["mse"] < 0.05 * sums["baselines"]["mean"]
    with pytest.raises(UserError, match=r"\[500, 6\] and \[3\]"):
        lightprobe.probe_tensors(vectors, [0, 1, 0])


def test_a_probe_of_marked_words_labels_only_marked_words(quick):
    rows = [(f"{s}ted and {s}ing", end, f"{s}{end}") for s in STEMS for end in ("ted", "ing")]
    results = quick(save_table(rows, ("text", "label", "span")))
    assert results["metrics"]["accuracy_unseen"] == 1
    probe = lightprobe.load_probe("out")
    assert probe.label(["waited and sing"] * 2, spans=["sing", (0, 6)]) == ["ing", "ted"]
    with pytest.raises(UserError, match="one span for each text"):
        probe.label(["waited and sing"])


@pytest.mark.parametrize(
    ("scale", "offset", "precision"), [(1e-6, 0, "float32"), (1, 2000, "bfloat16")]
)
def test_the_labels_units_do_not_change_the_fit(scale, offset, precision):
    vectors = torch.randn(400, 4, generator=torch.Generator().manual_seed(0), requires_grad=True)
    settings = TENSORS | {"trainer.precision": precision}
    results = lightprobe.probe_tensors(vectors, vectors[:, 0] * scale + offset, settings)
    assert results["metrics"]["mse"] < 0.02 * results["baselines"]["mean"]


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor])
def test_a_tensor_datamodule_takes_labels_in_any_container(convert):
    vectors = dict.fromkeys(("train", "dev", "test"), torch.eye(4))
    assert TensorDataModule(vectors, dict.fromkeys(vectors, convert([0, 1, 1, 0]))).classes == [
        "0",
        "1",
    ]
    assert not TensorDataModule(vectors, dict.fromkeys(vectors, convert([0.5, 1, 2, 3]))).classes


def test_offsets_count_a_texts_leading_spaces(tmp_path):
    (path := tmp_path / "t.csv").write_text("label,start,end,text\n" + "x,2,5,  cat sat\n")
    assert load_table(path, path, path, sound=False).splits["train"][0].marked == "cat"
