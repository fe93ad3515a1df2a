"""A table and folds that commit d812004 stored. Never remake `format-1-first-tables`."""

import json
import shutil
from pathlib import Path

import pytest
from report_pages import cell_scores

import lightprobe

SHARED = {"wandb.mode": "disabled", "trainer.max_epochs": 2, "trainer.min_steps": 1}
SHARED |= {"backbone.name": "model", "grid.backbone.layer": [1, 2]}
COMMANDS = {
    "table": {"task": "label", "data.train": "reviews.csv", "scores": ["dibs"]}
    | {"controls": ["shuffle"]},
    "length": {"task": "length", "data.level": "word", "data.words": "words.txt"}
    | {"data.run_folds": 2, "probe.hidden": 8},
}


@pytest.fixture(autouse=True)
def _stored(tmp_path, monkeypatch):
    for name in ("format-1-tables", "format-1-first-tables"):
        shutil.copytree(Path(__file__).with_name(name), tmp_path / "stored", dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path / "stored")


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_a_study_loads_compares_reports_and_runs_again(name):
    frame = lightprobe.load_study(name)
    scores = frame[frame["headline"][0]]
    [gap] = lightprobe.compare(*frame["folder"])["difference"]
    assert abs(gap) == pytest.approx(abs(scores[0] - scores[1]))
    page = lightprobe.write_report(name).read_text()
    assert "2 of 2 cells are from an older method" in page
    assert cell_scores(page) == scores.tolist()

    lightprobe.run(SHARED | COMMANDS[name] | {"output": name})
    assert lightprobe.load_study(name)["method"].tolist() == ["current", "current"]
    assert {path.name for path in Path(name, "older").iterdir()} == set(frame["cell"])


def test_a_probe_gives_its_stored_predictions():
    lines = [*map(json.loads, Path("single/predictions.jsonl").read_text().splitlines())]
    answers = lightprobe.load_probe("single").predict([line["text"] for line in lines])
    assert [line["predicted"] for line in answers] == [line["predicted"] for line in lines]
    assert len({line["predicted"] for line in answers}) == 2


def test_a_run_whose_default_solver_has_changed_is_not_refused():
    keys = {"task": "label", "data.train": "reviews.csv", "backbone.name": "model"}
    former = lightprobe.load_results("single")
    [anew] = lightprobe.run(keys | {"wandb.mode": "disabled", "output": "single"}).results
    assert [run["config"]["probe"]["solver"] for run in (former, anew)] == ["adam", "exact"]
    assert lightprobe.load_results(f"single/older/{former['id']}") == former
