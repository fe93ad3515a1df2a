"""What a cross-validated table saves and transfers."""

import json
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import load_file
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler
from spelt_vectors import SPELT, WIDTH

import lightprobe
from backbones import UserError
from datamodules.tables.text_features import text_features
from lightprobe.models import source_of
from lightprobe.store.choice import other_test_key
from lightprobe.store.files import RESAMPLES
from lightprobe.tasks.base import make_task

pytestmark = pytest.mark.usefixtures("quick")
BARE = ["text_only=false", "data.folds=3"]


def write(name, rows, seed=0, first_group=0):
    """Each text spells its own vector. Rows come in groups of three."""
    labels = np.arange(rows) % 2
    vectors = np.random.default_rng(seed).normal(size=(rows, WIDTH))
    vectors[:, :3] += labels[:, None]
    vectors = vectors.round(2)
    texts = ["_".join(map(str, vector)) for vector in vectors]
    groups = first_group + np.arange(rows) // 3
    pd.DataFrame({"text": texts, "label": labels, "kin": groups}).to_csv(name, index=False)
    return vectors, labels


def run(*overrides):
    [results] = lightprobe.run(SPELT, list(overrides)).results
    return results


def lines(name):
    return pd.DataFrame(map(json.loads, Path("out", name).read_text().splitlines()))


def chances(frame):
    return np.array([by_class["1"] for by_class in frame["probabilities"]])


def test_the_saved_and_transferred_probe_is_the_optimum_on_all_rows_at_the_median_penalty():
    vectors, labels = write("a.csv", 150, seed=2)
    others, gold = write("b.csv", 60, seed=1, first_group=40)
    results = run(
        "data.transfer=[b.csv,a.csv]", "controls=[shuffle]", "data.false_positive_rate=0.1"
    )
    penalties = [fold["training"]["penalty"] for fold in results["folds"]]
    assert results["training"]["penalty"] == median(penalties) != penalties[0]

    scaler = StandardScaler().fit(vectors)
    oracle = LogisticRegression(C=1 / (median(penalties) * 150), tol=1e-8)
    wanted = oracle.fit(scaler.transform(vectors), labels).predict_proba(scaler.transform(others))
    probe, transferred = lightprobe.load_probe("out"), lines("transfer_predictions.jsonl")
    assert probe(others).softmax(-1).numpy() == pytest.approx(wanted, abs=0.015)
    first = lines("predictions.jsonl").query("fold == 0")
    without = ~pd.read_csv("a.csv")["text"].isin(first["text"]).to_numpy()
    oracle.fit(scaler.transform(vectors[without]), labels[without])
    assert abs(oracle.predict_proba(scaler.transform(others)) - wanted).max() > 0.1
    said = chances(transferred[transferred["test"] == "transfer:b.csv"])
    assert said == pytest.approx(wanted[:, 1], abs=0.015)
    difference = vectors[labels == 1].mean(0) - vectors[labels == 0].mean(0)
    assert probe.edits.mean_difference.numpy() == pytest.approx(difference, abs=1e-3)

    tests = results["other_tests"]
    assert list(tests) == ["transfer:b.csv", "transfer:a.csv", "unseen:b.csv"]
    transfer = tests["transfer:b.csv"]
    assert transfer["metrics"]["auroc"] == pytest.approx(roc_auc_score(gold, said), abs=2e-3)
    assert transfer["controls"]["shuffle"]["difference"]["value"] > 0
    # Groups 40 to 49 are in the table, whichever fold tests them.
    assert results["counts"]["unseen:b.csv_examples"] == 30

    # The saved threshold has every negative behind it, and the transfer's recall is at that one.
    assert probe.record.threshold == results["training"]["threshold"]
    assert probe.record.threshold_negatives == results["training"]["threshold_negatives"] == 75
    recall = (said[gold == 1] > probe.threshold).mean()
    assert transfer["metrics"]["recall_at_fpr"] == pytest.approx(recall)
    by_fold = [fold["training"] for fold in results["folds"]]
    tested = lines("predictions.jsonl")
    is_negative = (tested["gold"] == "0").to_numpy()
    others_negatives = 75 - np.bincount(tested["fold"][is_negative])
    assert [fold["threshold_negatives"] for fold in by_fold] == others_negatives.tolist()
    odds = torch.from_numpy(chances(tested)).logit().numpy()
    flagged = odds > np.array([fold["threshold"] for fold in by_fold])[tested["fold"]]
    assert results["metrics"]["recall_at_fpr"] == pytest.approx(flagged[~is_negative].mean())
    assert results["metrics"]["false_positive_rate"] == pytest.approx(flagged[is_negative].mean())

    # The table itself gets its cross-validated scores, never those of the probe that saw it.
    for key in ("metrics", "intervals", "baselines"):
        assert tests["transfer:a.csv"][key] == results[key]
    resamples = load_file("out/" + RESAMPLES)
    assert (resamples[other_test_key("transfer:a.csv")] == resamples["auroc"]).all()
    diagonal = transferred[transferred["test"] == "transfer:a.csv"]
    assert chances(diagonal).tolist() == chances(tested).tolist()
    assert results["counts"]["transfer:a.csv_examples"] == 150
    assert "transfer:a.csv" not in {warning.get("test") for warning in results["warnings"]}


def test_the_text_only_baseline_of_a_transfer_is_fitted_to_all_rows_too():
    _, labels = write("a.csv", 60)
    _, gold = write("b.csv", 40, seed=1, first_group=100)
    overrides = ["data.transfer=[b.csv]", "data.folds=3", "trainer.save_probe=false"]
    found = run(*overrides)["other_tests"]["transfer:b.csv"]["text_only"]["metrics"]["log_loss"]
    assert not Path("out/probe.safetensors").exists()
    task = make_task(lightprobe.load_config(SPELT, overrides))
    features = text_features({"train": task.table.rows, "b": task.table.splits["transfer:b.csv"]})
    folds = [*task.folds([source_of(task.config)], ())]
    for data in folds:
        data.setup()
    penalty = median(next(task.rival_baselines(None)[0].fits(data)).penalty for data in folds)
    oracle = LogisticRegression(C=1 / (penalty * 60), tol=1e-8).fit(features["train"], labels)
    said = oracle.predict_proba(features["b"])[np.arange(40), gold]
    assert found == pytest.approx(-np.log2(said).mean(), abs=2e-3)


@pytest.mark.parametrize(
    ("overrides", "left_out"),
    [
        (["probe.solver=means"], []),
        (["probe.solver=adam_fixed", "trainer.max_epochs=1"], []),
        (["probe.solver=adam", "trainer.max_epochs=1"], ["dev"]),
        (["protocol=paper", "data.cross_validate=true", "data.standardise=true"], ["dev", "test"]),
    ],
)
def test_only_adam_keeps_a_dev_share_and_only_paper_a_test(overrides, left_out):
    vectors, _ = write("a.csv", 60)
    run(*BARE, *overrides)
    first = make_task(lightprobe.load_config(SPELT, [*BARE, *overrides])).table.fold
    trained_on = np.delete(vectors, [row for split in left_out for row in first[split]], axis=0)
    assert lightprobe.load_probe("out").mean.numpy() == pytest.approx(trained_on.mean(0), abs=1e-3)


def test_effort_is_measured_once_in_blocks_of_whole_groups():
    write("a.csv", 45)
    effort = ["scores=[online,curve,sdl]", "headline=online_bits", "trainer.save_probe=false"]
    done = lightprobe.run(SPELT, [*BARE, *effort, "grid.backbone.layer=[0,1]"])
    results = done.results[0]
    assert done.best["metrics"]["online_bits"] == pytest.approx(results["metrics"]["online_bits"])
    for name in ("online_bits", "curve_sum", "sdl_bits"):
        assert [name in fold["metrics"] for fold in results["folds"]] == [True, False, False]
        assert results["metrics"][name] == results["folds"][0]["metrics"][name]
    sizes = [point["examples"] for point in results["curves"]["online"]]
    assert sizes == [3, 6, 12, 27]
    assert results["baselines"]["uniform_bits"] == 27


@pytest.mark.parametrize(("protocol", "is_whole"), [("sound", True), ("paper", False)])
def test_no_block_shares_a_group_with_the_portion_before_it(protocol, is_whole):
    write("a.csv", 90)
    task = make_task(lightprobe.load_config(SPELT, [f"protocol={protocol}"]))
    data = next(task.folds([source_of(task.config)], ()))
    data.setup()

    def groups(start, stop):
        return {group for batch in data.block(start, stop) for group in batch["groups"].tolist()}

    shared = [groups(0, cut) & groups(cut, data.train_size) for cut in data.cuts[:-1]]
    assert len(shared) > 15
    assert any(shared) != is_whole


def test_a_threshold_may_exist_where_the_folds_have_too_few_negatives_for_a_recall():
    write("a.csv", 210)
    results = run(*BARE)
    assert "recall_at_fpr" not in results["metrics"]
    assert lightprobe.load_probe("out").record.threshold_negatives == 105
    assert any("no recall_at_fpr" in note for note in results["notes"])
    with pytest.raises(UserError, match=r"no recall_at_fpr.* takes 99 negatives"):
        run(*BARE, "headline=recall_at_fpr", "output=other")


def test_a_bar_shows_the_text_only_baseline(capsys):
    write("a.csv", 60)
    run("data.folds=3")
    assert capsys.readouterr().err.count("Trained the text-only baseline") >= 3


def test_the_final_fit_is_not_tested_on_a_file_of_its_own_rows():
    write("a.csv", 150)
    pd.read_csv("a.csv")[:40].to_json("part.jsonl", orient="records", lines=True)
    results = run("data.transfer=[part.jsonl,a.csv]", *BARE)
    assert list(results["other_tests"]) == ["transfer:a.csv"]
    assert results["counts"]["transfer:part.jsonl_copies_of_train"] == 40
