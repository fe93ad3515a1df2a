"""A model, a table and vectors that are already in memory."""

import copy
import json

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from synthetic import REPOSITORY
from tiny_models import assert_same, encode

import lightprobe
from backbones import HuggingFaceBackbone, LoadedBackbone, Text, UserError

NOUNS = ["cat", "dog", "man", "mat", "sea", "book", "word", "shore", "garden", "number"]
FRAME = pd.DataFrame(
    {"text": f"The {first} {word} the {second}", "label": word}
    for first in NOUNS
    for second in NOUNS[:3]
    for word in ("sat on", "is in")
)
KEYS = {"wandb.mode": "disabled", "text_only": False}
TEXTS = [Text.from_words(["The", "cat", "sat"])]


def load(folder, kind=transformers.AutoModelForCausalLM):
    return kind.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)


def state_of(model):
    """All that a user could see change."""
    modules = [
        (part.training, len(part._forward_hooks), len(part._forward_pre_hooks), sorted(vars(part)))
        for part in model.modules()
    ]
    weights = [
        (weight.requires_grad, weight.stride(), weight.data_ptr(), weight.grad is None)
        for weight in model.parameters()
    ]
    return modules, weights, model.config.to_dict()


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_a_run_in_memory_equals_one_from_files_and_leaves_the_model_as_it_was(chat_model):
    model, tokenizer = load(chat_model)
    model.train().transformer.h[0].eval().requires_grad_(False)
    model(torch.tensor([[1, 2]])).logits.sum().backward()
    model.transformer.h[1].register_forward_hook(lambda *_: None)
    before, weights = state_of(model), copy.deepcopy(model.state_dict())
    gradient, generator = model.lm_head.weight.grad.clone(), torch.get_rng_state()
    keys = KEYS | {"controls": ["random", "random_above_embeddings"], "grid.backbone.layer": [1, 3]}

    done = lightprobe.run("table", keys, model=model, tokenizer=tokenizer, table=FRAME)
    found = done.probe.probabilities(FRAME.text[:4])
    assert state_of(model) == before
    assert torch.equal(torch.get_rng_state(), generator)
    torch.testing.assert_close([model.state_dict(), model.lm_head.weight.grad], [weights, gradient])

    FRAME.to_csv("own.csv", index=False)
    named = keys | {"backbone.name": chat_model, "data.train": "own.csv", "output": "files"}
    other = lightprobe.run("table", named)
    for result, expected in zip(done.results, other.results, strict=True):
        for part in (lambda cell: cell, lambda cell: cell["controls"]["random_above_embeddings"]):
            assert part(result)["metrics"] == pytest.approx(part(expected)["metrics"], abs=1e-4)
    folder = done.folders[[cell["id"] for cell in done.results].index(done.best["id"])]
    in_memory = lightprobe.load_probe(
        other.folders[done.folders.index(folder)], model=model, tokenizer=tokenizer
    )
    for probe in (other.probe, lightprobe.load_probe(folder), in_memory):
        torch.testing.assert_close(probe.probabilities(FRAME.text[:4]), found, atol=1e-4, rtol=0)

    highest = max(cell["metrics"]["auroc"] for cell in done.results)
    assert done.best["nested"]["saved_metrics"]["auroc"] == highest
    assert len(done.summary) == 3
    assert "AUROC" in repr(done)
    assert "<table" in done._repr_html_()
    assert done.plot().axes[0].get_xlabel() == "layer"
    assert done.plot("roc")._repr_png_().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_model_that_has_trained_further_is_another_model(chat_model, cache):
    model, tokenizer = load(chat_model)

    def run():
        keys = KEYS | {"backbone.layer": 2}
        return lightprobe.run("table", keys, model=model, tokenizer=tokenizer, table=FRAME)

    first = run()
    assert run().results == first.results
    entries = len([*cache.rglob("entry.json")])
    model.transformer.wte.weight.data[-1, 0] += 1e-3  # A token that no text and no trial has.
    second = run()
    assert second.results[0]["id"] != first.results[0]["id"]
    assert len([*cache.rglob("entry.json")]) == 2 * entries
    with pytest.raises(UserError, match="differs from that in: weights"):
        first.probe.label(["The cat"])
    with pytest.raises(UserError, match="model in memory"):
        lightprobe.load_probe(second.output).label(["The cat"])
    with (
        model.transformer.h[0].mlp.register_forward_hook(lambda _, __, output: 2 * output),
        pytest.warns(UserWarning, match="computes something else"),
    ):
        second.probe.label(["The cat"])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", ["bert", "t5", "llama"])
def test_vectors_are_those_of_the_model_by_name(tiny_models, name, device):
    model, tokenizer = load(tiny_models[name], transformers.AutoModel)
    backbone, named = (
        LoadedBackbone(model.train().to(device), tokenizer),  # On a GPU, `train` fetches kernels.
        HuggingFaceBackbone(tiny_models[name]),
    )
    assert_same(encode(backbone, TEXTS)[0][0], encode(named, TEXTS)[0][0])
    assert torch.equal(backbone.token_table().vectors, named.token_table().vectors)


def test_a_hook_is_honoured_and_changes_the_fingerprint(chat_model):
    model, tokenizer = load(chat_model)
    plain = LoadedBackbone(model, tokenizer)
    fingerprint, [expected] = plain.fingerprint, encode(plain, TEXTS, [1])[0]
    model.transformer.h[0].register_forward_hook(lambda _, __, output: output + 1)
    hooked = LoadedBackbone(model, tokenizer)
    assert hooked.differences(fingerprint) == ["trial"]
    assert_same(encode(hooked, TEXTS, [1])[0][0], expected + 1)


def test_mistakes_are_named(chat_model):
    model, tokenizer = load(chat_model)
    given = {"model": model, "tokenizer": tokenizer, "table": FRAME}
    cases = [
        ({}, given | {"tokenizer": None}, "needs its tokenizer"),
        ({}, given | {"model": chat_model}, "not a str"),
        ({}, given | {"table": {"text": ["a"]}}, "Its keys are: text"),
        ({"workers": 2}, given, "workers=1"),
        ({"backbone.name": "gpt2"}, given, "backbone.name follows from"),
        ({"backbone.revision": "v2"}, given, "no effect on a model in memory"),
    ]
    for overrides, arguments, message in cases:
        with pytest.raises(UserError, match=message):
            lightprobe.run("table", overrides, **arguments)


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["exact", "means"])
def test_vectors_in_any_form_give_one_probe_with_a_direction(solver):
    scale = torch.tensor([1.0, 10, 0.1])
    vectors = torch.randn(400, 3, generator=torch.Generator().manual_seed(0)) * scale
    labels = vectors[:, 0] - vectors[:, 1] / 10 > 0
    keys = {"probe.solver": solver, "scores": []}
    results, probe = lightprobe.probe_tensors(vectors, labels, keys, return_probe=True)
    frame = pd.DataFrame(vectors.numpy())
    for form in [(list(vectors), list(labels)), (frame, pd.DataFrame({"y": labels.numpy()}))]:
        assert lightprobe.probe_tensors(*form, keys)["metrics"] == results["metrics"]
    expected = probe(vectors).softmax(-1)
    for form in (vectors.numpy(), vectors.tolist(), frame, pd.Series(list(vectors.numpy()))):
        torch.testing.assert_close(probe(form).softmax(-1), expected)
        torch.testing.assert_close(probe.probabilities(form), expected)
    truth = torch.tensor([1, -0.1, 0])
    if solver == "means":
        truth = vectors[labels].mean(0) - vectors[~labels].mean(0)
    assert torch.cosine_similarity(probe.direction[:2], truth[:2], dim=0) > 0.999
    assert float(probe.direction.norm()) == pytest.approx(1)
    with pytest.raises(UserError, match="equally many"):
        lightprobe.probe_tensors([np.zeros(2), np.zeros(3)], [0, 1], keys)


@pytest.mark.hub
@pytest.mark.slow
def test_the_example_notebook_runs_in_under_ten_lines(monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    cells = json.loads((REPOSITORY / "examples/own_table.ipynb").read_text())["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    *lines, last = filter(None, code.splitlines())
    exec("\n".join(lines), names := {})
    assert len(lines) + 1 < 10
    assert eval(last, names).argmax(1).tolist() == [1, 0]
    assert names["done"].best["metrics"]["auroc"] > 0.9


@pytest.mark.slow
def test_a_probe_of_an_adapted_model_refuses_the_bare_one(chat_model):
    import peft

    model, tokenizer = load(chat_model)
    settings = peft.LoraConfig(
        target_modules=["c_fc"], init_lora_weights=False, fan_in_fan_out=True
    )
    (adapted := peft.get_peft_model(model, settings)).save_pretrained("adapter")
    keys = KEYS | {"backbone.name": "adapter", "backbone.layer": 2, "probe.penalty": 10}
    done = lightprobe.run("table", keys, table=FRAME)
    given = lightprobe.load_probe(done.output, model=adapted, tokenizer=tokenizer)
    assert_same(given.probabilities(["The cat"]), done.probe.probabilities(["The cat"]))
    plain = load(chat_model)[0]
    bare = lightprobe.load_probe(done.output, model=plain, tokenizer=tokenizer)
    with pytest.raises(UserError, match="with an adapter"):
        bare.label(["The cat"])
    with pytest.warns(UserWarning, match="differs from that in: weights"), bare.steer(plain):
        pass


def test_a_head_sees_that_its_model_has_changed(chat_model):
    model, tokenizer = load(chat_model)
    backbone = LoadedBackbone(model, tokenizer, site="head", head=1)
    before = backbone.fingerprint
    model.transformer.wte.weight.data[-1] += 1
    backbone.refresh()
    assert backbone.differences(before) == ["weights"]
