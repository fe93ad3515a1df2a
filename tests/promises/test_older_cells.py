"""Cells from before a correction still count as finished, are marked, and are never averaged in."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import lightprobe
from backbones import UserError
from lightprobe import registry
from lightprobe.cli import main
from lightprobe.report.study import Study
from lightprobe.results.corrections import corrections_since


@pytest.fixture(autouse=True)
def _stored(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "stored")
    monkeypatch.chdir(tmp_path / "stored")


@pytest.mark.slow
def test_they_are_marked_and_kept_apart_from_a_new_seed(capsys):
    assert main(["train", "--config", "study.yaml", "grid.seed=[0,1]"]) == 0
    assert "2 of 4 cells are from an older method" in capsys.readouterr().out
    summary = pd.read_csv("study/summary.csv")
    assert sorted(summary["method"]) == ["current", "current", "older", "older"]
    assert summary["seeds"].tolist() == [1] * 4
    assert len(Study(Path("study")).leading) == 2
    assert "rerun_older=true" in Path("study/report/index.html").read_text()


@pytest.mark.slow
def test_they_run_again_once_when_asked_and_their_old_scores_are_kept():
    before = {path: path.read_bytes() for path in Path().rglob("results.json")}
    first = lightprobe.run("study.yaml", ["rerun_older=true"]).results
    assert [corrections_since(results) for results in first] == [[], []]
    for path, content in before.items():
        assert path.with_name("results.older.json").read_bytes() == content
        assert (
            json.loads(path.read_bytes())["metrics"]["dibs"]
            != json.loads(content)["metrics"]["dibs"]
        )
    assert lightprobe.run("study.yaml", ["rerun_older=true"]).results == first


def test_the_papers_protocol_is_untouched():
    results = lightprobe.load_results(next(Path("study/cells").iterdir()))
    assert corrections_since(results)
    results["config"]["protocol"] = "paper"
    assert not corrections_since(results)


PLUGIN = """
import lightprobe
from own_helper import network

lightprobe.register_probe("own", network)
"""
HELPER = """
from torch import nn

def network(inputs, outputs):
    return nn.Linear(inputs, outputs)
"""


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["imports", "misread"])
def test_a_cell_whose_id_would_now_differ_is_still_found(architectures, monkeypatch, cause):
    keys = {"data.name": "sample", "data.limit": 8, "scores": [], "protocol": "paper"}
    keys |= {"trainer.max_epochs": 1, "wandb.mode": "disabled", "output": "out"}
    if cause == "imports":
        monkeypatch.syspath_prepend(".")
        monkeypatch.setattr(registry, "PROBES", dict(registry.PROBES))
        Path("own.py").write_text(PLUGIN)
        Path("own_helper.py").write_text(HELPER)
        keys |= {"plugins": ["own.py"], "probe.kind": "own"}
        keys |= {"backbone.kind": "lstm", "backbone.name": "demo"}
    else:
        keys |= {"backbone.name": architectures["mamba"]}
    with monkeypatch.context() as release:  # As it named a cell, and with no method stored.
        digests = registry.plugin_digests
        release.setattr(registry, "plugin_digests", lambda config, **_: digests(config, True))
        [stored] = lightprobe.run(keys).results
    del stored["provenance"]["method"]
    Path("out/results.json").write_text(json.dumps(stored))

    assert lightprobe.run(keys).results == [stored]
    assert corrections_since(stored)
    [anew] = lightprobe.run(keys, {"rerun_older": True}).results
    assert not corrections_since(anew)
    assert lightprobe.run(keys).results == [anew]
    if cause == "imports":
        Path("own_helper.py").write_text(HELPER.replace("outputs)\n", "outputs, False)\n"))
        with pytest.raises(UserError, match="holds another experiment"):
            lightprobe.run(keys)
