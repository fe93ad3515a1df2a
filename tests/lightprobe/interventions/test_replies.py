"""Replies under steering, against `probe.steer` around the model's own `generate`."""

import json
import math
from contextlib import nullcontext
from statistics import fmean

import pytest
import torch
from chats import chat_model  # noqa: F401
from plain_hooks import load

import lightprobe
from backbones import HuggingFaceBackbone
from lightprobe.cli import main
from lightprobe.config.cells import load_config
from lightprobe.interventions.replies import read_prompts
from lightprobe.store.files import load_results, result_folders
from lightprobe.views.wandb.sharing import with_shared_names

PROMPTS = ["The cat <script>alert(1)</script> [red]\x1b[2J", "=She"]
GREEDY = {"max_new_tokens": 3, "do_sample": False}
GREEDY |= {"output_logits": True, "return_dict_in_generate": True}


@pytest.fixture
def train(tiny_models, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))

    def run(*more, model=tiny_models["llama"]):
        keys = [f"backbone.name={model}", f"output={tmp_path / 'out'}", "wandb.mode=disabled"]
        keys += [f"steer.prompts={tmp_path / 'prompts.txt'}", "steer.max_new_tokens=3"]
        keys += ["steer.strengths=[2]", "text_only=false"]
        return main(["train", "--config", "steer_number", *keys, *more])

    return run


def check_against_plain_generation(folder, name, encode):
    effect, probe = load_results(folder).interventions["steer"], lightprobe.load_probe(folder)
    model, tokenizer = load(name)
    costs = []
    for reply in (reply for reply in effect["replies"] if not reply["control"]):
        inputs, strength = encode(tokenizer, reply["prompt"]), reply["strength"]
        clean = model.generate(**inputs, **GREEDY).logits[0].double().log_softmax(-1)
        with probe.steer(model, strength) if strength else nullcontext():
            done = model.generate(**inputs, **GREEDY)
        written = done.sequences[0, inputs["input_ids"].shape[1] :]
        assert reply["text"] == tokenizer.decode(written, skip_special_tokens=True).strip()
        edited = done.logits[0].double().log_softmax(-1)
        nats = torch.nn.functional.kl_div(edited, clean, reduction="sum", log_target=True)
        assert reply["kl_bits"] == pytest.approx(float(nats) / math.log(2), rel=0.02, abs=1e-6)
        costs += [reply["kl_bits"]] if strength else []
    assert effect["strengths"][0]["kl_bits"] == pytest.approx(fmean(costs))
    assert min(costs) > 1e-5
    return effect


def test_only_a_studys_chosen_layer_replies_and_text_stays_text(
    train, tiny_models, tmp_path, capsys
):
    assert train("grid.backbone.layer=[1,2]") == 0
    printed = capsys.readouterr().out
    cells = {folder: load_results(folder) for folder in result_folders(tmp_path / "out")}
    [chosen] = [folder for folder in cells if "replies" in cells[folder].interventions["steer"]]
    assert f"probe is in {chosen}" in printed
    effect = check_against_plain_generation(
        chosen, tiny_models["llama"], lambda tokenizer, text: tokenizer(text, return_tensors="pt")
    )
    edits = [(0, False), (-2, False), (2, False), (-2, True), (2, True)]
    assert [(reply.prompt, reply.strength, reply.control) for reply in effect.replies] == [
        (prompt, *edit) for prompt in PROMPTS for edit in edits
    ]
    assert effect.verdict
    assert "towards singular, +2" in printed
    assert "\x1b" not in printed
    report = tmp_path / "out" / "report"
    assert "&lt;script&gt;alert(1)" in (report / "index.html").read_text()
    assert "\n'=She," in (report / "tables" / "replies.csv").read_text()
    assert "alert" not in json.dumps(with_shared_names(cells[chosen]))


def test_without_answers_a_probe_of_chats_gets_chats(train, chat_model, tmp_path, capsys):  # noqa: F811
    (tmp_path / "prompts.txt").write_text("Hello\nWhat is new?\n")
    keys = ["data.train=sample/chats.jsonl", "data.text_column=messages", "data.group_column=topic"]
    keys += ["steer.answers={}", "backbone.layer=1"]
    assert train(*keys, model=chat_model) == 0

    def encode(tokenizer, text):
        turn = [{"role": "user", "content": text}]
        return tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")

    assert not check_against_plain_generation(tmp_path / "out", chat_model, encode).verdict
    assert "What is new?" in (tmp_path / "out" / "report" / "index.html").read_text()
    (tmp_path / "prompts.txt").write_text("Goodbye\n")
    assert train(*keys, model=chat_model) == 2
    assert "holds another experiment" in capsys.readouterr().err


def test_what_cannot_reply_is_refused_before_training(train, tiny_models, tmp_path, capsys):
    assert train(model=tiny_models["bert"]) == 2
    assert "cannot write replies" in capsys.readouterr().err
    (tmp_path / "prompts.txt").write_text("\n")
    assert train() == 2
    assert "holds no rows" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.TXT", "Go, now\n\nStop\n"),
        ("a", "```\nGo, now\nStop\n```"),
        ("a.txt", 'prompt\n"Go, now"\nStop'),
        ("a.txt", '{"prompt": "Go, now"}\n{"prompt": "Stop"}'),
    ],
)
def test_a_file_of_lines_gives_only_its_prompts(tiny_models, tmp_path, name, content):
    (tmp_path / name).write_text(content)
    keys = {"steer.prompts": str(tmp_path / name), "backbone.layer": 1}
    backbone = HuggingFaceBackbone(tiny_models["llama"])
    assert read_prompts(load_config("steer_number", keys), backbone, False)[0] == [
        "Go, now",
        "Stop",
    ]
