"""`data.background`: its three parts, the threshold, and the tests of long texts."""

import json
import random
from collections import defaultdict

import pytest
from chats import chat
from sklearn.metrics import roc_auc_score

import lightprobe
from datamodules.tables.background import with_background
from datamodules.tables.loading import load_table
from lightprobe.config.cells import load_config
from lightprobe.store.study import Study
from lightprobe.tasks.base import make_task
from lightprobe.views.report.build import study_tables
from lightprobe_core.errors import UserError

WORDS = ["the", "cat", "dog", "sat", "on", "a", "mat", "ran"]


def texts(count, length, seed):
    generator = random.Random(seed)
    return [" ".join(generator.choices(WORDS, k=length)) for _ in range(count)]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture
def keys(chat_model, tmp_path):
    rows = [
        {"text": f"{text} {'87'[n % 2]}", "label": ("calm", "alarm")[n % 2]}
        for n, text in enumerate(texts(60, 6, seed=0))
    ]
    (tmp_path / "ordinary.txt").write_text("\n".join(texts(80, 40, seed=1)))
    return {
        "data.train": write(tmp_path / "table.jsonl", rows),
        "data.background": str(tmp_path / "ordinary.txt"),
        "data.positive_class": "alarm",
        "data.group_column": "",
        "data.false_positive_rate": 0.1,
        "data.folds": 3,
        "backbone.name": chat_model,
        "backbone.layer": 0,
        "trainer.max_epochs": 1,
        "trainer.min_steps": 10,
        "trainer.lr": 0.02,
        "output": tmp_path / "run",
        "wandb.mode": "disabled",
    }


def table_of(keys):
    return make_task(load_config("monitor", keys)).table


def test_no_fold_tests_what_it_trains_on_or_what_set_its_threshold(keys):
    table, plain = table_of(keys), table_of(keys | {"data.background": None})
    folds, buried = [table, *table.later_folds()], table.splits["buried"]
    for fold, alone in zip(folds, [plain, *plain.later_folds()], strict=True):
        assert all(fold.splits[split] == alone.splits[split] for split in ("dev", "test"))
        added = {row for row in fold.splits["train"] if "ordinary.txt" in row.where}
        parts = [added, fold.splits["threshold"], fold.splits["background"]]
        assert [*map(len, parts)] == [20, 40, 20]
        assert len({row.text for part in parts for row in part}) == 80
        assert {row.label for part in parts for row in part} == {"calm"}
        tested = [buried[index] for index in table.shares["buried"][fold.fold_number]]
        inside = {row.where: row for row in fold.splits["test"]}
        assert sorted(row.where for row in tested) == sorted(inside)
        for row in tested:
            before, after = row.text.split(f" {inside[row.where].text} ")
            assert f"{before} {after}" in {filler.text for filler in parts[2]}
            assert row.label == inside[row.where].label
    assert sorted(n for share in table.shares["background"] for n in share) == [*range(20)]


@pytest.mark.parametrize("cross_validate", [True, False])
def test_a_buried_copy_is_trained_on_only_where_its_row_is(keys, tmp_path, cross_validate):
    (tmp_path / "ordinary.txt").write_text("\n".join(texts(80, 300, seed=1)))
    table = table_of(keys | {"data.cross_validate": cross_validate, "data.folds": 5})
    finals = [table.final_fold(True), table.final_fold(False)] if cross_validate else []
    for fold in [table, *table.later_folds(), *finals]:
        ordinary = [row.text for row in fold.splits["train"] if "ordinary.txt" in row.where]
        forms = defaultdict(list)
        for row in fold.splits["train"]:
            if "table.jsonl" in row.where:
                forms[row.where].append(row)
        assert len(forms) >= 30
        assert {*map(len, forms.values())} == {4}
        for row, copy in ((row, copy) for row, *copies in forms.values() for copy in copies):
            assert (copy.label, copy.related) == (row.label, row.related)
            before, after = copy.text.split(f" {row.text} ")
            assert any(f" {before} {after} " in text for text in ordinary)
            assert 300 < len(before + after) < 400
        if fold not in finals[1:]:
            assert forms.keys().isdisjoint(row.where for row in fold.splits["dev"])


def test_a_probe_of_pooled_texts_gets_no_buried_copies(keys):
    rows = table_of(keys | {"probe.kind": "linear"}).rows
    assert len(rows) == len({row.where for row in rows}) == 80


def test_the_reported_numbers_are_those_of_the_saved_probe(keys):
    keys |= {"data.cross_validate": False, "data.folds": 5, "text_only": False}
    done, splits = lightprobe.run("monitor", keys), table_of(keys).splits
    [result] = done.results

    def flagged(split, label):
        chosen = [row.text for row in splits[split] if row.label == label]
        return [line["flagged"] for line in done.probe.predict(chosen)]

    assert result["training"]["threshold_negatives"] == 40
    assert sum(flagged("threshold", "calm")) in (3, 4)  # The fourth highest is the threshold.
    for name, flags in {
        "recall_at_fpr": flagged("test", "alarm"),
        "recall_buried": flagged("buried", "alarm"),
        "false_positive_rate_buried": flagged("buried", "calm"),
        "false_positive_rate_background": flagged("background", "calm"),
    }.items():
        assert result["metrics"][name] == pytest.approx(sum(flags) / len(flags))
    for name, split in {"auroc": "test", "auroc_buried": "buried"}.items():
        scores = done.probe.probabilities([row.text for row in splits[split]])[:, 1]
        expected = roc_auc_score([row.label == "alarm" for row in splits[split]], scores)
        assert result["metrics"][name] == pytest.approx(expected)
    assert "no_background" not in [warning["code"] for warning in result["warnings"]]


@pytest.mark.parametrize("has_background", [True, False])
def test_cross_validation_counts_each_text_once_by_its_length(keys, has_background):
    keys |= {} if has_background else {"data.background": None}
    [result] = lightprobe.run("monitor", keys).results
    rows, metrics = result["lists"]["flags_by_length"], result["metrics"]

    def total(split, count, share=None):
        chosen = [row for row in rows if row["texts"] == split and row[count]]
        return sum(row[count] * (row[share] if share else 1) for row in chosen)

    assert total("test", "positives") == total("test", "negatives") == 30
    assert total("test", "positives", "recall") == pytest.approx(30 * metrics["recall_at_fpr"])
    assert total("background", "negatives") == 20 * has_background
    assert ("no_background" in [each["code"] for each in result["warnings"]]) != has_background
    if has_background:
        assert total("buried", "positives", "recall") == pytest.approx(
            30 * metrics["recall_buried"]
        )
        assert metrics["auroc_buried"] > 0.8
    captions = [table.caption for table in study_tables(Study(keys["output"]))]
    assert any(caption.startswith("Flags by length") for caption in captions)


def test_a_background_is_no_source_and_needs_no_baseline_column(keys, tmp_path):
    rows = [
        {"text": text, "label": ("calm", "alarm")[n % 2], "site": "ab"[n // 12], "guess": n % 2}
        for n, text in enumerate(texts(24, 6, seed=0))
    ]
    keys |= {"data.train": write(tmp_path / "sites.jsonl", rows), "data.folds": 5}
    keys |= {"data.source_column": "site", "data.baseline_column": "guess", "text_only": False}
    [result] = lightprobe.run("monitor", keys | {"trainer.save_probe": False}).results
    assert list(result["other_tests"]) == ["source:a", "source:b"]
    assert result["baselines"]["column:guess"] == 1


def test_what_a_backgrounds_messages_hold_unread_is_named(tmp_path):
    rows = [{"text": chat(f"ask {n}"), "label": n % 2} for n in range(20)]
    said = {"role": "user", "aside": "Some more words here."}
    ordinary = [{"text": [said | {"content": f"Hello {n}"}]} for n in range(8)]
    files = write(tmp_path / "a.jsonl", rows), write(tmp_path / "b.jsonl", ordinary)
    notes = with_background(load_table(files[0]), files[1], "0").notes
    assert any("aside" in note and "b.jsonl" in note for note in notes)


def test_among_chats_a_plain_text_is_a_message_and_only_the_role_grows(tmp_path):
    rows = [{"text": chat(f"ask {n}", f"say {n}", system="s"), "label": n % 2} for n in range(20)]
    ordinary = [{"text": f"One {n}. Two {n}."} for n in range(8)]
    files = write(tmp_path / "a.jsonl", rows), write(tmp_path / "b.jsonl", ordinary * 2)
    table = with_background(load_table(files[0]), files[1], "0", role="user")
    assert "copies of its own texts or the table's: 8." in table.notes[-1]
    assert [turn["role"] for turn in table.splits["threshold"][0].chat.messages] == ["user"]
    for row in table.splits["buried"]:
        system, user, assistant = row.text.split("\n")
        assert (system, user.split()[::2], assistant[:3]) == ("s", ["One", "ask", "Two"], "say")


@pytest.mark.parametrize(
    ("rows", "changes", "message"),
    [
        ([{"body": "a"}], {}, "no column 'text' or 'messages'"),
        ([{"text": "a"}, {"text": "b"}], {}, "gives 0 texts to train on"),
        ([{"text": "a", "split": "other"}], {}, "'other' names no split"),
        ([{"text": chat("a")}], {}, "holds chats, and the table plain texts"),
        ([{"text": "a"}], {"data.positive_class": None}, "needs data.positive_class"),
        ([{"text": "a", "label": "alarm"}], {}, "is labelled 'alarm'"),
    ],
)
def test_a_background_that_cannot_serve_is_refused(keys, tmp_path, rows, changes, message):
    with pytest.raises(UserError, match=message):
        table_of(keys | changes | {"data.background": write(tmp_path / "b.jsonl", rows)})


def test_a_rolling_probe_must_be_told_which_class_to_look_for(keys):
    unnamed = {"data.background": None, "data.positive_class": None}
    with pytest.raises(UserError, match="positive_class"):
        lightprobe.run("monitor", keys | unnamed | {"data.require_positive_class": False})


@pytest.mark.parametrize("is_table", [False, True])
def test_ordinary_texts_go_into_the_prompt_as_new_ones_do(keys, tmp_path, is_table):
    ordinary = texts(80, 40, seed=1)
    if is_table:
        rows = [{"text": text} for text in ordinary]
        keys["data.background"] = write(tmp_path / "ordinary.jsonl", rows)
    rows = [
        {"said": text, "who": "a", "label": ("calm", "alarm")[n % 2]}
        for n, text in enumerate(texts(60, 6, seed=0))
    ]
    keys |= {"data.train": write(tmp_path / "said.jsonl", rows), "data.prompt": "Bad? {said}\n"}
    splits = table_of(keys).splits
    read = {row.text + row.closing_space for row in splits["threshold"] + splits["background"]}
    assert len(read) == 60
    assert read <= {f"Bad? {text}\n" for text in ordinary}
    with pytest.raises(UserError, match="a table with the columns 'who', 'said'"):
        table_of(keys | {"data.prompt": "{who}: {said}"})


def test_an_ordinary_text_keeps_its_system_prompt_as_a_chat(keys, tmp_path):
    rows = [{"text": text, "system": "Be brief"} for text in texts(80, 40, seed=1)]
    keys |= {"data.background": write(tmp_path / "ordinary.jsonl", rows), "data.chat": True}
    opening = {row.chat.messages[0]["content"] for row in table_of(keys).splits["threshold"]}
    assert opening == {"Be brief"}


def test_a_background_keeps_the_reply_to_a_prompt_of_several_columns(tmp_path):
    def rows(numbers):
        replies = {n: chat("", f"say {n}")[1:] for n in numbers}
        return [{"do": "ask", "on": n, "reply": replies[n], "label": n % 2} for n in numbers]

    layout = {"text_column": ["do", "reply"], "prompt": "{do} {on}"}
    numbers = range(100, 116, 2)
    table = load_table(write(tmp_path / "a.jsonl", rows(range(20))), **layout)
    table = with_background(table, write(tmp_path / "b.jsonl", rows(numbers)), "0", **layout)
    assert len(table.splits["threshold"]) == 4
    for row in table.splits["threshold"]:
        assert row.chat.messages in [chat(f"ask {n}", f"say {n}") for n in numbers]


@pytest.mark.parametrize("form", ["two columns of chats", "two of texts", "chats in a text file"])
def test_a_background_keeps_its_replies(tmp_path, form):
    def halves(n):
        asked, said = chat(f"ask {n}", f"say {n}")
        return {"prompt": [asked], "completion": [said], "label": n % 2}

    numbers, names = range(100, 116, 2), ["prompt", "completion"]
    name, ordinary = {
        "two columns of chats": ("b.jsonl", map(halves, numbers)),
        "two of texts": ("b.json", ({names[0]: f"ask {n}", names[1]: f"say {n}"} for n in numbers)),
        "chats in a text file": ("b.txt", (chat(f"ask {n}", f"say {n}") for n in numbers)),
    }[form]
    table = load_table(write(tmp_path / "a.jsonl", map(halves, range(20))), text_column=names)
    table = with_background(table, write(tmp_path / name, ordinary), "0", text_column=names)
    assert len(table.splits["threshold"]) == 4
    for row in table.splits["threshold"]:
        assert row.chat.messages in [chat(f"ask {n}", f"say {n}") for n in numbers]
