"""The attention probe on a table of chats, from training to `predict` and the page of tokens."""

import json
import random
import re
import string
from itertools import pairwise

import pytest
import torch
from chats import chat
from safetensors import safe_open

import lightprobe
from backbones import UserError
from lightprobe.cli import main

# More kinds of token than the model has dimensions, so that a mean cannot tell them all apart.
WORDS = [*string.ascii_letters.replace("b", ""), *"012345689!#$%&*+=?@"]


def haystack(count, seed=0):
    """One `7` among 40 words decides the label."""
    generator = random.Random(seed)
    for index in range(count):
        words = generator.choices(WORDS, k=40)
        words.insert(generator.randrange(40), "7" if index % 2 else "8")
        yield {"text": chat("<b>" + ".".join(words)), "label": ("calm", "alarm")[index % 2]}


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture(scope="module")
def runs(chat_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("monitors")
    keys = {
        "data.train": write(folder / "train.jsonl", haystack(300)),
        "data.test": write(folder / "test.jsonl", haystack(100, seed=1)),
        "data.tokens": "user",
        "data.positive_class": "alarm",
        "data.false_positive_rate": 0.1,
        "backbone.name": chat_model,
        "backbone.layer": 0,
        "text_only": False,
        "wandb.mode": "disabled",
    }
    steps = {"trainer.lr": 0.05, "trainer.max_epochs": 4, "controls": ["shuffle"]}
    steps |= {"probe.kind": "attention", "probe.weight_decay": 0}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LIGHTPROBE_CACHE", str(folder / "cache"))
        attention = lightprobe.run("monitor", keys | steps | {"output": folder / "attention"})
        mean = lightprobe.run("table", keys | {"output": folder / "mean"})
    return attention, mean, keys


def strongest(page):
    """The text of the most shaded token of each alarming chat."""
    articles = [article for article in page.split("<article>") if "The label is alarm" in article]
    marks = [re.findall(r'--s:([\d.]+)" title="[^"]*">([^<]*)', article) for article in articles]
    return [max(tokens)[1].strip() for tokens in marks]


@pytest.mark.slow
def test_attention_beats_the_mean_and_the_page_shows_the_token(runs):
    attention, mean = (done.results[0] for done in runs[:2])
    assert attention["metrics"]["auroc"] > 0.99
    assert attention["metrics"]["auroc"] > mean["intervals"]["auroc"][1]
    assert attention["controls"]["shuffle"]["metrics"]["auroc"] < 0.7
    report = runs[0].report()
    page = report.with_name("tokens.html").read_text()
    assert 'href="tokens.html"' in report.read_text()
    assert "<b>" not in page
    assert strongest(page) == ["7"] * 50


@pytest.mark.slow
@pytest.mark.parametrize("which", [0, 1], ids=["attention", "mean"])
def test_predict_reads_the_test_file_as_training_did(runs, which, tmp_path, capsys):
    done, page = runs[which], tmp_path / "page.html"
    assert main(["predict", str(done.output), runs[2]["data.test"], "--html", str(page)]) == 0
    lines = [*map(json.loads, capsys.readouterr().out.splitlines())]
    stored = [*map(json.loads, (done.output / "predictions.jsonl").read_text().splitlines())]
    assert lines[0]["text"] == next(haystack(1, seed=1))["text"]
    for line, record in zip(lines, stored, strict=True):
        assert line["probabilities"] == pytest.approx(record["probabilities"], abs=1e-3)
    flagged = [
        line["flagged"]
        for line, record in zip(lines, stored, strict=True)
        if record["gold"] == "alarm"
    ]
    assert sum(flagged) / 50 == pytest.approx(done.results[0]["metrics"]["recall_at_fpr"])
    assert page.read_text().count("<article>") == 100
    said = re.findall(r'the recall of "alarm" is (\S+)', repr(done))  # Only a monitor says it.
    assert [*map(float, said)] == pytest.approx([] if which else [sum(flagged) / 50], abs=0.005)


@pytest.mark.slow
def test_a_saved_monitor_in_python(runs):
    probe, chats = (
        lightprobe.load_probe(runs[0].output),
        [row["text"] for row in haystack(20, seed=2)],
    )
    found = probe.probabilities(chats)
    assert probe.classes == ["calm", "alarm"]
    assert found.argmax(1).tolist() == [0, 1] * 10
    for scored, odds in zip(probe.token_scores(chats), found.log().diff(), strict=True):
        total = sum(score * weight for *_, score, weight in scored["tokens"])
        assert total == pytest.approx(float(odds), abs=0.01)
    probe.set_threshold(chats[::2], 0.2)
    assert sum(line["flagged"] for line in probe.predict(chats[::2])) == 1
    assert (found[::2, 1] > probe.threshold * 1.001).sum() == 1
    as_turn = [{"role": "user", "content": "a plain text"}]
    assert probe.probabilities(["a plain text"]).equal(probe.probabilities([as_turn]))
    with pytest.raises(UserError, match="in brackets"):
        probe.label(chats[0])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["attention", "rolling"])
def test_every_score_and_control_serves_a_probe_of_tokens(chat_model, kind, tmp_path):
    keys = {"data.train": write(tmp_path / "a.jsonl", haystack(24)), "backbone.name": chat_model}
    keys |= {"scores": ["dibs", "online", "variational", "conditional"], "output": tmp_path / "out"}
    keys |= {"controls": ["random", "word_type"], "data.cross_validate": True, "data.folds": 2}
    keys["probe.kind"] = kind
    keys |= {f"trainer.{key}": 1 for key in ("max_epochs", "min_steps", "variational_epochs")}
    done = lightprobe.run(
        "monitor", keys | {"wandb.mode": "disabled", "data.positive_class": "alarm"}
    )
    [results] = done.results
    names = {"dibs", "online_bits", "variational_bits", "conditional_information"}
    assert names <= results["metrics"].keys() & results["controls"]["random"]["metrics"].keys()
    assert "text_only" in results["baselines"]
    with pytest.warns(UserWarning, match="learned from chats"):
        done.probe.label(["a plain text"])


def test_check_marks_the_tokens_that_are_read(chat_model, tmp_path, capsys):
    rows = [{"text": chat(f"cat {n}", "dog"), "label": n % 2} for n in range(20)]
    keys = f"data.train={write(tmp_path / 'a.jsonl', rows)}", f"backbone.name={chat_model}"
    assert main(["check", "--config", "table", *keys, "data.tokens=assistant", "--show", "1"]) == 0
    lines, read = capsys.readouterr().out.splitlines(), ""
    for above, line in pairwise(lines):
        read += "".join(above[n] for n, mark in enumerate(line) if mark == "^")
    assert read == "dog"


def test_extract_writes_labels_beside_pooled_vectors(chat_model, tmp_path):
    rows = [{"text": "cat " * (n + 1), "label": n / 4} for n in range(20)]
    keys = f"data.train={write(tmp_path / 'a.jsonl', rows)}", f"backbone.name={chat_model}"
    settings = "backbone.layer=1", "data.cross_validate=true", "data.folds=2"
    assert main(["extract", "--config", "table", *keys, *settings, "--out", str(tmp_path)]) == 0
    with safe_open(tmp_path / "table.safetensors", "pt") as file:
        found = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    assert found["labels"].tolist() == [n / 4 for n in range(20)]
    torch.testing.assert_close(
        found["pooled"][3], found["vectors"][slice(*found["words"][3])].mean(0)
    )
