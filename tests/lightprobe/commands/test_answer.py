"""`lightprobe answer`: what it writes, and that it resumes and loses nothing."""

import csv
import json
import shlex

import pytest
import torch
from chats import chat_model  # noqa: F401
from plain_hooks import load

from backbones.hf.generation import HuggingFaceGenerator
from lightprobe.cli import build_parser, main
from lightprobe.config.cells import load_experiment

CITIES = ["Oslo", "Lima, the old", "Oslo", 'a "big" one']


def read(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def answer(tiny_models, tmp_path):
    with (tmp_path / "in.csv").open("w", newline="") as file:
        rows = [[city, "Norway", f"00{n}", "3"] for n, city in enumerate(CITIES)]
        csv.writer(file).writerows([["city", "gold", "id", "start"], *rows])

    def run(*more, out="out.csv", table="in.csv", model=tiny_models["llama"], gold="gold"):
        paths = [str(model), str(tmp_path / table), "--out", str(tmp_path / out)]
        options = ["--question", "Where is {city}?", "--gold", gold, "--max-new-tokens", "3"]
        return main(["answer", *paths, *options, *more])

    return run


def test_a_chat_model_is_asked_through_its_template_and_graded(answer, chat_model, tmp_path):  # noqa: F811
    model, tokenizer = load(chat_model)
    turn = [{"role": "user", "content": "Where is Oslo?"}]
    inputs = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
    done = model.generate(
        **inputs,
        max_new_tokens=3,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    reply = tokenizer.decode(done.sequences[0, -3:], skip_special_tokens=True).strip()
    rows = [{"city": "Oslo", "gold": gold, "n": 1.5} for gold in (["Atlantis", reply], "Atlantis")]
    (tmp_path / "in.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    assert answer(table="in.jsonl", out="out.jsonl", model=chat_model) == 0
    confidence = float(torch.cat(done.logits).log_softmax(-1).amax(-1).mean())
    added = {"question": "Where is Oslo?", "reply": reply}
    added["confidence"] = pytest.approx(confidence, abs=1e-4)
    assert [*map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())] == [
        row | added | {"correct": correct} for row, correct in zip(rows, (1, 0), strict=True)
    ]


def test_a_stopped_run_goes_on_and_keeps_every_column(answer, tmp_path, monkeypatch, capsys):
    assert answer("backbone.max_tokens=1", out="whole.csv") == 0
    advised = shlex.split(capsys.readouterr().out.splitlines()[-1])
    args, overrides = build_parser().parse_known_args(advised[1:])
    data = load_experiment(args.config, [*args.settings, *overrides]).configs[0].data
    assert (data.train, data.text_column) == (str(tmp_path / "whole.csv"), "question")
    generate, asked = HuggingFaceGenerator.generate, []

    def stopping(self, prompts, *arguments):
        asked.append(len(prompts))
        yield next(generate(self, prompts, *arguments))
        if len(prompts) > 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(HuggingFaceGenerator, "generate", stopping)
    for status in (130, 130, 0, 0):
        assert answer("backbone.max_tokens=1") == status
        assert (tmp_path / "out.csv").exists() == (status == 0)
        with (tmp_path / ".out.csv.replies").open("a") as journal:
            journal.write('\n{"cut sho')
    assert asked == [3, 2, 1]
    written, given = read(tmp_path / "out.csv"), read(tmp_path / "in.csv")
    assert written == read(tmp_path / "whole.csv")
    assert [{name: row[name] for name in given[0]} for row in written] == given


def test_nothing_is_written_over(answer, tmp_path, capsys):
    assert answer() == 0
    with (tmp_path / "out.csv").open("a") as file:
        file.write("my own row\n")
    before = {path: path.read_bytes() for path in tmp_path.glob("*.csv")}
    assert answer() == answer(out="in.csv") == 2
    assert capsys.readouterr().err.count("holds something else") == 2
    assert answer(table="out.csv", out="again.csv") == answer("seed=1", out="again.csv") == 2
    assert {path: path.read_bytes() for path in tmp_path.glob("*.csv")} == before


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("city,country\nOslo,Norway\n", "--question and --gold"),
        ("city,gold\nOslo,Norway\nLima,\n", "line 3: 'gold' must hold an answer"),
        ("city,gold\n,Norway\n", "line 2: this row has no text"),
        ("city,gold,correct\nOslo,Norway,1\n", "has a column 'correct'"),
        (f"city,gold\n{'far ' * 900},Norway\n", "line 2: this prompt has"),
    ],
    ids=["no gold column", "no gold", "no question", "a column is taken", "too long"],
)
def test_a_mistake_is_named(answer, tmp_path, capsys, table, message):
    (tmp_path / "bad.csv").write_text(table)
    assert answer(table="bad.csv") == 2
    assert message in capsys.readouterr().err
