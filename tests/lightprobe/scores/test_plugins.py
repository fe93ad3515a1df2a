"""Scores, metrics and warnings from outside the package."""

import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from synthetic import QUICK, REPOSITORY
from torchmetrics import MetricCollection
from wandb_files import offline_runs

import lightprobe
from backbones import UserError
from lightprobe import Baseline, Curve, Metric, Outcome, Score, TaggingTask
from lightprobe.cli import main
from lightprobe.config import registry
from lightprobe.tasks.targets import Tags
from probes.metrics.summed import Ratio

EXAMPLE = REPOSITORY / "examples" / "overfit_score.py"
pytestmark = pytest.mark.usefixtures("quick")


@pytest.fixture(autouse=True)
def _nothing_stays_registered(monkeypatch):
    for name in ("TASKS", "SCORES", "METRICS", "WARNINGS"):
        monkeypatch.setattr(registry, name, getattr(registry, name).copy())
    monkeypatch.setattr("lightprobe.config.plugins._LOADED", {})


@pytest.mark.slow
def test_the_example_score_shows_in_the_terminal_the_csv_wandb_and_the_report(capsys):
    assert len(EXAMPLE.read_text().splitlines()) < 40
    overrides = {
        "plugins": [*QUICK["plugins"], str(EXAMPLE)],
        "scores": ["overfit"],
        "output": "out",
    }
    overrides |= {"wandb": {"mode": "offline"}, "controls": ["random"]}
    Path("base.yaml").write_text(json.dumps(QUICK | overrides))
    assert main(["train", "--config", "base.yaml", "grid.backbone.layer=[0,2]"]) == 0
    printed, table = capsys.readouterr().out, pd.read_csv("out/results.csv")
    gaps = table["loss_gap"].tolist()
    assert gaps[0] < 0.1 < gaps[1]  # Layer 0 has too few distinct vectors to memorise words by.
    assert table["warnings"].fillna("").str.contains("memorises").tolist() == [False, True]
    cells = [run["summary"] for run in offline_runs("out") if run["job_type"] == "cell"]
    assert sorted(run["loss_gap"] for run in cells) == pytest.approx(gaps)
    assert [run["lower_is_better"] for run in cells] == [["log_loss", "loss_gap"]] * 2

    del registry.SCORES["overfit"]  # A report needs no plugin.
    page = lightprobe.write_report("out").read_text()
    assert "the gap between the test loss and the training loss" in page
    for shown in (printed, page):
        assert "Lower is better for: loss gap." in shown
        assert all(f"{gap:.4f}" in shown for gap in gaps)


class ErrorRate(Tags):
    headline = "error_rate"

    def baselines(self, data, subtask, split):
        found = super().baselines(data, subtask, split)
        return [
            Baseline(baseline.name, "error_rate", 1 - baseline.value)
            for baseline in found
            if baseline.metric == "accuracy"
        ]

    def breakdown(self, data, split, predicted):
        test, metrics = data.splits[split], MetricCollection({"error_rate": Ratio()})
        wrong = predicted["label"] != torch.from_numpy(data.real_labels(split))
        sentences = torch.arange(len(test)).repeat_interleave(torch.from_numpy(test.lengths))
        metrics.update(sentences, wrong, torch.ones_like(wrong))
        return metrics


class Errors(TaggingTask):
    probe_target = ErrorRate()

    def tags(self, sentence):
        return sentence.upos


@pytest.mark.parametrize(("lower", "rival"), [(True, "most_frequent_tag"), (False, "majority")])
def test_a_headline_is_judged_in_its_own_direction(quick, lower, rival):
    lightprobe.register_task("errors", Errors)
    lightprobe.register_metric(Metric("error_rate", lower_is_better=lower))
    results = quick("task=errors backbone.layer=0")
    rivals = results["baselines"]
    assert rivals["most_frequent_tag"] < results["metrics"]["error_rate"] < rivals["majority"]
    [message] = [w["message"] for w in results["warnings"] if w["code"] == "not_above_baseline"]
    assert f"the {rival} baseline" in message


class Counting(Score):
    metrics = (Metric("sent", adds_over_heads=True), Metric("each"))
    curves = (Curve("count", "Counting", "n", "n", "sent", "sent", adds_over_heads=("sent",)),)
    gives = {"sent": 3.0, "each": 3.0}  # noqa: RUF012

    def measure(self, fit):
        for _ in fit.probes:
            yield Outcome(dict(self.gives), curves={"count": [{"n": 1, "sent": 3, "each": 3}]})


def test_heads_and_folds_combine_as_a_metric_says(quick):
    lightprobe.register_score("counting", Counting)
    overrides = "task=presence backbone.kind=spelling data.name=null data.limit=400 data.folds=2"
    results = quick(overrides, "probe.kind=linear data.letters=abc scores=[counting] output=out")
    assert (results["metrics"]["sent"], results["metrics"]["each"]) == (9, 3)
    assert results["curves"]["count"] == [{"n": 1, "sent": 9, "each": 3}]
    assert Path("out/curves.png").is_file()


@pytest.mark.parametrize(
    ("gives", "cause"),
    [
        ({"other": 1.0}, "do not declare"),
        ({"accuracy": 1.0}, "has already"),
        ({"each": torch.ones(())}, "as a float"),
    ],
)
def test_a_score_that_would_be_misread_is_refused(quick, monkeypatch, gives, cause):
    monkeypatch.setattr(Counting, "gives", gives)
    monkeypatch.setattr(Counting, "metrics", (*Counting.metrics, Metric("accuracy")))
    lightprobe.register_score("counting", Counting)
    with pytest.raises(UserError, match=cause):
        quick("scores=[counting] data.limit=20")


def test_checking_a_config_with_every_score_loads_no_torch():
    code = "import sys, lightprobe; lightprobe.load_config('pos_lstm', sys.argv[1:]); "
    code += "lightprobe.load_config('mix'); sys.exit('torch' in sys.modules)"
    scores = f"scores=[{','.join(registry.SCORES.keys() - {'mix'})}]"
    assert subprocess.run([sys.executable, "-c", code, scores], check=False).returncode == 0
