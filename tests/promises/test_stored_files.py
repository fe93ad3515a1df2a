"""What a release stored keeps opening. Never remake the files in `format-1`: add a folder."""

import json
import shutil
from pathlib import Path

import pytest

import lightprobe
from backbones import LstmBackbone, UserError


@pytest.fixture(autouse=True)
def _stored(tmp_path, monkeypatch):
    """An LSTM pretrained on the demonstration's text, and a study of its two layers."""
    shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "stored")
    monkeypatch.chdir(tmp_path / "stored")


def test_results_load_compare_and_report():
    frame = lightprobe.load_study("study")
    assert frame["backbone.layer"].tolist() == [0, 1]
    stored = json.loads(Path(frame["folder"][1], "results.json").read_text())
    results = lightprobe.load_results(frame["folder"][1])
    for key in stored.keys() - {"format", "config", "provenance", "controls"}:
        assert results[key] == stored[key], key
    assert results["controls"]["random"].items() >= stored["controls"]["random"].items()
    [gap] = lightprobe.compare("study")["difference"]
    assert gap == pytest.approx(frame["accuracy"][0] - frame["accuracy"][1])
    assert f"{frame['accuracy'][1]:.4f}" in lightprobe.write_report("study").read_text()


def test_the_probe_and_its_lstm_give_the_stored_predictions():
    for folder in Path("study/cells").iterdir():
        lines = [*map(json.loads, (folder / "predictions.jsonl").read_text().splitlines())]
        answers = lightprobe.load_probe(folder).label([line["words"] for line in lines])
        assert answers == [line["predicted"] for line in lines]
        assert len({tag for tags in answers for tag in tags}) > 3


def test_a_stored_study_can_resume_with_nothing_to_redo():
    stamps = {path: path.stat().st_mtime_ns for path in Path().rglob("results.json")}
    assert len(lightprobe.run("study.yaml", ["rerun_older=false"]).results) == 2
    assert {path: path.stat().st_mtime_ns for path in Path().rglob("results.json")} == stamps


@pytest.mark.parametrize("name", ["lstm/pretraining.json", "study/study.json"])
def test_a_newer_format_is_refused(name):
    Path(name).write_text('{"format": 99}')
    with pytest.raises(UserError, match=r"format 99.*upgrade lightprobe"):
        LstmBackbone("lstm").widths and lightprobe.write_report("study")
