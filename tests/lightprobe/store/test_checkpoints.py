"""Checkpoints are an ordered axis in every view, and unrelated models are not."""

import copy
import io
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from rich.console import Console
from synthetic import SOLVED, noise
from wandb_files import offline_runs

import lightprobe
from backbones import Backbone, Encoded
from datamodules import load_treebank
from lightprobe.config.cells import load_experiment
from lightprobe.config.checkpoints import saved_at
from lightprobe.store.frames import summarise
from lightprobe.store.study import Study
from lightprobe.views.report.findings import findings
from lightprobe.views.terminal import show_study
from lightprobe.views.wandb.study import publish_study

# The best is not the last, and the alphabet would put 100 before 20.
SIGNALS = {0: 0, 3: 0.3, 20: 9, 100: 3.5}


class Learning(Backbone):
    """Layer 1 holds each word's tag as strongly as `SIGNALS` says. Layer 0 is noise."""

    widths = (17, 17)
    fingerprint = None

    def __init__(self, name):
        self.name, self.fingerprint = name, {"name": name}

    def encode(self, texts, layers, device):
        sentences = [
            sentence for split in load_treebank("sample").splits.values() for sentence in split
        ]
        tags = {sentence.words: sentence.upos for sentence in sentences}
        known = sorted({tag for tagged in tags.values() for tag in tagged})
        for index, text in enumerate(texts):
            vectors = noise(text.string, 17 * len(text.words)).view(-1, 17)
            signal = torch.eye(17)[[known.index(tag) for tag in tags[text.words]]]
            strength = SIGNALS[int(self.name.rpartition("-")[2])]
            yield Encoded([index], {0: vectors, 1: vectors + strength * signal})


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    for step in SIGNALS:
        (folder / "my [lm]" / f"checkpoint-{step}").mkdir(parents=True)
    lightprobe.register_backbone("learning", Learning)
    grid = {"backbone.name": f"{folder}/my [lm]/*", "backbone.layer": "all"}
    keys = {"backbone.kind": "learning", "grid": grid, "output": folder / "out", "data.limit": 50}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LIGHTPROBE_CACHE", str(folder / "cache"))
        return lightprobe.run(SOLVED, keys | {"probe.penalty": 0.01})


def renamed(done, folder, **keys):
    """The same cells, stored with other values of `backbone.*`: a list of them by step."""
    for results in map(copy.deepcopy, done.results):
        backbone = results["config"]["backbone"]
        place = [*SIGNALS].index(saved_at(backbone["name"]).step)
        backbone |= {key: values[place] for key, values in keys.items()}
        (folder / results["id"]).mkdir()
        (folder / results["id"] / "results.json").write_text(json.dumps(results))
    return Study(folder)


@pytest.mark.parametrize(
    ("name", "revision", "expected"),
    [
        ("models/lstm-1/checkpoints/step-126", None, ("models/lstm-1", 126)),
        ("/out/checkpoint-500/", None, ("/out", 500)),
        ("checkpoint-500", None, ("checkpoints", 500)),
        ("org/berts-seed_0-step_20k", None, ("org/berts-seed_0", 20_000)),
        ("from-step-9/global_step10/hf", None, ("from-step-9/hf", 10)),
        ("lm/epoch=3-step=500.ckpt", None, ("lm", 500)),
        ("org/lm", "step1000-tokens5B", ("org/lm", 1000)),
        ("org/lm", "stage2-step1000", ("org/lm@stage2", 1000)),
        ("org/lm-70m", "main", None),
        ("models/lstm-1", None, None),
        ("org/step-3.5-flash", None, None),
        ("org/footstep3", "step7b", None),
    ],
)
def test_a_step_is_read_only_where_a_name_says_so(name, revision, expected):
    assert saved_at(name, revision) == expected


def test_a_pattern_that_matches_nothing_is_kept_for_the_backbone_to_refuse(tmp_path):
    experiment = load_experiment(
        "sweep_checkpoints", {"grid.backbone.name": [f"{tmp_path}/*", "demo"]}
    )
    assert {config.backbone.name for config in experiment.configs} == {f"{tmp_path}/*", "demo"}


@pytest.mark.slow
def test_tables_are_in_order_of_step_and_choose_only_layers(done):
    names = [Path(cell["config"]["backbone"]["name"]).name for cell in done.results[::2]]
    assert names == [f"checkpoint-{step}" for step in SIGNALS]
    summary = pd.read_csv(done.output / "summary.csv")
    assert summary["backbone.step"].tolist() == [step for step in SIGNALS for _ in range(2)]
    assert summary.groupby("backbone.step")["best_layer"].sum().min() >= 1
    assert done.summary["model"].tolist() == [f"my [lm] at step {step}" for step in SIGNALS]
    assert done.summary["score"].idxmax() == 2
    assert done.best["config"]["backbone"]["name"].endswith("checkpoint-100")

    show_study(
        Study(done.output, done.folders), Console(file=(printed := io.StringIO()), width=200)
    )
    rows = [line.split()[0] for line in printed.getvalue().splitlines() if "  chosen" in line]
    assert [*dict.fromkeys(rows)] == [*map(str, SIGNALS)]


@pytest.mark.slow
def test_the_report_draws_score_against_step_and_says_when(done):
    best = [max(cell["metrics"]["accuracy"] for cell in done.results[n : n + 2]) for n in (2, 4, 6)]
    line = done.plot("steps").axes[0].lines[0]
    assert line.get_xdata().tolist() == [*SIGNALS]
    assert line.get_ydata().tolist()[1:] == best
    image = done.plot("layers-by-step").axes[0].images[0].get_array()
    assert image[1, 1:].tolist() == best
    on_model, on_course = findings(Study(done.output))["upos"]
    assert on_model.startswith("my [lm] at step 100 reaches")
    assert "half by step 20 and nine tenths by step 20" in on_course
    assert "most_frequent_tag baseline from step 20 on" in on_course


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "steps", "models"),
    [
        ({"name": ["lm"] * 4, "revision": ["step1", "step30", "step4", "step2k"]}, 4, 1),
        ({"name": ["lm"] * 4, "revision": ["step1", "step2", "v1", None]}, 2, 3),
        ({"name": ["lm"] * 4, "revision": [*"abcd"], "step": [1, 2, 3, 4]}, 4, 1),
        ({"name": ["lm/a", "lm/b", "lm/c", "lm/d"], "step": [4, 3, 2, 1]}, 4, 1),
        ({"name": ["lm/step1", "lm/step2", "lm/step3", "lm"], "step": [None] * 3 + [9]}, 4, 1),
        ({"name": ["a/step1", "a/step2", "b/step1", "b/step5"]}, 4, 2),
        ({"name": ["lm"] * 4, "revision": [*"abcd"]}, 0, 4),
        ({"name": ["lstm-0", "lstm-1", "lstm-2", "lstm-3"]}, 0, 4),
        ({"name": ["a/step1", "b/step2", "c/step3", "d/step4"]}, 0, 4),
        ({"name": ["lm/a", "lm/b", "lm/c", "lm/d"], "step": [1, 2, 1, 2]}, 0, 4),
    ],
)
def test_which_models_are_checkpoints_of_one_run(done, tmp_path, keys, steps, models):
    study = renamed(done, tmp_path, **keys)
    assert (len(study.courses), len(study.leading)) == (steps, models)
    assert {*study.all_means["setting"]} == {""}
    assert {*study.all_means["seeds"]} == {1}
    assert len(summarise(study.frame)) == len(done.results)
    assert sum("checkpoints of" in line for line in findings(study)["upos"]) == len(
        {*study.courses["run"]}
    )


@pytest.mark.slow
def test_wandb_gets_each_line_against_the_step(done, tmp_path):
    shutil.copytree(done.output, tmp_path / "study")
    config = lightprobe.load_config(SOLVED, {"wandb.mode": "offline"})
    publish_study(config, tmp_path / "study")
    [run] = offline_runs(tmp_path)
    assert run["axes"]["checkpoints/*"] == "checkpoints/step"
    rows = [row for row in run["history"] if "checkpoints/step" in row]
    assert [(row["checkpoints/step"], row["checkpoints/layer=1/accuracy"]) for row in rows] == [
        (step, cell["metrics"]["accuracy"])
        for step, cell in zip(SIGNALS, done.results[1::2], strict=True)
    ]
