"""What is loaded, where to and in which dtype, and how a GPU's failures are told."""

import gc
import json
import shutil
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from architectures import GEMMA, LLAMA
from tiny_models import BLOCKS, CPU, SIZES, assert_same, encode

from backbones import HuggingFaceBackbone, Text
from backbones.batching import DEFAULT_TOKENS, batch_tokens
from backbones.hf.architectures import CUTTABLE
from backbones.hf.checkpoint import Checkpoint
from backbones.hf.identity import identity_differences
from backbones.hf.states import StateReader
from lightprobe_core.errors import UserError

TEXTS = [Text.from_words(["The", "cat", "is", "singing", "."] * 3)]
GPU = torch.device("cuda", 0)
DEVICES = [CPU, pytest.param(GPU, marks=pytest.mark.cuda)]
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
KINDS = {"gpt2": SIZES, "gpt_neox": SIZES, "qwen3_moe": LLAMA | EXPERTS}
KINDS |= dict.fromkeys(["gemma2", "gemma3_text"], GEMMA | {"sliding_window": 4})


def saved(kind, tiny_models, folder, auto_class=transformers.AutoModelForCausalLM):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_models["llama"])
    special = {
        "vocab_size": len(tokenizer),
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    config = transformers.AutoConfig.for_model(kind, **special, **KINDS.get(kind, LLAMA))
    torch.manual_seed(0)
    auto_class.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def loads(monkeypatch):
    """For each load, the options that transformers got, and a weak reference to a weight."""
    found, load = [], Checkpoint.load_weights

    def recording(checkpoint, auto_class, **options):
        model, report = load(checkpoint, auto_class, **options)
        weight = weakref.ref(next(model.parameters()))
        found.append(options | {"blocks": model.config.num_hidden_layers, "weight": weight})
        return model, report

    monkeypatch.setattr(Checkpoint, "load_weights", recording)
    return found


@pytest.mark.parametrize("kind", CUTTABLE)
def test_the_lower_blocks_alone_give_the_same_vectors(tiny_models, tmp_path, loads, kind):
    backbone = HuggingFaceBackbone(saved(kind, tiny_models, tmp_path / kind))
    [expected], _ = encode(backbone, TEXTS)
    assert backbone.identity
    backbone.release()
    assert_same(encode(backbone, TEXTS, [0, 1])[0][0], expected[:2])
    assert [load["blocks"] for load in loads] == [BLOCKS, 2]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("site", ["residual", "mlp"])
def test_a_cut_model_gives_way_where_more_is_needed(tiny_models, loads, device, site):
    whole, cut = (HuggingFaceBackbone(tiny_models["llama"], site=site) for _ in range(2))
    [expected], _ = encode(whole, TEXTS, [1, BLOCKS], device)
    identity = whole.identity
    assert_same(encode(cut, TEXTS, [1], device)[0][0], expected[:1])
    assert loads[-1]["blocks"] == 2
    assert not identity_differences(identity, cut.measured_identity)
    assert_same(encode(cut, TEXTS, [1, BLOCKS], device)[0][0], expected)


@pytest.mark.cuda
def test_a_gpu_never_holds_the_upper_blocks(tiny_models, loads):
    backbone = HuggingFaceBackbone(tiny_models["llama"])
    encode(backbone, TEXTS, [1], GPU)
    assert backbone.identity
    places = [(load["device_map"], load["blocks"]) for load in loads]
    assert places == [({"": GPU}, 2), ({"": CPU}, BLOCKS)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("device_map", [None, "auto"])
def test_weights_go_straight_to_their_place_with_no_kernels_from_the_hub(
    tiny_models, loads, device, device_map
):
    encode(HuggingFaceBackbone(tiny_models["llama"], device_map=device_map), TEXTS, device=device)
    [load] = loads
    assert load["use_kernels"] is False
    assert load["device_map"] == (device_map or {"": device})


def test_release_frees_a_model_that_has_accelerates_hooks(tiny_models, loads):
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    backbone = HuggingFaceBackbone(tiny_models["llama"], device_map="auto")
    add_hook_to_module(backbone._model(CPU, lm_head=False), AlignDevicesHook())
    gc.disable()
    try:
        backbone.release()
        assert loads[0]["weight"]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("auto_class", "prefix"),
    [(transformers.AutoModelForCausalLM, "model."), (transformers.AutoModel, "")],
)
def test_a_quantised_checkpoint_keeps_its_list_of_skipped_modules(
    tiny_models, tmp_path, auto_class, prefix
):
    folder = saved("llama", tiny_models, tmp_path / "llama", auto_class)
    expected, _ = encode(HuggingFaceBackbone(folder), TEXTS)
    skipped = [f"{prefix}layers.{block}" for block in range(BLOCKS)] + ["lm_head"]
    quantisation = {"quant_method": "bitnet", "modules_to_not_convert": skipped}
    edit_config(folder, quantization_config=quantisation)
    assert_same(encode(HuggingFaceBackbone(folder), TEXTS)[0], expected)


@pytest.mark.parametrize(
    "failing", [(StateReader, "_forward"), (transformers.AutoModel, "from_pretrained")]
)
@pytest.mark.parametrize(
    ("error", "message"),
    [
        (torch.AcceleratorError("no kernel image"), "^The GPU failed: no kernel image"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED"), "^The GPU failed: CUDA error"),
        (torch.OutOfMemoryError("Tried to allocate"), "^The model does not fit on the GPU"),
        (RuntimeError("pixel_values is missing"), "^backbone.name"),
    ],
)
def test_a_gpus_failure_is_not_blamed_on_the_model(
    tiny_models, monkeypatch, failing, error, message
):
    def fail(*_, **__):
        raise error

    backbone = HuggingFaceBackbone(tiny_models["llama"])
    monkeypatch.setattr(*failing, fail)
    with pytest.raises(UserError, match=message):
        encode(backbone, TEXTS)


@pytest.mark.parametrize(
    ("stored", "dtype"), [("bfloat16", "bfloat16"), ("float16", "float16"), (None, "float32")]
)
def test_auto_is_the_checkpoints_dtype_in_the_model_and_its_key(
    tiny_models, tmp_path, stored, dtype
):
    folder = str(shutil.copytree(tiny_models["llama"], tmp_path / "llama"))
    edit_config(folder, dtype=stored)
    auto, named = (HuggingFaceBackbone(folder, dtype=asked) for asked in ("auto", dtype))
    assert auto.fingerprint == named.fingerprint
    assert torch.equal(encode(auto, TEXTS)[0][0], encode(named, TEXTS)[0][0])


def test_a_batch_follows_the_gpu_with_the_least_free_memory(monkeypatch):
    free = {0: 60e9, 1: 4e9, 2: 2e9}
    monkeypatch.setattr("backbones.batching.free_bytes", lambda gpu: free[gpu.index])

    def tokens(*gpus, layers=33):
        return batch_tokens([CPU, *(torch.device("cuda", n) for n in gpus)], 4096, layers)

    assert tokens() == DEFAULT_TOKENS
    assert tokens(0) == 8192
    assert tokens(0, 1) == tokens(1) == pytest.approx(2 * tokens(2), abs=1)
    assert tokens(1) < tokens(1, layers=1)
    assert tokens(1) * 33 * 4096 * 4 < free[1] / 4
