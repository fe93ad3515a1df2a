"""Tables, chats and monitors that commit 218b3e9 stored. Never remake `format-1-tables`."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from report_pages import cell_scores
from transformers import AutoModelForCausalLM, AutoTokenizer

import lightprobe
from lightprobe.interventions.erase import Erase

STORED = Path(__file__).with_name("format-1-tables")
ANSWERS = json.loads((STORED / "answers.json").read_text())
NEW = json.loads((STORED / "new_texts.json").read_text())


@pytest.fixture(autouse=True)
def _stored(tmp_path, monkeypatch):
    shutil.copytree(STORED, tmp_path / "stored")
    monkeypatch.chdir(tmp_path / "stored")


@pytest.mark.parametrize("folder", ANSWERS)
def test_a_probe_gives_its_old_answers_on_short_and_long_texts(folder):
    probe, old = lightprobe.load_probe(folder), ANSWERS[folder]
    lines = probe.predict(NEW[old["reads"]])
    found = [line["probabilities"][probe.classes[1]] for line in lines]
    assert found == pytest.approx([second for _, second in old["probabilities"]], abs=2e-4)
    assert [line["predicted"] for line in lines] == old["predicted"]
    assert [line["flagged"] for line in lines] == old["flagged"]
    assert probe.threshold == pytest.approx(old["threshold"])


def test_a_monitor_gives_its_old_token_scores():
    [found] = lightprobe.load_probe("monitor").token_scores(NEW["chats"][:1])
    old = ANSWERS["monitor"]["token_scores"]
    assert found["shown"] == old["shown"]
    torch.testing.assert_close(
        torch.tensor(found["tokens"]), torch.tensor(old["tokens"]), atol=1e-3, rtol=0
    )


def test_an_eraser_edits_the_model_as_it_did():
    probe, old = lightprobe.load_probe("eraser"), ANSWERS["eraser"]
    model = AutoModelForCausalLM.from_pretrained("model").requires_grad_(False)
    ids = AutoTokenizer.from_pretrained("model")(NEW["texts"][0], return_tensors="pt").input_ids
    assert probe.direction.tolist() == pytest.approx(old["direction"], abs=1e-6)
    for name, edit in (("erased", probe.erase(model)), ("steered_by_2", probe.steer(model, 2))):
        with edit:
            logits = model(ids).logits[0, -1, :12].tolist()
        assert logits == pytest.approx(old["last_logits_of_first_text"][name], abs=1e-4)


def test_every_result_loads_with_all_its_scores_and_is_not_rewritten():
    for path in Path().rglob("results.json"):
        content = path.read_bytes()
        stored, results = json.loads(content), lightprobe.load_results(path)
        for key in stored.keys() - {"format", "config", "provenance", "interventions"}:
            assert results[key] == stored[key], key
        for name, measured in stored.get("interventions", {}).items():
            assert results["interventions"][name].items() >= measured.items()
        assert results["provenance"].items() >= stored["provenance"].items()
        assert path.read_bytes() == content


def test_a_study_loads_and_compares():
    frame = lightprobe.load_study("study")
    assert frame["backbone.layer"].tolist() == [0, 1, 2]
    assert frame["transfer:other.csv.auroc"].notna().all()
    [gap] = lightprobe.compare(*frame["folder"][:2])["difference"]
    assert abs(gap) == pytest.approx(abs(frame["auroc"][0] - frame["auroc"][1]))


@pytest.mark.slow
@pytest.mark.parametrize("output", ["study", "monitor", "eraser"])
def test_a_report_shows_the_stored_scores(output):
    page = lightprobe.write_report(output).read_text()
    assert cell_scores(page) == lightprobe.load_study(output)["auroc"].tolist()


def test_a_stored_verdict_is_told_with_the_chance_that_it_was_judged_by():
    erase = lightprobe.load_results("eraser")["interventions"]["erase"]
    assert erase["chance_bits"] == abs(erase["control_damage_bits"])
    assert Erase.finding(erase).endswith("An earlier release judged this, by looser rules.")
