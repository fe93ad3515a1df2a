"""What is recorded during one fit: DIBS in bits, and the scores of each epoch."""

import io
import math
import re
from pathlib import Path

import pytest
from rich.console import Console
from synthetic import QUICK, TreeOracle

import lightprobe
from lightprobe.cli import main
from lightprobe.store.definitions import Definitions
from lightprobe.store.study import Study
from lightprobe.views.curves import cell_figure, curves_of_models
from lightprobe.views.report.dibs_paper import dibs_against_mdl
from lightprobe.views.report.question import questions_of
from lightprobe.views.terminal import show_results

TOKENS = (
    "backbone.kind=spelling data.name=null data.folds=3 data.run_folds=1 probe.hidden=16 "
    "trainer.precision=float32"
)


class StretchedTrees(TreeOracle):
    def encode(self, texts, layers, device):
        for encoded in super().encode(texts, layers, device):
            encoded.vectors[0] *= float(self.name)
            yield encoded

    def __init__(self, name, init):
        super().__init__(name, init)
        self.fingerprint["name"] = name


@pytest.mark.parametrize("task", ["distance", "depth"])
def test_dibs_in_bits_ignores_the_scale_of_an_untrained_probe_and_dibs_does_not(quick, task):
    lightprobe.register_backbone("stretched", StretchedTrees)
    overrides = f"task={task} scores=[dibs] protocol=paper trainer.lr=1e-12 trainer.max_epochs=1"
    small, large = (
        quick(overrides, f"backbone.kind=stretched backbone.name={size}") for size in (1, 128)
    )
    assert large["metrics"]["dibs"] > 100 * small["metrics"]["dibs"]
    assert large["metrics"]["dibs_bits"] == pytest.approx(small["metrics"]["dibs_bits"], rel=1e-3)
    assert large["metrics"]["dibs_bits"] < 0.8 * large["baselines"]["trivial_dibs_bits"]


def test_for_trees_the_trivial_dibs_in_bits_is_the_uniform_code_per_word(quick):
    from datamodules import load_treebank

    lengths = [len(sentence.words) for sentence in load_treebank("sample").splits["test"]]
    uniform = sum((n - 2) * math.log2(n) for n in lengths) / sum(lengths)
    results = quick("task=distance scores=[dibs] trainer.max_epochs=1")
    assert results["baselines"]["trivial_dibs_bits"] == pytest.approx(11 * uniform)
    terms = [point["test_loss"] for point in results["curves"]["dibs_bits"]]
    assert results["metrics"]["dibs_bits"] == pytest.approx(sum(terms))


@pytest.mark.parametrize("overrides", ["task=parse", f"task=length {TOKENS}"])
def test_parses_and_lengths_get_fewer_bits_as_they_are_learned(quick, overrides):
    results = quick(overrides, "scores=[dibs]")
    first, *_, last = (point["test_loss"] for point in results["curves"]["dibs_bits"])
    assert last < 0.9 * min(first, results["baselines"]["trivial_dibs_bits"] / 11)


def test_for_classes_it_is_dibs_and_is_shown_once(quick, capsys):
    results = quick("scores=[dibs]")
    assert results["metrics"]["dibs_bits"] == results["metrics"]["dibs"]
    assert Definitions.stored_in(results).metric("dibs_bits").shown == "nowhere"
    trees = quick("task=distance scores=[dibs] trainer.max_epochs=1")
    assert Definitions.stored_in(trees, results).metric("dibs_bits").shown == "everywhere"


@pytest.mark.parametrize("protocol", ["sound", "paper"])
def test_only_the_paper_shows_the_plain_dibs_of_trees(quick, protocol):
    keys = f"task=distance scores=[dibs] trainer.max_epochs=1 protocol={protocol} output=out"
    done = lightprobe.run(QUICK, [*keys.split(), "grid.seed=[0,1]"])
    results, printed = done.results[0], io.StringIO()
    show_results(results, Console(file=printed, width=200))
    assert ("trivial_dibs " in printed.getvalue()) == (protocol == "paper")
    assert "trivial_dibs_bits" in printed.getvalue()

    assert main(["report", "out"]) == 0
    titles = re.findall(r"<button>(DIBS[^<]*)", Path("out/report/index.html").read_text())
    expected = {"DIBS in bits", "DIBS"} if protocol == "paper" else {"DIBS in bits"}
    assert set(titles) == expected
    figure = cell_figure(results)
    assert {axes.get_title().partition(":")[0] for axes in figure.axes} == expected
    assert results["metrics"]["dibs"] != results["metrics"]["dibs_bits"]  # Both stay stored.


@pytest.mark.slow
def test_plots_of_dibs_mark_the_rate(quick):
    from synthetic import QUICK

    overrides = {"scores": ["dibs", "online"], "data.limit": 40, "output": "out"}
    grid = {"grid.trainer.lr": [0.02, 0.05], "grid.backbone.layer": "all"}
    done = lightprobe.run(QUICK, overrides | grid | {"controls": ["random"]})
    assert cell_figure(done.results[0]).axes[0].get_xlabel().endswith("rate of 0.02")
    study = Study(Path("out"))
    [question] = questions_of(study)
    [lines] = curves_of_models(question)
    assert lines.figure.axes[0].get_xlabel().endswith(f"of {study.leading['rate'].item()}")
    [points] = dibs_against_mdl(question)
    assert {"rate 0.02", "rate 0.05"} < {text.get_text() for text in points.figure.legends[0].texts}
    assert len({line.get_marker() for line in points.figure.axes[0].lines}) == 2


def test_each_epochs_scores_are_those_of_a_fit_that_ends_there(quick):
    overrides = f"task=character {TOKENS} data.positions=2 probe.solver=adam_fixed trainer.lr=0.002"
    points = quick(overrides, "scores=[epochs]")["curves"]["epochs"]
    for epochs in (1, 3):
        wanted = quick(overrides, f"trainer.max_epochs={epochs}")["metrics"]
        assert {name: points[epochs - 1][name] for name in wanted} == pytest.approx(wanted)
    assert points[0]["score"] < points[2]["score"] == points[2]["accuracy"]


def test_without_an_early_stop_the_last_weights_count_however_they_overfit(quick):
    overrides = (
        "backbone.init=random data.limit=20 trainer.lr=0.3 trainer.max_epochs=9 scores=[epochs]"
    )
    stopped, fixed = (
        quick(overrides, "trainer.patience=2"),
        quick(overrides, "probe.solver=adam_fixed"),
    )
    losses = [point["dev_loss"] for point in fixed["curves"]["training"]]
    assert len(losses) == 9
    assert fixed["training"]["dev_loss"] == losses[-1] > stopped["training"]["dev_loss"]
    points, ran = stopped["curves"]["epochs"], stopped["training"]["epochs"]
    assert [point["reached"] for point in points] == [1] * ran + [0] * (9 - ran) != [1] * 9
    best = points[stopped["training"]["best_epoch"] - 1]
    assert best["log_loss"] == pytest.approx(stopped["metrics"]["log_loss"])
    assert (
        main(["train", "--config", "pos_lstm", "probe.solver=adam_fixed", "trainer.patience=2"])
        == 2
    )


def test_substrings_get_a_threshold_from_dev_pairs(quick):
    overrides = f"task=substring {TOKENS} controls=[shuffle]"
    results = quick(overrides)
    assert results["training"]["tuned_threshold"] > 0
    assert results["metrics"]["f1_tuned"] > results["metrics"]["f1_positive"]
    assert results["baselines_of"]["f1_tuned"] == ["always_yes"]
    assert list(results["other_tests"]) == ["balanced"]
    assert "f1_tuned" not in results["other_tests"]["balanced"]["metrics"]
    low, high = results["intervals"]["f1_tuned"]
    assert results["controls"]["shuffle"]["metrics"]["f1_tuned"] < low < high
