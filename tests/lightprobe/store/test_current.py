"""Every view shows the current cells, and names those that are outdated or damaged."""

import json
import os
import shutil
from pathlib import Path

import pandas as pd
import pytest
from synthetic import QUICK, SAMPLE
from wandb_files import offline_runs

import lightprobe
from backbones import UserError
from lightprobe.cli import main
from lightprobe.config.cells import load_experiment
from lightprobe.running.plan import make_plan
from lightprobe.store.current import read_cells, write_plan
from lightprobe.store.study import Study
from lightprobe.views.report.findings import cautions
from lightprobe_core.progress import console

OWN = ["data.test=test.conllu", "data.limit=20", "output=out", "grid.backbone.layer=[0,2]"]


@pytest.fixture(autouse=True)
def _data(quick):
    shutil.copy(SAMPLE / "test.conllu", "test.conllu")


def study(*overrides):
    return {results["id"] for results in lightprobe.run(QUICK, [*OWN, *overrides]).results}


def current():
    return {results["id"] for results in read_cells("out").current.values()}


def change_data():
    Path("test.conllu").write_text(Path("test.conllu").read_text().replace("\tNOUN\t", "\tX\t"))


def cells_in(name):
    return set(pd.read_csv(Path("out", name), dtype={"cell": str})["cell"])


@pytest.mark.slow
def test_every_view_shows_the_current_cells_and_says_that_older_ones_exist(capsys, monkeypatch):
    monkeypatch.setattr(console, "quiet", False)
    earlier = lightprobe.run(QUICK, OWN)
    old = {results["id"] for results in earlier.results}
    change_data()
    Path("own.yaml").write_text(json.dumps(QUICK))
    assert main(["train", "--config", "own.yaml", *OWN, "wandb.mode=offline"]) == 0
    said, new = "2 outdated cells are left out", cells_in("results.csv")
    assert (len(new - old), len(new), cells_in("outdated.csv")) == (2, 2, old)
    assert len(pd.read_csv("out/summary.csv")) == 2
    assert said in capsys.readouterr().err
    assert said in Path("out/report/index.html").read_text()
    [run] = [run for run in offline_runs("out") if run["job_type"] == "summary"]
    tables = "".join(path.read_text() for path in Path("out/wandb").rglob("*.table.json"))
    assert run["summary"]["left_out"] == ["2 outdated"]
    assert {id_ for id_ in old | new if id_ in tables} == new
    with pytest.warns(UserWarning, match=said):
        assert set(lightprobe.load_study("out")["cell"]) == new
    with pytest.warns(UserWarning, match=said):
        assert len(lightprobe.compare("out")) == 1
    assert earlier.best["id"] in old  # A run that is still in hand shows its own cells.


@pytest.mark.slow
def test_what_was_planned_last_is_current_even_after_another_grid():
    first = study()
    change_data()
    second = study("grid.backbone.layer=[0]")
    assert current() == second
    shutil.copy(SAMPLE / "test.conllu", "test.conllu")
    assert study() == first == current()  # Though the others finished later.
    other = study("data.test=null", "grid.backbone.layer=[0]")
    assert cells_in("results.csv") == first | other
    assert cells_in("outdated.csv") == second


@pytest.mark.parametrize("what", ["model", "plugin"])
@pytest.mark.slow
def test_a_changed_model_or_plugin_outdates_only_its_own_cells(what):
    shutil.copy(QUICK["plugins"][0], "own.py")
    for name in "ab":
        Path(name).write_text("the 1 0\nis 0 1\n")
    static = ["backbone.kind=static", "grid.backbone.layer=[0]", "data.max_unknown=1"]
    keys = [*static, "backbone.name=a"] if what == "model" else ["plugins=own.py"]
    spared, old = study(*static, "backbone.name=b"), study(*keys)
    with Path("a" if what == "model" else "own.py").open("a") as file:
        file.write("# 1 1\n")
    new = study(*keys, "seed=1")
    assert (current(), cells_in("outdated.csv")) == (spared | new, old)


def test_cells_are_outdated_before_their_successors_have_finished():
    study()
    change_data()
    plan = make_plan(load_experiment(QUICK, OWN))
    write_plan(plan.output, plan.cells)
    with pytest.raises(UserError, match="holds no current result"):
        lightprobe.write_report("out")


def test_a_plain_study_leaves_nothing_out():
    first = study("backbone.init=random", "grid.seed=[0]")
    second = study("backbone.init=random", "grid.seed=[1]", "data.limit=10")
    assert (current(), read_cells("out").remarks) == (first | second, [])
    assert not Path("out/outdated.csv").exists()


def halve(path):
    os.truncate(path, path.stat().st_size // 2)


def without(key):
    def drop(path):
        path.write_text(json.dumps(json.loads(path.read_text()) | {key: None}))

    return drop


@pytest.mark.slow
def test_a_damaged_result_is_named_left_out_and_run_again():
    both = study()
    path = next(Path("out/cells").iterdir()) / "results.json"
    whole = json.loads(path.read_text())
    keys = whole.keys() - {"format", "id", "classes", "units"}
    for damage in (halve, lambda path: path.write_text("[]"), *map(without, sorted(keys))):
        path.write_text(json.dumps(whole))
        damage(path)
        report = Study(Path("out"))
        assert {cell["id"] for cell in report.cells} == both - {whole["id"]}
        assert any(f"{path} is not a result" in line for line in cautions(report))
    assert study() == both == current()


@pytest.mark.slow
def test_the_report_covers_the_others_whatever_file_is_damaged():
    study("grid.backbone.layer=all")
    first, second, third = sorted(Path("out/cells").iterdir())
    halve(first / "results.json")
    lines = (second / "predictions.jsonl").read_text().splitlines(keepends=True)
    (second / "predictions.jsonl").write_text("".join(lines[:5]))
    halve(third / "predictions.jsonl")
    halve(Path("out/study.json"))
    page = lightprobe.write_report("out").read_text()
    assert "reaches accuracy" in page
    for name in (first / "results", second / "predictions", third / "predictions", "out/study"):
        assert f"{name}.json" in page


def test_damaged_predictions_of_the_first_release_are_named_too():
    shutil.copytree(SAMPLE.parents[1] / "tests/promises/format-1/study", "out")
    report = Study(Path("out"))
    (path := report.folders[0] / "predictions.jsonl").write_text('{"words": [')
    assert report.predictions(0) == [] != report.predictions(1)
    assert any(f"{path} is damaged" in line for line in cautions(report))


@pytest.mark.slow
def test_a_model_in_memory_does_not_outdate_the_cells_of_the_same_model_by_name(tiny_models):
    from transformers import AutoModel, AutoTokenizer

    name = tiny_models["gpt2"]
    keys = {"data.train": "sample/subjects.csv", "output": "out", "wandb.mode": "disabled"}
    by_name = lightprobe.run("table", keys | {"backbone.name": name, "data.seed": 1})
    model, tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    in_memory = lightprobe.run("table", keys, model=model, tokenizer=tokenizer)
    assert cells_in("results.csv") == {cell["id"] for cell in by_name.results + in_memory.results}
