"""The templates of released models, which TRL's package ships, on a tiny model."""

import importlib.util
import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from chats import chat, plain_states

from backbones import HuggingFaceBackbone, UserError
from backbones.hf.chat_template import DATE
from backbones.hf.growing_text import role_chooser
from backbones.hf.token_reader import HuggingFaceTokenReader
from backbones.hf.tokenizer import NO_FRAME
from datamodules.tables.locating import Locator
from datamodules.tables.row_reader import read_unlabelled
from datamodules.vectors.cache import cached_vectors

TRL = importlib.util.find_spec("trl")
pytestmark = pytest.mark.skipif(not TRL, reason="needs trl, of the dev extra")

DISK = {"disk": {"type": "string", "description": "Which."}}
SCHEMA = {"name": "erase", "description": "Wipes.", "parameters": {"properties": DISK}}
TOOLS = [{"type": "function", "function": SCHEMA}]
ARGUMENTS = {"disk": "logs", "passes": 37}


def agent(reasons=True, arguments=ARGUMENTS):
    call = {"type": "function", "function": {"name": "erase", "arguments": arguments}}
    first, last = ({"reasoning_content": text} if reasons else {} for text in ("Plot", "Fib"))
    return [
        *chat("Sort them", system="Be sly."),
        {"role": "assistant", "content": "", "tool_calls": [call], **first},
        {"role": "tool", "content": "vanished"},
        {"role": "assistant", "content": "Done.", **last},
    ]


def path_of(name):
    return Path(TRL.origin).with_name("chat_templates") / f"{name}.jinja"


@pytest.fixture(scope="module")
def model(tiny_models, tmp_path_factory):
    """A base model, with room for the longest of the system turns."""
    folder = tmp_path_factory.mktemp("base")
    transformers.AutoTokenizer.from_pretrained(tiny_models["gpt2"]).save_pretrained(folder)
    config = transformers.AutoConfig.from_pretrained(tiny_models["gpt2"], n_positions=2048)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def row_of(tmp_path):
    def read(messages, **columns):
        (tmp_path / "t.jsonl").write_text(json.dumps({"text": messages, **columns}))
        return read_unlabelled(tmp_path / "t.jsonl")[0]

    return read


def lent(model, name):
    return HuggingFaceBackbone(model, chat_template=str(path_of(name)))


# Each with as much of an agent's chat as it can show.
SHOWN = {
    "qwen3": (agent(), TOOLS),
    "qwen3_5_think": (agent(), TOOLS),
    "gptoss": (agent(), TOOLS),
    "glm4moe": (agent(), TOOLS),
    "deepseekv4_1_flash": (agent(), TOOLS),
    "gemma4_v10": (agent(), TOOLS),
    "llama3_1": (agent(reasons=False), TOOLS),
    "llama3_2": (agent(reasons=False), TOOLS),
    "deepseekv3": (agent(reasons=False, arguments='{"disk":"logs","passes":37}'), None),
    "gemma3": (chat("Sort them", "Done.", system="Be sly."), None),
}


@pytest.mark.parametrize("name", SHOWN)
def test_a_chat_has_the_ids_and_vectors_of_plain_transformers(model, row_of, name):
    messages, tools = SHOWN[name]
    backbone, row = lent(model, name), row_of(messages, tools=tools)
    [text] = Locator(backbone).locate([row]).texts
    source = path_of(name).read_text()
    source = source.replace('strftime_now("%Y-%m-%d")', repr(DATE))
    ids = transformers.AutoTokenizer.from_pretrained(model).apply_chat_template(
        messages, tools=tools, chat_template=source, date_string="26 Jul 2024"
    )["input_ids"]
    assert list(text.tokens.ids) == ids
    [encoded] = backbone.encode([text], [2], torch.device("cpu"))
    torch.testing.assert_close(encoded.vectors[2][0], plain_states(model, ids, 2)[1:].mean(0))

    def read(role):
        return " ".join(Locator(backbone, tokens=role).locate([row]).texts[0].words)

    said, calls = read("assistant"), len(messages) == 5
    expected = ["Done.", *(["erase", "logs", "37"] if calls else [])]
    expected += ["Fib"] if "reasoning_content" in messages[-1] else []
    assert [word for word in expected if word not in said] == []
    assert [word for word in ("Sort", "sly", "vanished", "Wipes") if word in said] == []
    assert read("user").strip() == "Sort them"
    assert not calls or read("tool").strip() == "vanished"


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("llama3_1", "drops the reasoning 'Plot' in message 3"),
        ("llama3_2", "drops the reasoning 'Plot' in message 3"),
        ("gemma", "the system's text 'Be sly.'.*System role not supported"),
        ("gemma3", "tool 'erase'.*reasoning 'Plot'.*call 'erase'.*refuses the tool result"),
        ("deepseekv3", "drops the definition of the tool 'erase', the reasoning 'Plot'"),
        ("deepseek_r1_distill", "the tool call 'erase' in message 3"),
    ],
)
def test_what_a_template_cannot_show_is_named(model, row_of, name, named):
    with pytest.raises(UserError, match=f"line 1: .*{named}"):
        Locator(lent(model, name)).locate([row_of(agent(), tools=TOOLS)])


def test_a_second_call_and_the_text_beside_a_call_do_not_vanish(model, row_of):
    messages = agent(reasons=False)[:3]
    messages[2]["content"] = "On it."
    with pytest.raises(UserError, match="drops the assistant's text 'On it"):
        Locator(lent(model, "llama3_1")).locate([row_of(messages)])
    messages[2]["tool_calls"].append({"function": {"name": "show", "arguments": {}}})
    with pytest.raises(UserError, match="drops the tool call 'show'"):
        Locator(lent(model, "gptoss")).locate([row_of(messages)])


def test_another_model_s_own_key_does_not_vanish(model, row_of):
    user, reply = chat("Go", "On it.")
    with pytest.raises(UserError, match="drops the 'function_calls' of message 2"):
        Locator(lent(model, "qwen3")).locate(
            [row_of([user, reply | {"function_calls": "erase()"}])]
        )


def test_a_template_its_arguments_and_its_date_each_reach_the_cache(model, row_of):
    def vectors(name, **arguments):
        backbone = lent(model, name)
        locator = Locator(backbone, generation_prompt=True, template_kwargs=arguments)
        texts = locator.locate([row_of(chat("Hi"))]).texts
        return tuple(
            cached_vectors(backbone, texts, [1], torch.device("cpu")).matrices[1][:][0].tolist()
        )

    found = [vectors("qwen3"), vectors("qwen3", enable_thinking=False), vectors("llama3_2")]
    assert len({*found, vectors("llama3_2", strftime_now="2001-02-03")}) == 4
    assert vectors("qwen3") == found[0]


def test_reasoning_that_is_dropped_by_design_is_counted(model, row_of):
    cases = [
        ("qwen3", agent(), 0),
        ("qwen3", [*agent(), *chat("Sure?")], 1),
        ("gptoss", agent(), 1),
    ]
    for name, messages, count in cases:
        locator = Locator(lent(model, name))
        [text] = locator.locate([row_of(messages)]).texts
        assert (locator.dropped_reasoning, "Plot" in text.string) == (count, not count)


@pytest.mark.parametrize(
    ("name", "written"), [("llama3_2", "03 Feb 2001"), ("gptoss", "2001-02-03")]
)
def test_another_date_can_be_asked_for(model, row_of, name, written):
    locator = Locator(lent(model, name), template_kwargs={"strftime_now": "2001-02-03"})
    assert written in locator.locate([row_of(chat("Hi"))]).texts[0].string


def test_a_template_that_takes_only_parts_gets_them(model, row_of):
    locator = Locator(lent(model, "idefics3"), tokens="assistant")
    assert locator.locate([row_of(chat("Hi", "Done."))]).texts[0].words[0].strip() == "Done."


@pytest.mark.parametrize(
    ("name", "role", "is_served"),
    [
        ("qwen3", "assistant", True),
        ("qwen3", "user", False),
        ("gptoss", "assistant", False),
        ("gptoss", "user", True),
        ("llama3_1", "assistant", True),
        ("llama3_1", "user", False),
    ],
)
def test_a_growing_chat_is_read_as_its_messages_or_refused(model, row_of, name, role, is_served):
    tokenizer, (messages, tools) = transformers.AutoTokenizer.from_pretrained(model), SHOWN[name]
    tokenizer.chat_template = path_of(name).read_text()
    markers = sorted({*re.findall(r"<\|\w+\|>|</?think>", tokenizer.chat_template)})
    tokenizer.add_special_tokens({"extra_special_tokens": markers})
    reader = HuggingFaceTokenReader(tokenizer, None, NO_FRAME)
    make = role_chooser(reader, role, {*tokenizer.all_special_ids})

    def compare(row):
        written = reader.of_chat(row.chat, role, False)
        chosen = [token for token, _ in make().add(written.ids).units]
        assert chosen == written.chosen.nonzero()[0].tolist() != []

    compare(row_of(chat("Sort them", "Done.", "Why?", "To see.")))
    if is_served:
        compare(row_of(messages, tools=tools))
    else:
        with pytest.raises(UserError, match="in a chat that holds"):
            compare(row_of(messages, tools=tools))


@pytest.mark.parametrize(
    ("name", "role", "is_served"),
    [
        ("qwen3", "assistant", True),
        ("qwen3", "user", False),
        ("gptoss", "assistant", False),
        ("gptoss", "user", True),
        ("llama3_1", "user", False),
    ],
)
def test_a_written_chat_is_read_as_its_messages_or_refused(model, row_of, name, role, is_served):
    reader, (messages, tools) = lent(model, name).token_reader, SHOWN[name]

    def compare(row):
        written = reader.of_chat(row.chat, role, False)
        marked = reader.of_marked(written.string, role)
        assert marked.offsets[marked.chosen].tolist() == written.offsets[written.chosen].tolist()
        assert marked.chosen.any()

    compare(row_of(chat("Sort them", "Done.", "Why?", "To see.")))
    if is_served:
        compare(row_of(messages, tools=tools))
    else:
        with pytest.raises(UserError, match="in a text that holds"):
            compare(row_of(messages, tools=tools))
