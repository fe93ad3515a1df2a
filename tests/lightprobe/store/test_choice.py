"""Which layer is chosen, which are tied with it, and the score that is reported for the choice."""

import io
import json
import re
from copy import deepcopy
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import torch
from planted_rows import PLANTED_ROWS, PlantedRows, write_rows
from rich.console import Console
from sklearn.metrics import roc_auc_score
from wandb_files import offline_runs

import lightprobe
from lightprobe.cli import main
from lightprobe.store.choice import Scored, choose
from lightprobe.store.comparison import describe_models
from lightprobe.store.study import Study
from lightprobe.views.terminal import show_study
from probes.solvers.left_out import left_out_loss

pytestmark = pytest.mark.usefixtures("quick")


def study(name, overrides="", output="out"):
    settings = f"{PLANTED_ROWS} data.train=rows.csv backbone.name={name} output={output}"
    return lightprobe.run("table", [*settings.split(), *overrides.split()])


def printed(done):
    show_study(Study(done.output, done.folders), Console(file=(text := io.StringIO()), width=200))
    return text.getvalue()


def nested_by_hand(done):
    """AUROC and accuracy from the predictions of each fold's layer of lowest left-out loss."""
    aurocs, right = [], []
    for fold in range(5):
        losses = [cell["folds"][fold]["training"]["left_out_loss"] for cell in done.results]
        text = (done.folders[np.argmin(losses)] / "predictions.jsonl").read_text()
        lines = [line for line in map(json.loads, text.splitlines()) if line["fold"] == fold]
        said = [line["probabilities"]["yes"] for line in lines]
        aurocs += [roc_auc_score([line["gold"] == "yes" for line in lines], said)] * len(lines)
        right += [line["gold"] == line["predicted"] for line in lines]
    return np.mean(aurocs), np.mean(right)


def test_the_nested_score_leads_everywhere_and_each_cell_keeps_its_own():
    write_rows("rows.csv", 150)
    done = study("a_.5_.5_.5_.5_.5", "text_only=true")
    auroc, accuracy = nested_by_hand(done)
    saved = max(done.results, key=lambda cell: cell["metrics"]["auroc"])
    alone = saved["metrics"]["auroc"]
    assert abs(alone - auroc) > 0.01

    best = done.best
    assert best["id"] == saved["id"]
    assert best["nested"]["saved_metrics"] == saved["metrics"]
    assert (best["metrics"]["auroc"], best["metrics"]["accuracy"]) == pytest.approx(
        (auroc, accuracy), abs=0.002
    )
    auroc = best["metrics"]["auroc"]  # The predictions are rounded, which ties a few of them.
    low, high = best["intervals"]["auroc"]
    assert auroc - 0.18 < low < auroc - 0.08
    assert auroc + 0.08 < high < auroc + 0.18
    lead = best["text_only"]["difference"]
    assert lead["value"] == pytest.approx(auroc - saved["text_only"]["metrics"]["auroc"])
    assert np.mean(lead["interval"]) == pytest.approx(lead["value"], abs=0.02)

    [row] = done.summary.to_dict("records")
    assert (row["score"], row["low"], row["layer_score"]) == pytest.approx((auroc, low, alone))
    [row] = pd.read_csv("out/summary.csv").query("best_layer").to_dict("records")
    assert (row["auroc"], row["layer_score"]) == pytest.approx((auroc, alone))
    assert pd.read_csv("out/results.csv")["auroc"].max() == pytest.approx(alone)
    assert f"AUROC {auroc:.2f} (95% interval {low:.2f} to {high:.2f})" in (shown := printed(done))
    assert f"chosen, nested  {alone:.2f}" in shown
    assert f"reaches AUROC {auroc:.2f} ({low:.2f} to {high:.2f})" in done.report().read_text()

    for folder in done.folders:  # Without resamples, the saved layer's interval is moved.
        (folder / "resamples.safetensors").unlink()
    moved = np.array(saved["intervals"]["auroc"]) + auroc - alone
    assert study("a_.5_.5_.5_.5_.5", "text_only=true").best["intervals"]["auroc"] == pytest.approx(
        moved
    )


@pytest.mark.parametrize(
    "setting", ["protocol=paper data.cross_validate=true", "data.cross_validate=false"]
)
def test_dev_loss_chooses_under_paper_and_with_a_single_split(setting):
    write_rows("rows.csv", 150)
    done = study("b_.5_.5_.5_.5", f"{setting} data.folds=3" if "paper" in setting else setting)
    on_dev = min(done.results, key=lambda cell: cell["training"]["dev_loss"])
    assert on_dev != max(done.results, key=lambda cell: cell["metrics"]["auroc"])
    assert done.best == on_dev


@pytest.mark.slow
def test_wandb_gets_the_nested_score():
    write_rows("rows.csv", 60)
    done = study("d_1_1_1_1", "wandb.mode=offline")
    [summary] = (
        run["summary"] for run in offline_runs(Path.cwd()) if "best/auroc" in run["summary"]
    )
    assert summary["best/auroc"] == pytest.approx(nested_by_hand(done)[0])
    assert summary["best/layer_score"] == max(cell["metrics"]["auroc"] for cell in done.results)
    assert summary["best/auroc"] != summary["best/layer_score"]


def test_models_are_compared_across_their_tied_layers(capsys):
    """Layers 0 and 1 are equally good on the table, but only one of them reads the other file."""
    write_rows("rows.csv", 150)
    write_rows("other.csv", 150, source="other")
    base, tuned, weak = "base_5:5_5:0_0", "tuned_5:1.5_5:1.5_0", "weak_.8:-1_0_0"
    done = study(base, f"grid.backbone.name=[{base},{tuned},{weak}] data.transfer=[other.csv]")
    rows = pd.read_csv("out/summary.csv").query("best_layer").set_index("backbone.name")
    assert rows["tied_layers"].to_dict() == {base: "0, 1", tuned: "0, 1", weak: "0"}
    low, high = rows.loc[base, ["transfer:other.csv.tied_low", "transfer:other.csv.tied_high"]]
    assert (low, high) == pytest.approx((0.5, 1), abs=0.12)
    assert abs(np.subtract(*rows.loc[[base, tuned], "transfer:other.csv.auroc"])) > 0.1

    main(["compare", "out"])
    for text in (printed(done), done.report().read_text(), capsys.readouterr().out):
        for test in ("the test", "other.csv"):
            assert any(
                f"On {test}, across the tied layers, {first} is better than {weak} and cannot be "
                f"told from {second}." in text
                for first, second in [(base, tuned), (tuned, base)]
            )
    ranges = re.findall(r"that are tied get ([\d.]+) to (\d\.\d+)", printed(done))
    assert pytest.approx([low, high], abs=0.005) in [[*map(float, ends)] for ends in ranges]


def test_a_fold_chooses_from_all_its_rows_but_its_test_in_whole_groups():
    write_rows("rows.csv", 60)
    table = pd.read_csv("rows.csv").assign(pair=np.arange(60) // 2)
    table.to_csv("rows.csv", index=False)
    done = study("e_0_2", "data.group_column=pair data.standardise=false trainer.save_probe=false")
    assert done.best["nested"]["layers"] == [1] * 5
    encoded = PlantedRows("e_0_2").encode([Mock(string=text) for text in table["text"]], [1], "cpu")
    vectors = torch.cat([row.vectors[1] for row in encoded])
    targets = torch.tensor(pd.get_dummies(table["label"]).to_numpy())
    groups = torch.tensor(table["pair"])
    tested = pd.read_json(done.folders[1] / "predictions.jsonl", lines=True)
    for number, fold in enumerate(done.results[1]["folds"]):
        known = torch.tensor(~table["text"].isin(tested["text"][tested["fold"] == number]))
        expected = left_out_loss(vectors[known], targets[known], groups[known])
        assert fold["training"]["left_out_loss"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("settings", "loss"),
    [
        ("data.label_column=size", "left_out_loss"),
        ("probe.kind=mlp probe.hidden=4 trainer.max_epochs=1 trainer.min_steps=1", "dev_loss"),
    ],
)
def test_quantities_choose_by_left_out_rows_and_an_mlp_by_dev_loss(settings, loss):
    write_rows("rows.csv", 60)
    table = pd.read_csv("rows.csv")
    table.assign(size=(table["label"] == "yes") + table.index / 1000).to_csv("rows.csv")
    done = study("f_1_1_1", f"{settings} data.folds=3 trainer.save_probe=false")
    losses = [[fold["training"][loss] for fold in cell["folds"]] for cell in done.results]
    assert done.best["nested"]["layers"] == np.argmin(losses, axis=0).tolist()


def test_only_the_same_rows_of_a_transfer_file_are_paired():
    """A limit samples the file by seed, so two tests can differ in nothing but their rows."""
    write_rows("rows.csv", 200)
    write_rows("test.csv", 40, source="held")
    write_rows("other.csv", 400, source="other")
    settings = "data.test=test.csv data.transfer=[other.csv] data.limit=60 grid.data.seed=[0,1]"
    done, test = study("g_1", settings), "transfer:other.csv"
    first, second = map(Scored.stored, done.results, done.folders)
    assert first.results.provenance.test_set == second.results.provenance.test_set
    assert first.scores(test).units == second.scores(test).units

    def leads(results):
        """With resamples that move as the first's do, which makes a small lead clear if paired."""
        behind = deepcopy(results)
        behind.other_tests[test].metrics["auroc"] = first.score(test) - 0.1
        rival = Scored(behind, {test: first.resampled(test) - 0.1})
        sentences = describe_models({"a": choose([[first]]), "b": choose([[rival]])})
        return "On other.csv, a is better than b." in sentences

    assert leads(first.results)
    assert not leads(second.results)
