"""Results by a method since corrected are marked, run again once, and are kept whole."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import lightprobe
from backbones import UserError
from lightprobe.cli import main
from lightprobe.config import registry
from lightprobe.config.cells import load_experiment
from lightprobe.running.plan import make_plan

PAPER_CELL = "paper/cells/layer=1-96202b70a83f"


@pytest.fixture(autouse=True)
def _stored(tmp_path, monkeypatch):
    here = Path(__file__).parent
    shutil.copytree(here / "format-1-tables", tmp_path / "stored")
    shutil.copytree(here / "format-1", tmp_path / "first")
    monkeypatch.chdir(tmp_path / "stored")


@pytest.fixture
def first_release(_stored, monkeypatch):
    monkeypatch.chdir("../first")


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def edit(folder, **changes):
    """Change a stored result. `a__b=1` sets `results["a"]["b"]`, and None deletes it."""
    path = Path(folder, "results.json")
    results = json.loads(path.read_text())
    for name, value in changes.items():
        *parents, key = name.split("__")
        part = results
        for parent in parents:
            part = part[parent]
        part[key] = value
        if value is None:
            del part[key]
    path.write_text(json.dumps(results))


def plan(config, *overrides):
    return make_plan(load_experiment(config, overrides))


def assert_renewed_once(name):
    folders = [path.parent for path in Path(name).rglob("results.json")]
    assert all(lightprobe.load_results(folder)["older"] for folder in folders)
    before = {lightprobe.load_results(folder)["id"]: contents(folder) for folder in folders}
    anew = lightprobe.run(f"{name}.yaml").results
    assert len(anew) == len(before)
    assert not any("older" in results for results in anew)
    assert {path.name: contents(path) for path in Path(name, "older").iterdir()} == before
    assert set(lightprobe.load_study(name)["cell"]) == {results["id"] for results in anew}
    for former in before:
        assert lightprobe.load_study(f"{name}/older/{former}")["method"].tolist() == ["older"]
    assert lightprobe.run(f"{name}.yaml").results == anew


@pytest.mark.slow
@pytest.mark.parametrize("name", ["study", "chat", "monitor", "eraser", "tagger"])
def test_the_same_command_renews_them_once_and_keeps_the_former_whole(name):
    assert_renewed_once(name)


@pytest.mark.slow
def test_those_of_the_first_release_are_renewed_too(first_release):
    assert_renewed_once("study")


@pytest.mark.parametrize(
    "command", [["paper.yaml"], *([f"{n}.yaml", "rerun_older=false"] for n in ("study", "chat"))]
)
def test_the_untouched_count_as_finished_and_the_others_on_request(command):
    planned = plan(*command)
    stored = {path.parent for path in planned.output.rglob("results.json")}
    assert {cell.folder for cell in planned.cells} == stored
    assert (planned.finished, planned.jobs) == (len(stored), [])


@pytest.mark.slow
def test_the_untouched_have_the_numbers_that_their_command_gives_today():
    stored = lightprobe.run("paper.yaml").results
    anew = lightprobe.run("paper.yaml", ["output=anew"]).results
    assert [results["provenance"]["method"] for results in stored] == [2, 2]
    for old, new in zip(stored, anew, strict=True):
        assert new["metrics"] == pytest.approx(old["metrics"], abs=1e-4)
        for name, interval in old["intervals"].items():
            assert new["intervals"][name] == pytest.approx(interval, abs=1e-4), name


@pytest.mark.slow
def test_they_are_marked_and_kept_apart_from_a_new_seed(first_release, capsys):
    assert main(["train", "--config", "study.yaml", "grid.seed=[0,1]", "rerun_older=false"]) == 0
    assert "2 of 4 cells are from an older method" in capsys.readouterr().out
    summary = pd.read_csv("study/summary.csv")
    assert sorted(summary["method"]) == ["current", "current", "older", "older"]
    assert summary["seeds"].tolist() == [1] * 4
    assert "from an older method" in Path("study/report/index.html").read_text()


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"config__interventions": ["erase"]}, "erasing"),
        ({"counts__train_windowed_texts": 1}, "own context"),
        ({"notes": ["1,200 chats go through the model's own template."]}, "first token"),
        ({"notes": ["3 texts hold the model's chat markers, which are read"]}, "first token"),
        ({"config__trainer__precision": "auto", "provenance__precision": "bfloat16"}, "float32"),
        ({"config__interventions": ["erase"]}, "stricter rules"),
    ],
)
def test_few_corrections_touch_the_papers_protocol(changes, reason):
    assert "older" not in lightprobe.load_results(PAPER_CELL)
    edit(PAPER_CELL, **changes)
    [found] = lightprobe.load_results(PAPER_CELL)["older"]
    assert reason in found


@pytest.mark.parametrize("model_type", ["llama", "mamba", None])
def test_a_model_that_the_first_release_read_rightly_is_not_run_again(model_type, tmp_path):
    if model_type:
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    changes = {"config__protocol": "paper", "config__backbone__name": str(tmp_path)}
    edit("tagger", provenance__method=None, **changes)
    assert ("older" in lightprobe.load_results("tagger")) == (model_type != "llama")


def test_a_changed_default_is_the_same_command_and_a_changed_setting_is_not():
    changes = {"config__scores": ["dibs", "online", "curve"], "config__probe__solver": "adam"}
    edit("chat", config__text_only=False, config__headline=None, **changes)
    keys = {"task": "label", "backbone.name": "model", "backbone.layer": 1, "output": "chat"}
    keys |= {"data.train": "chats.jsonl", "data.text_column": "messages"}
    [cell] = plan(keys).cells
    assert (cell.config.probe.solver, cell.replaces) == ("exact", (Path("chat"),))
    for other in ("probe.solver=exact", "data.cross_validate=true", "data.seed=1"):
        with pytest.raises(UserError, match="holds another experiment"):
            plan(keys, other)


def test_the_demonstration_from_before_its_twin_is_the_same_command(first_release):
    former = Path("study/cells/layer=1-39ef5e4540ff").rename("single")
    edit(former, config__controls=[], controls={})
    keys = ["data.name=null", "data.train=sentences.conllu", "backbone.name=lstm", "output=single"]
    keys += ["trainer.max_epochs=5", "trainer.lr=0.05", "trainer.min_steps=5", "backbone.layer=1"]
    [cell] = plan("pos_lstm", *keys).cells
    assert (cell.config.controls, cell.replaces) == (["random"], (former,))


def test_a_run_that_was_named_by_its_id_is_found_under_that_name():
    Path("runs").mkdir()
    former = Path("eraser").rename("runs/eraser-0123abcd")
    assert plan("eraser.yaml", "output=null", "data.seed=0").output == former
    assert plan("eraser.yaml", "output=null", "data.seed=1").output != former


def test_a_study_of_format_1_still_tells_its_outdated_cells():
    cell = Path(PAPER_CELL)
    shutil.copytree(cell, copy := cell.with_name("layer=1-000000000000"))
    edit(copy, id="000000000000")
    with pytest.warns(UserWarning, match="1 outdated cell is left out"):
        assert len(lightprobe.load_study("paper")) == 2


PLUGIN = """
import lightprobe
from torch import nn

lightprobe.register_probe("own", lambda inputs, outputs: nn.Linear(inputs, outputs))
"""


def test_a_plugin_that_the_first_release_knew_by_another_digest_runs_again(
    first_release, monkeypatch
):
    monkeypatch.setattr(registry, "PROBES", dict(registry.PROBES))
    Path("own.py").write_text(PLUGIN)
    folders = sorted(Path("study/cells").iterdir())
    for folder in folders:
        edit(folder, config__probe__kind="own", provenance__plugins=["0" * 64])
    cells = plan("study.yaml", "plugins=[own.py]", "probe.kind=own").cells
    assert [cell.replaces for cell in cells] == [(folder,) for folder in folders]
