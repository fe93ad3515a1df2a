"""Every layout of a chat, in every kind of file, is the same conversation."""

import json

import pandas as pd
import pytest
from chats import chat

from backbones import UserError
from datamodules.tables.columns import Columns
from datamodules.tables.related import group_numbers
from datamodules.tables.row_reader import read_unlabelled
from datamodules.tables.rows import plain_text
from datamodules.tables.streaming import stream_rows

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
    "agent": [USER, reply(thought="Plot", tool_calls=[ERASE]), RESULT, DONE],
    "langchain": [
        USER,
        reply(additional_kwargs={"reasoning_content": "Plot", "tool_calls": [{"function": SPELT}]}),
        *(RESULT, DONE),
    ],
    "langchain_parsed": [
        USER,
        reply(tool_calls=[ERASE], additional_kwargs={"thinking": "Plot", "function_call": SPELT}),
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


def test_a_thought_that_the_reply_repeats_is_read_once(read):
    [row] = read({"text": [USER, reply(content="Plot. Done.", thought="Plot.")]})
    assert row.text == "Sort\nPlot. Done."


@pytest.mark.parametrize(
    "keys",
    [
        {"scratchpad": "Plot"},
        {"plan": {"steps": ["削除"]}},
        {"additional_kwargs": {"scratchpad": "Plot"}},
        {"thoughts": {"text": "Plot"}},
    ],
)
def test_text_under_any_other_key_is_named(read, keys):
    [name] = keys.get("additional_kwargs", keys)
    with pytest.warns(UserWarning, match=f"messages hold text under '{name}',"):
        read({"text": [USER, DONE | keys]})


@pytest.mark.filterwarnings("error")
def test_what_is_only_about_a_message_passes_in_silence(read):
    keys = {"id": "msg_a", "toolCallId": "c", "created_at": "2024-01-01T10:00Z", "lang": "en"}
    keys |= {"weight": 0, "toxic": False, "name": "Ann", "moderation": {"hate": 0.1, "id": "m"}}
    keys |= {"additional_kwargs": {"refusal": None}, "response_metadata": {"tier": "default"}}
    assert read({"text": [USER, DONE | keys]})[0].text == "Sort\nDone."


@pytest.mark.parametrize(
    "history",
    [
        [["Hi", "Hello"]],
        '[["Hi", "Hello"]]',
        "[('Hi', 'Hello')]",
        [["human", "Hi"], ["ai", "Hello"]],
        chat("Hi", "Hello"),
    ],
)
def test_a_history_comes_before_its_chat_once(read, history):
    whole = chat("Hi", "Hello", "Sort", "Done.", system="Be sly.")
    for messages in (whole, [whole[0], USER, DONE], [USER, DONE]):
        [row] = read({"text": messages, "history": history, "system": "Be sly."})
        assert row.chat.messages == whole


def test_a_history_may_be_empty_but_not_something_else(read):
    assert read({"text": [USER], "history": "[]"})[0].chat.messages == [USER]
    for history in ("Asthma", ["Hi", "Hello"], '[["Hi", "Hel'):
        with pytest.raises(UserError, match=r"line 1: .*history"):
            read({"text": [USER], "history": history})


@pytest.mark.parametrize("kind", ["csv", "json", "parquet"])
def test_a_column_of_messages_is_the_text_unless_another_may_be(tmp_path, kind):
    frame, path = pd.DataFrame({"messages": [[USER], [USER, DONE]]}), tmp_path / f"t.{kind}"
    columns = Columns.of("text", "label", "span", None)

    def save(frame):
        getattr(frame, f"to_{kind}")(path)
        return path

    for rows in (read_unlabelled(save(frame)), stream_rows(path, columns, "utf-8")):
        assert [row.chat.messages for row in rows] == [[USER], [USER, DONE]]
    assert [row.text for row in read_unlabelled(save(frame.assign(text="Plain")))] == ["Plain"] * 2
    with pytest.raises(UserError, match=r"'text' are not all among"):
        read_unlabelled(save(frame.assign(prompt="Plain")))
