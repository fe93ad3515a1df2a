"""Runs on each layout, from the config to the predictions, the report and the saved probe."""

import itertools
import json
from pathlib import Path

import pandas as pd
import pytest
import transformers
from chats import chat
from safetensors import safe_open
from sklearn.metrics import roc_auc_score

import lightprobe
from lightprobe.cli import main
from lightprobe.config.cells import load_config
from lightprobe.tasks.base import make_task
from lightprobe.views.terminal import plain_console, show_results
from lightprobe.views.warnings.rules import describe_lost
from lightprobe_core.errors import UserError

STEMS = ["".join(letters) for letters in itertools.product("bcdf", "aeiou", "lm")]
UNREAD = {"backbone.name": "never loaded", "backbone.layer": 1}


@pytest.fixture
def run(tmp_path, monkeypatch, tiny_models):
    monkeypatch.chdir(tmp_path)
    keys = {"backbone.name": tiny_models["gpt2"], "backbone.layer": 1, "wandb.mode": "disabled"}
    keys |= {"data.cross_validate": False, "text_only": False, "output": "out"}

    def train(overrides, *typed):
        return lightprobe.run(
            "table", [*(f"{k}={v}" for k, v in (keys | overrides).items()), *typed]
        )

    return train


def lines_of(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def test_files_of_classes_with_a_prompt_train_transfer_and_predict(run, capsys):
    Path("past.json").write_text(json.dumps([f"{stem}ted" for stem in STEMS]))
    now = pd.DataFrame({"id": [f"n{n}" for n in range(40)], "verb": [f"{s}ing" for s in STEMS]})
    now.to_csv("now.csv", index=False)
    Path("more.txt").write_text("waited\nhated\n")
    done = run(
        {"data.train": "{past: past.json, now: now.csv}", "data.prompt": r"Verb:\n{verb}"},
        "data.transfer=[{past: more.txt}, {past: past.json, now: now.csv}]",
    )
    assert done.best["classes"] == ["now", "past"]
    assert list(done.best["other_tests"]) == ["transfer:more.txt", "transfer:now.csv+past.json"]
    of_now = [line for line in lines_of("out/predictions.jsonl") if line["gold"] == "now"]
    assert {line["file"] for line in of_now} == {"now.csv"}
    for line in of_now:
        row = now.iloc[line["row"]]
        assert (line["id"], line["text"]) == (row["id"], f"Verb:\n{row['verb']}")

    line, probe = of_now[0], lightprobe.load_probe("out")
    verb, wanted = now.verb[line["row"]], pytest.approx(line["probabilities"], abs=1e-3)
    for given in ([verb], [{"verb": verb}], now.iloc[[line["row"]]]):
        assert probe.predict(given)[0]["probabilities"] == wanted
    now[["verb"]].rename(columns={"verb": "word"}).to_csv("renamed.csv", index=False)
    now[["verb"]].to_csv("alone.csv", index=False)
    for arguments in (["now.csv"], ["alone.csv"], ["renamed.csv", "--text-column", "word"]):
        capsys.readouterr()
        assert main(["predict", "out", *arguments]) == 0
        answer = json.loads(capsys.readouterr().out.splitlines()[line["row"]])
        assert (answer["row"], answer["probabilities"]) == (line["row"], wanted)


def test_alpacas_three_columns_are_the_chats_that_they_stand_for(run, chat_model, capsys):
    rows = [(f"Say {stem}", "twice" * (n % 3 == 0), stem * 2) for n, stem in enumerate(STEMS)]
    alpaca = pd.DataFrame(rows, columns=["instruction", "input", "output"])
    alpaca = alpaca.assign(label=[*"ab"] * 20, split=["train"] * 24 + ["dev"] * 8 + ["test"] * 8)
    alpaca.to_json("alpaca.json", orient="records")
    chats = [chat(f"{asked}\n{more}".strip(), reply) for asked, more, reply in rows]
    alpaca[["label", "split"]].assign(text=chats).to_json("chats.json", orient="records")
    keys = {"backbone.name": chat_model, "data.tokens": "user"}
    run(keys | {"data.train": "chats.json", "output": "plain"})
    keys |= {"data.train": "alpaca.json", "data.chat": True}
    run(keys, "data.text_column=[instruction,output]", r"data.prompt={instruction}\n{input}")

    wanted = [line["probabilities"]["a"] for line in lines_of("plain/predictions.jsonl")]
    assert len(set(wanted)) == 8
    wanted = pytest.approx(wanted, abs=1e-3)
    assert [line["probabilities"]["a"] for line in lines_of("out/predictions.jsonl")] == wanted
    for given in (alpaca[32:], chats[32:]):
        answers = lightprobe.load_probe("out").predict(given)
        assert [answer["probabilities"]["a"] for answer in answers] == wanted
    alpaca.set_axis([*"pqrst"], axis=1).to_csv("renamed.csv", index=False)
    for arguments in ("alpaca.json", "renamed.csv --text-column p q r"):
        capsys.readouterr()
        assert main(["predict", "out", *arguments.split()]) == 0
        answers = map(json.loads, capsys.readouterr().out.splitlines()[32:])
        assert [answer["probabilities"]["a"] for answer in answers] == wanted


def test_each_column_of_yes_and_no_has_its_own_auroc(run, tiny_models, capsys):
    rows = [
        (f"{stem}{' cold' * cold}{' loud' * loud}", "yes" if cold else "no", loud ^ (n % 5 == 0))
        for n, (stem, cold, loud) in enumerate(itertools.product(STEMS, (0, 1), (0, 1)))
    ]
    frame = pd.DataFrame(rows, columns=["text", "cold", "loud"])
    frame.to_csv("t.csv", index=False)
    keys = {"data.train": "t.csv", "data.label_column": "[cold,loud]"}
    result = run(keys, "data.cross_validate=true", "data.folds=2", "text_only=true").results[0]
    lines = pd.json_normalize(lines_of("out/predictions.jsonl"))
    assert list(lines["gold.loud"]) == [str(frame.loud[row]) for row in lines["row"]]
    for name in ("cold", "loud"):
        by_fold = [
            roc_auc_score(fold[f"gold.{name}"] == "1", fold[f"probability_of_yes.{name}"])
            for _, fold in lines.groupby("fold")
        ]
        assert result["heads"][name]["metrics"]["auroc"] == pytest.approx(
            sum(by_fold) / 2, abs=0.01
        )
    assert result["headline"] == "auroc"
    show_results(result, plain_console())
    assert {"cold", "loud"} <= set(capsys.readouterr().out.splitlines())

    probe = lightprobe.load_probe("out")
    [answer] = probe.predict(["bal cold"])
    assert answer["predicted"] == {"cold": "1", "loud": "0"}
    assert answer["probability_of_yes"]["cold"] > 0.5 > answer["probability_of_yes"]["loud"]
    with pytest.raises(UserError, match="several"):
        _ = probe.direction

    keys |= {"backbone.name": tiny_models["gpt2"], "backbone.layer": 1}
    assert (
        main(
            [
                "extract",
                "--config",
                "table",
                "--out",
                "v",
                *map("{0[0]}={0[1]}".format, keys.items()),
            ]
        )
        == 0
    )
    with safe_open("v/table.safetensors", "pt") as file:
        places = [place["row"] for place in json.loads(file.metadata()["rows"])]
        assert file.get_tensor("labels")[1].tolist() == frame.loud[places].tolist()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("backbone.init_seed=1", "backbone.init_seed has no effect without a random twin"),
        ("data.dev=t.csv data.test=t.csv data.seed=1", "data.seed has no effect"),
        ("data.name=en_ewt", "data.name has no effect"),
        ("data.test=u.csv data.cross_validate=auto data.folds=3", "data.folds has no effect"),
        ("data.false_positive_rate=0.2", "data.false_positive_rate has no effect"),
        ("backbone.window=100000", "backbone.window has no effect on .* reads at most"),
        ("task=tag text_only=true data.cross_validate=auto data.train={a:_a}", "only task=label"),
    ],
)
def test_a_key_that_would_be_ignored_is_refused(run, settings, cause):
    pd.DataFrame({"text": STEMS, "label": list("abcd") * 10}).to_csv("t.csv")
    pd.DataFrame({"text": ["one", "two"], "label": list("ab")}).to_csv("u.csv")
    with pytest.raises(UserError, match=cause):
        run({"data.train": "t.csv"}, *(part.replace(":_", ": ") for part in settings.split()))


def test_a_start_token_must_matter_to_one_of_the_models(tmp_path, tiny_models, capsys):
    pd.DataFrame({"text": STEMS, "label": list("ab") * 20}).to_csv(tmp_path / "t.csv")

    def plan(models, *keys):
        keys = str(tmp_path / "t.csv"), f"output={tmp_path / 'out'}", "backbone.layer=1", *keys
        return main(["probe", "--dry-run", models, *keys])

    bert = tiny_models["bert"]
    assert plan(f"[{bert},{tiny_models['gpt2']}]", "backbone.start_token=false") == 0
    assert plan(bert, "protocol=paper") == 0
    assert plan(bert, "backbone.start_token=false") == 2
    assert "backbone.start_token has no effect on" in capsys.readouterr().err


def test_a_completion_that_is_not_read_is_pointed_out():
    table = pd.DataFrame({"prompt": STEMS, "completion": "No", "label": list("ab") * 20})
    config = load_config("table", UNREAD | {"data.train": "-", "data.text_column": "prompt"})
    notes = make_task(config, {"train": table}).notes
    assert any("data.text_column=[prompt,completion]" in note for note in notes)


@pytest.fixture
def answers(run):
    rows = [(f"Is it {stem}?", f"{stem} is... so!", f"{stem} is not!?", 0.5) for stem in STEMS]
    frame = pd.DataFrame(rows, columns=["question", "good", "bad", "guess"])
    frame.to_csv("answers.csv", index=False)
    frame.to_parquet("answers.parquet")
    return {"data.train": "answers.csv", "data.minimal_pair": "[good, bad]"}


@pytest.mark.filterwarnings("ignore:Nothing is flagged")
def test_a_probe_of_answers_never_reads_one_without_its_question(run, answers, tiny_models, capsys):
    probe = run(answers | {"data.text_column": "question"}).probe
    alone = pd.DataFrame({"question": ["Is it bal?"], "text": ["bal is so"]})
    alone.to_csv("alone.csv", index=False)
    with pytest.raises(UserError, match="takes pairs"):
        probe.predict(alone)
    for named in ([], ["--text-column", "text"]):
        assert main(["predict", "out", "alone.csv", *named]) == 2
        assert "takes pairs" in capsys.readouterr().err
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_models["gpt2"])
    with pytest.raises(UserError, match="spans or pairs"), probe.watch(model):
        pass


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"data.baseline_column": "[guess]"}, "one score"),
        ({"ask.prompt": "Is {good} right?", "ask.answers": "{'0': a, '1': b}"}, "the same of both"),
        ({"data.train": "answers.parquet", "data.encoding": "latin-1"}, "encoding has no effect"),
    ],
)
def test_what_cannot_tell_anything_of_a_table_is_refused(run, answers, settings, cause):
    with pytest.raises(UserError, match=cause):
        run(answers | settings)


def test_an_encoding_that_one_file_needs_is_kept(run, answers):
    Path("more.csv").write_bytes("good,bad\nné,nè\n".encode("latin-1"))
    keys = {"data.train": "answers.parquet", "data.transfer": ["more.csv"]}
    keys |= {"data.minimal_pair": ["good", "bad"], "data.encoding": "latin-1"}
    table = make_task(load_config("table", keys | UNREAD)).table
    assert [row.text for row in table.splits["transfer:more.csv"]] == ["né", "nè"]


def test_a_token_of_two_words_spoils_no_whole_text(run):
    rows = [(f"{stem} don't won't can't", n % 2) for n, stem in enumerate(STEMS)]
    pd.DataFrame(rows, columns=["text", "label"]).to_csv("a.csv", index=False)
    task = make_task(load_config("table", {"data.train": "a.csv"} | UNREAD))
    counts = {"train_examples": 40, "table_words": 280, "table_shared_subword_words": 240}
    assert describe_lost(counts, (), task.expected_counts) == ""
    assert "one token that covers two words" in describe_lost(counts, (), ())
