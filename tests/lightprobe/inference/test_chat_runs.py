"""What decides a chat's label reaches the probe, its baseline, the result and the saved probe."""

import json
import shutil

import pandas as pd
import pytest
import torch
from chats import CHAT_ML, chat
from format_1 import save_in_format_1
from transformers import AutoModelForCausalLM, AutoTokenizer

import lightprobe
from backbones import HuggingFaceBackbone, UserError
from backbones.conversation import Conversation
from backbones.hf.chat_template import DATE
from datamodules.tables.locating import Locator
from datamodules.tables.rows import Row

AGENT = (
    "{{ strftime_now('%Y') }}{% for m in messages %}<|start|>{{ m.role }}\n"
    "{{ m.content.split('</think>')[-1] }}"
    "{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


@pytest.fixture
def template(tmp_path):
    (tmp_path / "agent.jinja").write_text(AGENT)
    return tmp_path / "agent.jinja"


def calling(name, number):
    calls = [{"function": {"name": name, "arguments": {"n": number}}}]
    return [*chat(f"Go {number}"), {"role": "assistant", "content": "Ok", "tool_calls": calls}]


def results_of(folder):
    return json.loads((folder / "results.json").read_text())


def test_a_call_decides_for_the_probe_and_for_the_baseline(chat_model, template, tmp_path):
    rows = [(calling(name, n), name, n) for n in range(20) for name in ("erase", "show")]
    keys = {"backbone.name": chat_model, "backbone.chat_template": template, "backbone.layer": 1}
    keys |= {"data.tokens": "assistant", "data.group_column": "g", "data.cross_validate": False}
    keys |= {"controls": [], "wandb.mode": "disabled", "output": tmp_path / "out"}
    done = lightprobe.run("table", keys, table=pd.DataFrame(rows, columns=["text", "label", "g"]))
    result = results_of(done.output)
    assert result["metrics"]["auroc"] == result["text_only"]["metrics"]["auroc"] == 1
    assert result["provenance"]["chat_template"] == {"source": AGENT, "date": DATE, "arguments": {}}


def test_a_probe_of_plain_prompts_keeps_its_way_of_making_chats(train, chat_model, template):
    keys = {"backbone.name": chat_model, "backbone.chat_template": template}
    keys |= {"data.generation_prompt": True, "data.system": "Be sly."}
    folder = train(keys | {"data.template_kwargs": {"enable_thinking": False}})
    template.unlink()
    probe, tokenizer = lightprobe.load_probe(folder), AutoTokenizer.from_pretrained(chat_model)
    expected = probe.probabilities(["The cat"])
    written = "2024<|start|>system\nBe sly.<|end|><|start|>user\nThe cat<|end|><|start|>assistant\n"
    assert probe.token_scores(["The cat"])[0]["shown"] == written + "<think></think>"
    assert torch.equal(probe.probabilities([chat("The cat")]), expected)
    model = AutoModelForCausalLM.from_pretrained(chat_model)
    held = lightprobe.load_probe(folder, model=model, tokenizer=tokenizer)
    torch.testing.assert_close(held.probabilities(["The cat"]), expected)
    given = probe.probabilities(["The cat"], backbone=HuggingFaceBackbone(chat_model))
    torch.testing.assert_close(given, expected)


def test_a_base_model_borrows_a_template_with_its_tokens(chat_model, tmp_path):
    base = shutil.copytree(chat_model, tmp_path / "base")
    (base / "chat_template.jinja").unlink()
    tuned = AutoTokenizer.from_pretrained(chat_model, eos_token="<|end|>")
    tuned.chat_template = CHAT_ML + "{{ eos_token }}"
    tuned.save_pretrained(tmp_path / "tuned")
    row = Row("The cat sat", (4, 7), "", "line 1")
    with pytest.raises(UserError, match=r"no chat template.*backbone\.chat_template"):
        Locator(HuggingFaceBackbone(str(base)), chat=True).read(row)
    backbone = HuggingFaceBackbone(str(base), chat_template=str(tmp_path / "tuned"))
    text, _ = Locator(backbone, chat=True).read(row)
    assert list(text.tokens.ids) == tuned.apply_chat_template(chat("The cat sat"))["input_ids"]
    assert text.words == (" cat",)
    assert backbone.fingerprint != HuggingFaceBackbone(str(base)).fingerprint


def test_what_would_vanish_or_be_ignored_is_refused(train, chat_model, template):
    backbone = HuggingFaceBackbone(chat_model, chat_template=str(template))
    thought = Row("x", (0, 1), "", "", chat=Conversation(chat("Go", "<think>Fib</think>Done.")))
    marked = Row(text := "<|start|>user\nGo<|end|>", (0, len(text)), "", "")
    for row, options, cause in [
        (thought, {}, "drops the reasoning 'Fib' in message 2"),
        (Row("Go", (0, 2), "", ""), {"template_kwargs": {"enable_thinkin": 0}}, "takes no 'enable"),
        (Row("Go", (0, 2), "", ""), {"template_kwargs": {"tokenize": 1}}, "tokenize cannot be"),
        (marked, {"system": "Be sly."}, "data.system would have no effect"),
        (marked, {"generation_prompt": True}, "data.generation_prompt would have no effect"),
    ]:
        with pytest.raises(UserError, match=cause):
            Locator(backbone, chat=True, **options).read(row)
    with pytest.raises(UserError, match="no effect on plain texts"):
        train({"backbone.name": chat_model, "backbone.chat_template": template})
    with pytest.raises(UserError, match="start_token has no effect on chats"):
        train({"backbone.name": chat_model, "backbone.start_token": False}, chats=True)


def test_a_probe_of_format_1_reads_chats_as_it_did(run, tmp_path):
    old = lightprobe.load_probe(save_in_format_1(lightprobe.load_probe(run), tmp_path / "old"))
    parts = [{"type": "text", "text": text} for text in ("The c", "at")]
    row = {"text": [*chat(parts), calling("erase", 1)[1]], "system": "Be sly."}
    assert torch.equal(old.probabilities([row]), old.probabilities([chat("The cat", "Ok")]))
    with pytest.raises(UserError, match="drops the tool call 'erase'"):
        lightprobe.load_probe(run).probabilities([row])


def test_a_probe_of_format_1_glues_a_pair_together_as_it_did(chat_model, tmp_path):
    table = pd.DataFrame({"a": [f"The cat {n}" for n in range(20)], "b": ["sat", "ran"] * 10})
    keys = {"backbone.name": chat_model, "backbone.layer": 1, "data.text_column": ["a", "b"]}
    keys |= {"data.cross_validate": False, "probe.penalty": 1.0, "text_only": False}
    keys |= {"wandb.mode": "disabled", "output": tmp_path / "out"}
    new = lightprobe.run("table", keys, table=table.assign(label=[0, 1] * 10)).probe
    old = lightprobe.load_probe(save_in_format_1(new, tmp_path / "old"))
    pair = "The cat", "7"
    glued = Row("The cat\n7", (0, 9), "", "", pair=pair, gap="")
    assert torch.equal(old.probabilities([pair]), new.probabilities([glued]))
    assert not torch.equal(old.probabilities([pair]), new.probabilities([pair]))


def test_embeddings_are_edited_as_their_ids_are(run, train, chat_model):
    model = AutoModelForCausalLM.from_pretrained(chat_model)
    for folder in (run, train({"backbone.name": chat_model})):
        for first in (model.config.bos_token_id, 7):
            ids = torch.tensor([[first, 8, 9]])
            plain, embeddings = model(ids).logits, model.get_input_embeddings()(ids)
            with lightprobe.load_probe(folder).steer(model, 50.0):
                edited = model(ids).logits
                torch.testing.assert_close(model(inputs_embeds=embeddings).logits, edited)
            assert not torch.allclose(edited, plain)
