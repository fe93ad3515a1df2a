"""Which layer is chosen, which are tied with it, and the score that is reported for the choice."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from planted_rows import PLANTED_ROWS, write_rows
from rich.console import Console
from sklearn.metrics import roc_auc_score
from wandb_files import offline_runs

import lightprobe
from lightprobe.cli import main
from lightprobe.store.study import Study
from lightprobe.views.terminal import show_study

pytestmark = pytest.mark.usefixtures("quick")


def study(name, overrides="", output="out"):
    settings = f"{PLANTED_ROWS} data.train=rows.csv backbone.name={name} output={output}"
    return lightprobe.run("table", [*settings.split(), *overrides.split()])


def printed(done):
    show_study(Study(done.output, done.folders), Console(file=(text := io.StringIO()), width=200))
    return text.getvalue()


def nested_by_hand(done):
    """AUROC and accuracy from the predictions of the layer with each fold's lowest dev loss."""
    aurocs, right = [], []
    for fold in range(5):
        losses = [cell["folds"][fold]["training"]["dev_loss"] for cell in done.results]
        text = (done.folders[np.argmin(losses)] / "predictions.jsonl").read_text()
        lines = [line for line in map(json.loads, text.splitlines()) if line["fold"] == fold]
        said = [line["probabilities"]["yes"] for line in lines]
        aurocs += [roc_auc_score([line["gold"] == "yes" for line in lines], said)] * len(lines)
        right += [line["gold"] == line["predicted"] for line in lines]
    return np.mean(aurocs), np.mean(right)


def test_the_nested_score_leads_everywhere_and_each_cell_keeps_its_own():
    write_rows("rows.csv", 150)
    done = study("c_.5_.5_.5_.5_.5", "text_only=true")
    auroc, accuracy = nested_by_hand(done)
    saved = max(done.results, key=lambda cell: cell["metrics"]["auroc"])
    alone = saved["metrics"]["auroc"]
    assert abs(alone - auroc) > 0.01

    best = done.best
    assert best["id"] == saved["id"]
    assert best["nested"]["saved_metrics"] == saved["metrics"]
    assert (best["metrics"]["auroc"], best["metrics"]["accuracy"]) == pytest.approx(
        (auroc, accuracy)
    )
    low, high = best["intervals"]["auroc"]
    assert auroc - 0.15 < low < auroc - 0.07
    assert auroc + 0.07 < high < auroc + 0.15
    lead = best["text_only"]["difference"]
    assert lead["value"] == pytest.approx(auroc - saved["text_only"]["metrics"]["auroc"])
    assert np.mean(lead["interval"]) == pytest.approx(lead["value"], abs=0.02)

    [row] = done.summary.to_dict("records")
    assert (row["score"], row["low"], row["layer_score"]) == pytest.approx((auroc, low, alone))
    [row] = pd.read_csv("out/summary.csv").query("best_layer").to_dict("records")
    assert (row["auroc"], row["layer_score"]) == pytest.approx((auroc, alone))
    assert pd.read_csv("out/results.csv")["auroc"].max() == pytest.approx(alone)
    assert f"{auroc:.4f}  {low:.4f} to {high:.4f}" in (shown := printed(done))
    assert f"chosen, nested  {alone:.4f}" in shown
    assert f"reaches auroc {auroc:.4f} ({low:.4f} to {high:.4f})" in done.report().read_text()

    for folder in done.folders:  # Without resamples, the saved layer's interval is moved.
        (folder / "resamples.safetensors").unlink()
    moved = np.array(saved["intervals"]["auroc"]) + auroc - alone
    assert study("c_.5_.5_.5_.5_.5", "text_only=true").best["intervals"]["auroc"] == pytest.approx(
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
    assert f"On other.csv, the tied get auroc {low:.4f} to {high:.4f}." in printed(done)


@pytest.mark.slow
def test_a_planted_best_layer_is_found_at_300_rows():
    write_rows("rows.csv", 300)
    found = {"folds": 0, "dev": 0}
    for seed in range(15):
        done = study(f"{seed}_.6_.6_.9_.6_.6_.6", "trainer.save_probe=false", f"out{seed}")
        found["folds"] += done.best["provenance"]["layer"] == 2
        found["dev"] += (
            np.argmin([cell["folds"][0]["training"]["dev_loss"] for cell in done.results]) == 2
        )
    assert found["folds"] >= 13
    assert found["dev"] <= found["folds"] - 3  # One split's dev rows, as a control.


@pytest.mark.slow
def test_the_nested_score_of_noise_is_at_chance_where_the_best_layers_is_not():
    write_rows("rows.csv", 60)
    runs = [
        study(f"{seed}{'_0' * 8}", "trainer.save_probe=false", f"out{seed}").best
        for seed in range(8)
    ]
    assert np.mean([best["nested"]["saved_metrics"]["auroc"] for best in runs]) > 0.59
    assert np.mean([best["metrics"]["auroc"] for best in runs]) == pytest.approx(0.5, abs=0.05)
    ends = [best["intervals"]["auroc"] for best in runs]
    at_chance = [best for best, (low, high) in zip(runs, ends, strict=True) if low < 0.5 < high]
    assert len(at_chance) >= 7
    for best in at_chance:
        [warning] = (found for found in best["warnings"] if found["code"] == "not_above_baseline")
        assert f"{best['metrics']['auroc']:.3f}" in warning["message"]
