"""A probe knows its model by the weights, wherever they lie and however they are loaded."""

import json
import shutil

import pytest
import torch
from chats import chat
from format_1 import save_in_format_1
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import lightprobe
from backbones import UserError
from lightprobe.cli import main

CHATS = [chat("The cat sat"), chat("The dog is running")]
DTYPES = ["float32", "bfloat16", "float16"]
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def model(chat_model):
    return AutoModelForCausalLM.from_pretrained(chat_model)


@pytest.fixture
def tokenizer(chat_model):
    return AutoTokenizer.from_pretrained(chat_model)


def scores(run, **options):
    return lightprobe.load_probe(run, **options).probabilities(CHATS)


def fine_tune(model):
    model(torch.arange(1, 9)[None], labels=torch.arange(1, 9)[None]).loss.backward()
    torch.optim.Adam(model.parameters(), lr=1e-6).step()


def test_predict_finds_a_moved_model(train, chat_model, tmp_path, capsys):
    shutil.copytree(chat_model, "first")
    folder = train({"backbone.name": "first"})
    save_in_format_1(lightprobe.load_probe(folder), "old")
    (tmp_path / "texts.txt").write_text("The cat sat\n")
    for probe in (str(folder), "old"):
        capsys.readouterr()
        assert main(["predict", probe, "texts.txt"]) == 0
        expected = json.loads(capsys.readouterr().out)
        shutil.move("first", "second")
        assert main(["predict", probe, "texts.txt"]) == 2
        assert "--model" in capsys.readouterr().err
        assert main(["predict", probe, "texts.txt", "--model", "second"]) == 0
        assert json.loads(capsys.readouterr().out) == expected
        shutil.move("second", "first")


@pytest.mark.filterwarnings("error:This probe was trained", "error:The model has the weights")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("auto", [AutoModel, AutoModelForCausalLM])
def test_the_same_weights_work_in_any_dtype_and_under_any_head(
    run, chat_model, tokenizer, auto, dtype
):
    model = auto.from_pretrained(chat_model, dtype=dtype)
    model.name_or_path = "elsewhere"
    model.save_pretrained("copy", max_shard_size="20KB")
    tokenizer.save_pretrained("copy")
    for options in ({"model": model, "tokenizer": tokenizer}, {"model": "copy"}):
        torch.testing.assert_close(scores(run, **options), scores(run), atol=0.05, rtol=0)
    with lightprobe.load_probe(run).steer(model):  # A warning would be an error.
        pass


def test_a_probe_of_a_model_in_memory_takes_it_from_a_folder(train, model, tokenizer):
    fine_tune(model)
    model.save_pretrained("tuned")
    tokenizer.save_pretrained("tuned")
    folder = train({}, chats=True, model=model.bfloat16(), tokenizer=tokenizer)
    expected = scores(folder, model=model, tokenizer=tokenizer)
    torch.testing.assert_close(scores(folder, model="tuned"), expected, atol=0.05, rtol=0)


def test_a_lightly_tuned_model_is_refused_until_allowed(run, model, tokenizer, tmp_path, capsys):
    probe = lightprobe.load_probe(run, model=model, tokenizer=tokenizer)
    expected = probe.probabilities(CHATS)
    fine_tune(model)
    with pytest.raises(UserError, match=r"differs from that in: weights\..*allow_other_weights"):
        probe.probabilities(CHATS)
    with pytest.warns(UserWarning, match="differs from that in: weights"), probe.steer(model):
        pass
    allowed = scores(run, model=model, tokenizer=tokenizer, allow_other_weights=True)
    torch.testing.assert_close(allowed, expected, atol=0.05, rtol=0)
    assert not torch.equal(allowed, expected)

    model.save_pretrained("tuned")
    tokenizer.save_pretrained("tuned")
    (tmp_path / "chats.jsonl").write_text(json.dumps({"text": CHATS[0]}))
    command = ["predict", str(run), "chats.jsonl", "--model", "tuned"]
    assert main(command) == 2
    assert "--allow-other-weights" in capsys.readouterr().err
    assert main([*command, "--allow-other-weights"]) == 0


def test_an_adapter_makes_another_model(run, train, chat_model, model, tokenizer):
    import peft

    lora = peft.LoraConfig(target_modules=["c_fc"], init_lora_weights=False, fan_in_fan_out=True)
    (adapted := peft.get_peft_model(model, lora)).save_pretrained("adapter")
    for options in ({"model": adapted, "tokenizer": tokenizer}, {"model": "adapter"}):
        with pytest.raises(UserError, match="differs from that in: weights"):
            scores(run, **options)
    folder = train({"backbone.name": chat_model, "backbone.adapter": "adapter"}, chats=True)
    for name in ("adapter", shutil.copytree(chat_model, "moved")):
        assert torch.equal(scores(folder, model=name), scores(folder))


def test_a_probe_reads_with_its_own_template(run, model, tokenizer):
    tokenizer.chat_template = "The " + tokenizer.chat_template
    torch.testing.assert_close(scores(run, model=model, tokenizer=tokenizer), scores(run))


def test_another_tokenizer_is_refused(run, model, tiny_models):
    with pytest.raises(UserError, match="differs from that in: tokenizer"):
        scores(run, model=model, tokenizer=AutoTokenizer.from_pretrained(tiny_models["bert"]))


def test_the_same_weights_under_another_config_get_a_warning(run, chat_model, tokenizer):
    model = AutoModel.from_pretrained(chat_model, layer_norm_epsilon=1.0)
    with pytest.warns(UserWarning, match="computes something else"):
        scores(run, model=model, tokenizer=tokenizer)
