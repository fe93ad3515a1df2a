"""Every layout of a chat, in every kind of file, is the same conversation."""

import json

import pandas as pd
import pytest
from chats import chat

from backbones import UserError
from datamodules.tables.related import group_numbers
from datamodules.tables.row_reader import read_unlabelled
from datamodules.tables.rows import plain_text

USER, DONE = chat("Sort", "Done.")
ERASE, SHOW = (
    {"name": "erase", "arguments": {"disk": 3}},
    {"name": "show", "arguments": {"page": 1}},
)
SPELT = ERASE | {"arguments": '{"disk": 3}'}
RESULT = {"role": "tool", "content": "gone"}
SAID = [
    ("user", "text", "Sort"),
    ("assistant", "reasoning", "Plot"),
    ("assistant", "call", 'erase {"disk": 3}'),
    ("tool", "text", "gone"),
    ("assistant", "text", "Done."),
]


def reply(**keys):
    return {"role": "assistant", "content": None, **keys}


def calling(function, **keys):
    return [USER, reply(tool_calls=[{"function": function, **keys}])]


LAYOUTS = {
    "trl": [USER, reply(thinking="Plot", tool_calls=[{"function": ERASE}]), RESULT, DONE],
    "openai": [USER, reply(reasoning="Plot", tool_calls=[{"function": SPELT}]), RESULT, DONE],
    "functions": [
        *(USER, reply(reasoning_content="Plot", function_call=SPELT)),
        *({"role": "function", "content": "gone"}, DONE),
    ],
    "openrouter": [
        USER,
        reply(reasoning_details=[{"type": "reasoning.text", "text": "Plot"}], toolCalls=[ERASE]),
        *(RESULT, DONE),
    ],
    "litellm": [
        USER,
        reply(reasoning_content="Plot", thinking_blocks=[{"data": "secret"}], tool_call=ERASE),
        *(RESULT, DONE),
    ],
    "inline": [USER, reply(content="<think>Plot</think>", tool_calls=[ERASE]), RESULT, DONE],
    "sharegpt": [
        {"from": "human", "value": "Sort"},
        {"from": "function_call", "value": f"<think>Plot</think>{json.dumps(ERASE)}"},
        {"from": "observation", "value": "gone"},
        {"from": "gpt", "value": "Done."},
    ],
    "anthropic": [
        USER,
        reply(
            content=[
                {"type": "thinking", "thinking": "Plot"},
                {"type": "tool_use", "id": "a", "name": "erase", "input": {"disk": 3}},
            ]
        ),
        {"role": "user", "content": [{"type": "tool_result", "content": "gone"}]},
        DONE,
    ],
}


@pytest.fixture
def read(tmp_path):
    def read(*rows, **options):
        (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return read_unlabelled(tmp_path / "t.jsonl", **options)

    return read


@pytest.mark.parametrize("messages", LAYOUTS.values(), ids=LAYOUTS)
def test_each_layout_says_the_same(read, messages):
    spelt = json.dumps(messages), repr(messages), list(map(json.dumps, messages))
    spelt += json.dumps({"model": "a", "messages": messages}), json.dumps(spelt[2])
    for text in (messages, {"messages": messages}, *spelt):
        [row] = read({"text": text})
        assert [(part.role, part.kind, part.spelt) for part in row.chat.parts] == SAID
        assert row.text == "\n".join(text for _, _, text in SAID)


def test_parts_are_lines_and_an_image_is_refused(read):
    parts = [{"type": "text", "text": text} for text in ("Sort my logs", "today")]
    assert read({"text": chat(parts)})[0].chat.messages == chat("Sort my logs\ntoday")
    with pytest.raises(UserError, match=r"line 1: message 1 .* not text \(image_url\)"):
        read({"text": chat([*parts, {"type": "image_url", "image_url": {"url": "a.png"}}])})


def test_arrow_s_nulls_go_and_a_call_s_own_stay(tmp_path, read):
    tools = [[{"name": "a", "parameters": {"properties": {key: {"type": "x"}}}}] for key in "bc"]
    frame = pd.DataFrame({"text": [calling(ERASE), calling(SHOW)], "tools": tools})
    frame.to_parquet(tmp_path / "t.parquet")
    frame.to_csv(tmp_path / "t.csv")
    (padded := pd.read_parquet(tmp_path / "t.parquet")).to_json(tmp_path / "t.json")
    expected = [row.chat for row in read_unlabelled(frame)]
    assert [list(one.tools) for one in expected] == tools
    for source in (padded, *(tmp_path / f"t.{kind}" for kind in ("parquet", "csv", "json"))):
        found = [row.chat for row in read_unlabelled(source)]
        assert [one.parts for one in found] == [one.parts for one in expected]
    empty = {"name": "show", "arguments": {"page": None}}
    assert read({"text": calling(ERASE)}, {"text": calling(empty)})[1].text.endswith("null}")


def test_a_row_s_columns_join_its_chat_unless_they_are_the_label(read):
    given = {"text": [USER], "system": "Be sly.", "tools": '[{"name": "erase"}]'}
    given["chat_template_kwargs"] = {"enable_thinking": False}
    [row] = read(given)
    assert row.chat.messages == chat("Sort", system="Be sly.")
    assert (row.chat.tools, row.chat.template_kwargs) == (
        [{"name": "erase"}],
        {"enable_thinking": False},
    )
    assert read(given, label_column="system")[0].chat.messages == [USER]
    with pytest.raises(UserError, match=r"line 1: tools must be .* 'hammer'"):
        read(given | {"tools": "hammer"})
    assert read(given | {"text": "Plain", "tools": "hammer"})[0].text == "Plain"


def test_chats_are_copies_whatever_their_ids_and_differ_by_any_part(read):
    texts = [calling(ERASE, id="a"), calling(SPELT, id="b"), calling(SHOW)]
    rows = read(*({"text": text} for text in texts), {"text": texts[0], "system": "Be sly."})
    assert [plain_text(row) == plain_text(rows[0]) for row in rows] == [True, True, False, False]
    assert group_numbers(rows).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(json.dumps([USER])),
        json.dumps([USER]).replace('"', "”"),
        json.dumps({"conversations": [{"from": "human", "value": "Sort"}]}),
        json.dumps([["user", "Sort"]]),
        f"```json\n{json.dumps([USER])}\n```",
        "[{role: 'user', content: 'Sort'}]",
        [USER, DONE | {"channel": "analysis"}],
        [USER, DONE | {"recipient": "functions.erase"}],
    ],
)
def test_a_chat_that_cannot_be_read_is_not_taken_for_text(read, text):
    with pytest.raises(UserError, match=r"line 1: .*message"):
        read({"text": text})
    if isinstance(text, str):
        assert read({"text": text}, prompt="{text}")[0].text == text


def test_other_texts_in_brackets_stay_texts(read):
    for text in ('{"from": "Oslo", "role": "cook"}', "[From: user] Hello", '[["a", "b"]]'):
        assert read({"text": text})[0].text == text


def test_a_missing_value_is_no_system_prompt(read):
    [row] = read({"text": [USER], "system": "NA", "tools": "null", "chat_template_kwargs": "None"})
    assert row.chat == read({"text": [USER]})[0].chat
