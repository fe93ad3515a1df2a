"""PEFT adapters, against the model that peft itself runs."""

import json
import shutil
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from tiny_models import CPU, assert_same, encode

import lightprobe
from backbones.hf.architectures import Conventions
from backbones.hf.backbone import HuggingFaceBackbone
from backbones.text import Text
from lightprobe_core.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

WORDS = ["The", "cat", "is", "running"]
TEXT = Text.from_words(WORDS)
CAUSAL_LM, ATTENTION = "AutoModelForCausalLM", ["q_proj", "v_proj"]


def lora(targets=ATTENTION, **options):
    return peft.LoraConfig(r=2, target_modules=targets, **options)


def adapt(base, folder, config=None, auto_class=CAUSAL_LM, rows=None, seed=0):
    """Saves an adapter whose weights have moved, as after training, and returns its model."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = getattr(transformers, auto_class).from_pretrained(base)
        if rows:
            model.resize_token_embeddings(rows, mean_resizing=False)
        adapted = peft.get_peft_model(model, config or lora())
        for weight in filter(lambda weight: weight.requires_grad, adapted.parameters()):
            weight.add_(0.1 * torch.randn_like(weight))
    adapted.save_pretrained(folder)
    return adapted.eval().get_base_model()


@torch.no_grad()
def plain_vectors(model, tokenizer_folder, text=TEXT):
    """[layers, words, dim]: the last token of each word."""
    encoded = transformers.AutoTokenizer.from_pretrained(tokenizer_folder)(text.string)
    encoder = model.get_encoder() if model.config.model_type == "t5" else model.base_model
    states = encoder(input_ids=torch.tensor([encoded.input_ids]), output_hidden_states=True)
    last = [encoded.char_to_token(stop - 1) for _, stop in text.spans]
    return torch.cat(states.hidden_states)[:, last]


def vectors_of(name, text=TEXT, device=CPU, **options):
    backbone = HuggingFaceBackbone(str(name), pooling="last", **options)
    return encode(backbone, [text], device=device)[0][0]


@pytest.fixture(scope="module")
def trained(tiny_models, tmp_path_factory):
    """The tiny LLaMA's folder, an adapter's, and what the two give together."""
    base, folder = tiny_models["llama"], tmp_path_factory.mktemp("adapter")
    return base, str(folder), plain_vectors(adapt(base, folder), base)


@pytest.fixture
def both(trained, tmp_path):
    """One folder with the weights and the adapter."""
    shutil.copytree(trained[0], tmp_path / "both")
    return str(shutil.copytree(trained[1], tmp_path / "both", dirs_exist_ok=True))


def test_an_adapter_is_applied_however_it_is_named(trained, both):
    base, adapter, expected = trained
    assert (vectors_of(base) - expected).abs().max() > 0.1
    assert_same(vectors_of(base, adapter=adapter), expected)
    assert_same(vectors_of(adapter), expected)
    assert_same(vectors_of(both), expected)
    assert_same(vectors_of(both, device_map="auto"), expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_an_adapter_runs_in_half_precision(trained, device):
    _, adapter, expected = trained
    half = vectors_of(adapter, device=torch.device(device), dtype="bfloat16")
    assert (half - expected).norm() / expected.norm() < 0.1


@pytest.mark.parametrize(
    ("name", "auto_class", "config"),
    [
        ("llama", "AutoModel", lora()),
        ("llama", "AutoModelForSequenceClassification", lora(task_type="SEQ_CLS")),
        ("llama", CAUSAL_LM, lora("all-linear", use_dora=True)),
        ("llama", CAUSAL_LM, peft.IA3Config(target_modules=ATTENTION, feedforward_modules=[])),
        ("llama", CAUSAL_LM, peft.AdaLoraConfig(target_modules=ATTENTION, total_step=9)),
        ("llama", CAUSAL_LM, peft.LoHaConfig(r=2, target_modules=ATTENTION)),
        ("llama", CAUSAL_LM, peft.LoKrConfig(r=2, target_modules=ATTENTION)),
        ("llama", CAUSAL_LM, peft.OFTConfig(oft_block_size=4, target_modules=ATTENTION)),
        ("llama", CAUSAL_LM, peft.LNTuningConfig(target_modules=["input_layernorm"])),
        ("bert", "AutoModelForSequenceClassification", lora(["dense"], task_type="SEQ_CLS")),
        ("t5", "AutoModelForSeq2SeqLM", lora(["q", "v"])),
        ("t5", "AutoModelForTextEncoding", lora(["q", "v"])),
        ("gemma3_text", CAUSAL_LM, lora(["q_proj", "lm_head"])),  # The head is tied.
        ("llava", "AutoModelForImageTextToText", lora(r".*language_model.*\.q_proj")),
    ],
)
def test_adapters_of_other_kinds_and_classes(architectures, tmp_path, name, auto_class, config):
    base = architectures[name]
    expected = plain_vectors(adapt(base, tmp_path, config, auto_class), base)
    assert_same(vectors_of(base, adapter=str(tmp_path)), expected)
    assert (vectors_of(base) - expected).abs().max() > 0.01


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("llama", lora(["embed_tokens"])),
        ("llama", lora(modules_to_save=["embed_tokens"])),
        ("llama", lora(trainable_token_indices=list(range(300, 400)))),
        ("llama", peft.TrainableTokensConfig(token_indices=list(range(300, 400)))),
        ("gemma3_text", lora(["embed_tokens"])),
    ],
)
@torch.no_grad()
def test_the_subword_table_and_a_twin_see_adapted_embeddings(architectures, tmp_path, name, config):
    base = architectures[name]
    model = adapt(base, tmp_path, config)
    table = HuggingFaceBackbone(str(tmp_path)).token_table()
    ids = transformers.AutoTokenizer.from_pretrained(base).convert_tokens_to_ids(table.tokens)
    scale = model.config.hidden_size**0.5 if name == "gemma3_text" else 1
    assert_same(table.vectors * scale, model.get_input_embeddings()(torch.tensor(ids)))
    assert (table.vectors - HuggingFaceBackbone(base).token_table().vectors).abs().max() > 0.05
    twin = vectors_of(tmp_path, init="random_above_embeddings")
    assert_same(twin[0], plain_vectors(model, base)[0])


def test_an_adapter_brings_its_added_tokens(tiny_models, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_models["llama"])
    tokenizer.add_tokens([f"new{letter}" for letter in "abcdefgh"])
    config = lora(modules_to_save=["embed_tokens", "lm_head"])
    model = adapt(tiny_models["llama"], tmp_path, config, rows=len(tokenizer))
    tokenizer.save_pretrained(tmp_path)
    text = Text.from_words([*WORDS, "newh"])
    assert_same(vectors_of(tmp_path, text), plain_vectors(model, tmp_path, text))
    assert HuggingFaceBackbone(str(tmp_path)).token_table().surfaces[-1] == "newh"
    assert vectors_of(tmp_path, text, init="random").isfinite().all()


def test_prompts_are_answered_by_the_adapted_model(trained, tmp_path):
    base, adapter, _ = trained
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    shutil.copytree(base, tmp_path / "merged")
    merged = peft.PeftModel.from_pretrained(model, adapter).merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    found, expected, unadapted = (
        HuggingFaceBackbone(str(name)).score_answers(["It is {answer}"], ["1", "12"], CPU)
        for name in (adapter, tmp_path / "merged", base)
    )
    assert_same(found, expected)
    assert (found - unadapted).abs().max() > 0.01


def test_the_fingerprint_follows_the_adapters_files(trained, tmp_path):
    base, adapter, _ = trained
    adapt(base, tmp_path / "other", seed=1)
    plain, inner, named, copy, other = (
        HuggingFaceBackbone(name, adapter=adapter).fingerprint
        for name, adapter in [
            (base, None),
            (base, adapter),
            (adapter, None),
            (base, shutil.copytree(adapter, tmp_path / "copy")),
            (base, tmp_path / "other"),
        ]
    )
    assert "adapter" not in plain
    assert plain != inner == named == copy != other


def test_an_adapter_beside_the_weights_can_be_left_to_transformers(trained, both, monkeypatch):
    backbone = HuggingFaceBackbone(both, pooling="last")
    today, conventions = backbone.fingerprint, Conventions(applies_inner_adapter=False)
    assert_same(encode(backbone.with_options(conventions=conventions), [TEXT])[0][0], trained[2])
    monkeypatch.setitem(sys.modules, "peft", None)
    for module in ("integrations.peft", "models.auto.auto_factory"):
        monkeypatch.setattr(f"transformers.{module}.is_peft_available", lambda: False)
    left = backbone.with_options(conventions=conventions)
    assert today.keys() - left.fingerprint.keys() == {"adapter"}
    assert_same(encode(left, [TEXT])[0][0], vectors_of(trained[0]))


def test_without_peft_an_adapter_is_refused(trained, both, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    for name, adapter in [(both, None), (trained[1], None), trained[:2]]:
        with pytest.raises(UserError, match=r"pip install 'lightprobe\[peft\]'"):
            _ = HuggingFaceBackbone(name, adapter=adapter).fingerprint
        with pytest.raises(UserError, match="needs peft"):
            vectors_of(name, adapter=adapter)


def test_a_pickled_adapter_loads_but_runs_no_code(trained, tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    folder = shutil.copytree(trained[1], tmp_path / "pickled")
    torch.save(peft.load_peft_weights(trained[1]), folder / "adapter_model.bin")
    (folder / "adapter_model.safetensors").unlink()
    assert_same(vectors_of(folder), trained[2])
    torch.save({"weight": MakesAFile()}, folder / "adapter_model.bin")
    with pytest.raises(UserError, match="would run code"):
        vectors_of(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "PROMPT_TUNING"}, "of the kind PROMPT_TUNING"),
        ({"alora_invocation_tokens": [5]}, "uses alora_invocation_tokens"),
        ({"target_modules": ["q_proj"]}, "does not fit this model.*v_proj"),
        ({"target_modules": [*ATTENTION, "k_proj"]}, "does not fit this model.*k_proj"),
        ({"r": 3}, "cannot read the adapter"),
        ({"base_model_name_or_path": None}, "does not name its model"),
        ({"base_model_name_or_path": "./gone"}, r"\./gone is not a folder.*backbone\.adapter"),
    ],
)
def test_an_adapter_that_cannot_be_applied_is_refused(trained, tmp_path, changes, message):
    path = shutil.copytree(trained[1], tmp_path / "edited") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(UserError, match=message):
        vectors_of(path.parent)


def test_the_key_is_named_when_it_holds_no_adapter_or_a_second(trained, both):
    base, adapter, _ = trained
    with pytest.raises(UserError, match=r"backbone\.adapter: .* has no adapter_config\.json"):
        vectors_of(base, adapter=base)
    with pytest.raises(UserError, match=r"backbone\.adapter: .* holds an adapter already"):
        vectors_of(both, adapter=adapter)


@pytest.mark.slow
def test_a_run_with_an_adapter_misses_the_cache_and_its_probe_keeps_it(trained, solved):
    base, adapter, _ = trained
    options = f"backbone.kind=hf backbone.name={base} data.limit=20"
    plain = solved(options, "output=plain")
    assert solved(options, f"backbone.adapter={adapter} output=own")["metrics"] != plain["metrics"]
    probe = lightprobe.load_probe("own")
    assert len(probe.label([WORDS])[0]) == len(WORDS)
    with pytest.raises(UserError, match="differs from that in: weights"):
        probe.label([WORDS], HuggingFaceBackbone(base))
