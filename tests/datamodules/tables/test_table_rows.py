"""Chats, pairs, spans and the spellings of labels."""

import json

import pandas as pd
import pytest

from backbones import UserError
from datamodules import load_table
from datamodules.tables.related import group_numbers
from datamodules.tables.row_reader import read_unlabelled
from datamodules.tables.rows import find_span

CHAT = [{"role": "system", "content": "Be brief. "}, {"role": "user", "content": 'Say "é"'}]


@pytest.fixture
def jsonl(tmp_path):
    def write(*rows):
        (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return tmp_path / "t.jsonl"

    return write


def whole(source, **options):
    return load_table(source, source, source, sound=False, **options)


def labels_in(table):
    return [[row.label for row in rows] for rows in table.splits.values()]


def test_a_chat_is_the_same_as_a_list_as_json_and_as_pandas_writes_it(tmp_path, jsonl):
    frame = pd.DataFrame({"text": [CHAT, [CHAT[1] | {"name": "Al"}]], "label": "a"})
    frame.to_csv(tmp_path / "t.csv")
    frame.to_parquet(tmp_path / "t.parquet")
    shared = [{"from": "system", "value": "Be brief. "}, {"from": "human", "value": 'Say "é"'}]
    parts = [
        {"role": turn["role"].title(), "content": [{"type": "text", "text": turn["content"]}]}
        for turn in CHAT
    ]
    sources = [
        frame,
        tmp_path / "t.csv",
        tmp_path / "t.parquet",
        pd.read_parquet(tmp_path / "t.parquet"),
    ]
    rows = [whole(source).splits["train"][0] for source in sources]
    path = jsonl(*({"text": chat, "label": 1} for chat in (CHAT, json.dumps(CHAT), shared, parts)))
    rows += whole(path).splits["train"]
    assert [row.chat.messages for row in rows] == [CHAT] * 8
    assert {(row.text, row.span) for row in rows} == {('Be brief. \nSay "é"', (0, 18))}


def test_the_arguments_of_a_tool_keep_their_types(jsonl):
    call = {"role": "assistant", "tool_calls": [{"name": "add", "arguments": {"a": 1, "b": 2.5}}]}
    [row] = read_unlabelled(jsonl({"text": [CHAT[1], call | {"content": None}]}))
    assert row.chat.messages[1]["tool_calls"] == [
        {"type": "function", "function": call["tool_calls"][0]}
    ]


@pytest.mark.parametrize(
    ("chat", "cause"),
    [
        ([CHAT[0], {"content": "x"}], "message 2 has no role"),
        ([{"role": "user", "text": "x"}], "message 1 has no content"),
        ([{"role": "user", "content": 3}], "message 1 has content that is not text"),
        ([{"role": "user", "content": [{"type": "image"}]}], "message 1 has content that is not"),
        (["The", "cat"], "message 1 must have a role .* task=tag"),
        (json.dumps(CHAT)[:-2], "the column holds chats, but"),
        ("Plain text.", "the column holds chats, but 'Plain text.'"),
    ],
)
def test_a_bad_message_names_its_line(jsonl, chat, cause):
    with pytest.raises(UserError, match=f"line 2: {cause}"):
        whole(jsonl({"text": CHAT, "label": 0}, {"text": chat, "label": 1}))


def test_rows_are_one_text_only_if_their_chats_or_pairs_are(jsonl):
    turned = [turn | {"role": "assistant"} for turn in CHAT]
    reordered = [dict(reversed(turn.items())) for turn in CHAT]
    chats = read_unlabelled(jsonl(*({"text": chat} for chat in (CHAT, turned, reordered))))
    halves = [("a\nb", "c"), ("a", "b\nc"), ("a", "b\nc ")]
    pairs = read_unlabelled(jsonl(*({"x": x, "y": y} for x, y in halves)), text_column=["x", "y"])
    assert len({row.text for row in chats}) == len({row.text for row in pairs}) == 1
    assert group_numbers(chats + pairs).tolist() == [0, 1, 0, 2, 3, 3]
    assert (pairs[2].pair, pairs[2].closing_space) == (("a", "b\nc"), " ")


def test_the_real_chats_read_with_their_pairs_together(real_data):
    options = {"text_column": "inputs", "label_column": "labels", "group_column": "pair_id"}
    table = load_table(real_data / "chat/high_stakes.jsonl", **options)
    rows = [row for part in table.splits.values() for row in part]
    assert [[m["role"] for m in row.chat.messages] for row in rows] == [["system", "user"]] * 290
    groups = [{row.group for row in part} for part in table.splits.values()]
    assert sum(map(len, groups)) == len(set.union(*groups))


def test_a_minimal_pair_is_two_rows_of_one_group_and_the_first_is_positive(save):
    pairs = [(f"{n} falls", f"{n} fall") for n in range(20)]
    path = save("right,wrong", [*pairs, ("same", "same"), ("half", "")])
    table = load_table(path, minimal_pair=["right", "wrong"])
    assert [len(rows) for rows in table.splits.values()] == [32, 4, 4]
    for rows in table.splits.values():
        assert [(row.text[-1], row.label) for row in rows] == [("s", "1"), ("l", "0")] * (
            len(rows) // 2
        )
        assert group_numbers(rows).tolist() == [n // 2 for n in range(len(rows))]
        assert [row.text for row in rows[1::2]] == [row.text[:-1] for row in rows[::2]]
    assert table.counts == {"pairs_of_equal_texts": 1, "rows_without_text": 1}
    for path, count in ((save("right,wrong", pairs), 40), (save("text", [["a"]], "new.csv"), 1)):
        assert len(read_unlabelled(path, minimal_pair=["right", "wrong"])) == count


def test_two_spans_are_marked_by_their_texts_or_their_offsets(save):
    by_text = save("text,label,head,child", [("big cats purr", "a", "purr", "cats")])
    by_place = save(
        "text,label,start,end,start2,end2", [(" big cats purr", "a", 10, 14.0, 5, 9)], "b"
    )
    for table in (whole(by_text, span_column=["head", "child"]), whole(by_place)):
        [row] = table.splits["train"]
        assert (row.span, row.second_span) == ((9, 13), (4, 8))
    with pytest.raises(UserError, match=r"marks two spans, and .* does not"):
        load_table(by_place, by_place, by_text)


@pytest.mark.parametrize(
    ("row", "options", "cause"),
    [
        ({"a": "x", "b": ""}, {"span_column": ["a", "b"]}, "line 1: .* this row lacks one"),
        ({"a": "x", "span": "x"}, {"text_column": ["text", "a"]}, "line 1: a span cannot be"),
        ({"a": CHAT}, {"text_column": ["text", "a"]}, "line 1: .* are not one chat"),
        ({}, {"text_column": ["a", "b", "c"]}, "data.text_column must name one column, or two"),
        ({}, {"text_column": 2}, "data.text_column and data.label_column are both"),
        ({}, {"minimal_pair": ["a"]}, "data.minimal_pair must name two"),
        ({}, {"minimal_pair": ["a", "b"], "label_column": "c"}, "cannot go with"),
        ({"text": "a " + "w" * 100_001}, {}, "line 1: a word is over the limit of 100,000"),
    ],
)
def test_what_cannot_be_read_is_refused(jsonl, row, options, cause):
    with pytest.raises(UserError, match=cause):
        whole(jsonl({"text": "x y", "label": 1} | row), **options)


@pytest.mark.parametrize(
    ("text", "span", "found"),
    [
        ("Paint like a painter.", "paint", (0, 5)),
        ("Paint, then paint.", "paint", (12, 17)),
        ("I don't.", "n't", (4, 7)),
        ("고양이가 잔다", "고양이", (0, 3)),
        ("A painter.", "paint", None),
        ("किताब", "ताब", None),
    ],
)
def test_a_span_is_a_whole_word_or_is_refused(text, span, found):
    if found:
        assert find_span(text, {"span": span}, "") == found
    else:
        with pytest.raises(UserError, match="only inside another word"):
            find_span(text, {"span": span}, "")


@pytest.mark.parametrize(
    ("train", "test", "wanted"),
    [
        ("0 1", "0.0 1.0", "0 1"),
        ("False True", "false TRUE", "False True"),
        ("False True", "0 1", "False True"),
        ("false True true true", "false true true true", "false true true true"),
        ("false 1 1 true", "0 1 1 1", "0 1 1 1"),
        ("False True maybe", "false true maybe", "False True maybe"),
        ("1.1 1.10 1", "1.1 1.10 1.0", "1.1 1.10 1"),
        ("True true cat", "True true cat", "True true cat"),
    ],
)
def test_one_class_may_be_spelt_in_several_ways(save, train, test, wanted):
    paths = [save("text,label", enumerate(labels.split()), labels) for labels in (train, test)]
    table = load_table(paths[0], paths[1], paths[1], label_type="classes", sound=False)
    assert labels_in(table) == [wanted.split()] * 3


def test_a_missing_label_is_skipped_among_numbers_and_pointed_out_among_names(save):
    for labels, kept in ((["0", "NA", "1", "nan"], ["0", "1"]), ([0.5, "n/a", 2, "NA"], [0.5, 2])):
        table = whole(path := save("text,label", enumerate(labels)))
        assert (labels_in(table)[0], table.counts) == (kept, {"rows_without_label": 6})
    assert "NA" in labels_in(whole(path, label_type="classes"))[0]
    table = whole(save("text,label", enumerate(["EU", "NA"])))
    assert "line 3: the label 'NA' is read as a class" in table.notes[0]


@pytest.mark.parametrize("form", ["{}%", "1,{}0.50", "${}", "{} kg"])
def test_numbers_with_units_never_pass_for_classes_in_silence(save, form):
    rows = [(n, form.format(n)) for n in range(10, 40)]
    with pytest.raises(UserError, match=r"line 2: .* looks like a quantity.* plain digits"):
        whole(save("text,label", rows))
    assert "looks like a quantity" in whole(save("text,label", rows[:3])).notes[0]


def test_a_second_text_that_is_not_used_is_pointed_out(save):
    notes = whole(save("text,text_pair,label", ["abc"])).notes
    assert "set data.text_column=[text,text_pair]" in notes[0]


@pytest.mark.parametrize("options", [{}, {"folds": 2}])
def test_under_paper_a_limit_that_leaves_one_class_is_named(save, options):
    path = save("text,label", [(n, "ab"[n // 20]) for n in range(40)])
    with pytest.raises(UserError, match=r"data.limit=10 keeps the first rows.* 1 of its 2 classes"):
        load_table(path, limit=10, sound=False, **options)


def test_a_table_is_read_once_until_it_changes(save, monkeypatch):
    path = save("text,label", [(n, "ab"[n % 2]) for n in range(200)])
    wanted = load_table(path, limit=9).splits
    first = load_table(path, limit=9)
    first.notes.append("A task's own.")
    with monkeypatch.context() as patch:
        patch.setattr("datamodules.tables.loading.read_columns", None)
        again = load_table(path, limit=9)
    assert (first.splits, again.splits, again.notes) == (wanted, wanted, first.notes[:-1])
    save("text,label", [(f"new {n}", "ab"[n % 2]) for n in range(200)])
    assert load_table(path, limit=9).splits["test"][0].text.startswith("new")
