"""No kernel is fetched from the hub unless the user trusts remote code."""

import json
import shutil
from pathlib import Path
from types import MethodType

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import assert_same, encode

from backbones import HuggingFaceBackbone, Text
from backbones.hf.checkpoint import Checkpoint
from backbones.hf.in_memory import LoadedBackbone, copy_sharing_weights
from lightprobe_core.errors import UserError

kernels = pytest.importorskip("kernels")
TEXTS = [Text.from_words(["The", "cat", "is", "singing", "."])]


@pytest.fixture(autouse=True)
def asked(monkeypatch):
    """The kernels that were looked for on the hub or in its cache. None is found."""
    from kernels._internals import resolver

    found = []

    def resolve(_, *, kernel, **__):
        found.append(kernel.repo_id)
        raise FileNotFoundError(kernel.repo_id)

    for source in (resolver.HubResolver, resolver.HubCacheResolver):
        monkeypatch.setattr(source, "resolve", resolve)
    return found


@pytest.fixture
def llama_with(tiny_models, tmp_path):
    def copied(**changes):
        path = Path(shutil.copytree(tiny_models["llama"], tmp_path / "llama"), "config.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
        return str(path.parent)

    return copied


def test_a_model_in_memory_fetches_none_for_the_device_that_it_was_moved_to(tiny_models, asked):
    folder = tiny_models["llama"]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, use_kernels=True).train()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    layer = kernels.LayerRepository("kernels-community/norm", layer_name="RMSNorm", version=1)
    with kernels.use_kernel_mapping({"RMSNorm": {"cpu": layer}}):
        found, _ = encode(LoadedBackbone(model, tokenizer), TEXTS)
        assert not asked
        model.eval()
    assert asked
    assert_same(found, encode(HuggingFaceBackbone(folder), TEXTS)[0])


def test_a_kernel_that_the_user_loaded_runs_on_the_copy(tiny_models):
    model = transformers.AutoModel.from_pretrained(tiny_models["llama"], use_kernels=False)
    mlp = model.layers[0].mlp
    mlp.forward = MethodType(type(mlp).forward, mlp)
    copy, calls = copy_sharing_weights(model), []
    copy.layers[0].mlp.down_proj.register_forward_hook(lambda *_: calls.append(1))
    copy(torch.tensor([[1, 2]]))
    assert calls


@pytest.mark.parametrize("init", ["pretrained", "random"])
def test_an_attention_that_the_config_names_is_not_fetched(tiny_models, llama_with, asked, init):
    folder = llama_with(attn_implementation="kernels-community/flash-attn3")
    expected, _ = encode(HuggingFaceBackbone(tiny_models["llama"], init=init), TEXTS)
    assert_same(encode(HuggingFaceBackbone(folder, init=init), TEXTS)[0], expected)
    assert not asked
    with pytest.raises(UserError):
        encode(HuggingFaceBackbone(folder, init=init, trust_remote_code=True), TEXTS)
    assert asked


@pytest.fixture
def has_a_gpu(monkeypatch):
    """As far as the quantisers can tell."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: None)
    monkeypatch.setattr("transformers.quantizers.quantizer_mxfp4.is_triton_available", bool)


def test_fp8_weights_are_dequantised(llama_with, asked, has_a_gpu):
    folder = llama_with(quantization_config={"quant_method": "fp8", "weight_block_size": [2, 2]})
    path = Path(folder, "model.safetensors")
    weights, key = load_file(path), "model.layers.0.mlp.down_proj.weight"
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights[f"{name}_scale_inv"] = torch.full([size // 2 for size in weights[name].shape], 0.5)
        weights[name] = (2 * weights[name]).to(torch.float8_e4m3fn)
    save_file(weights, path)

    def loaded(**options):
        checkpoint = Checkpoint(folder, **options)
        return checkpoint.load_weights(transformers.AutoModelForCausalLM, use_kernels=False)

    assert torch.equal(loaded().get_parameter(key), weights[key].float() / 2)
    assert encode(HuggingFaceBackbone(folder), TEXTS)[0][0].isfinite().all()
    assert not asked
    assert loaded(trust_remote_code=True).get_parameter(key).dtype == torch.float8_e4m3fn


def test_mxfp4_asks_for_its_kernels_only_if_they_are_trusted(llama_with, asked, has_a_gpu):
    folder = llama_with(quantization_config={"quant_method": "mxfp4"})
    encode(HuggingFaceBackbone(folder), TEXTS)
    assert not asked
    with pytest.raises(UserError):
        encode(HuggingFaceBackbone(folder, trust_remote_code=True), TEXTS)
    assert asked


@pytest.mark.parametrize("method", ["eetq", "nvfp4"])
def test_weights_that_cannot_do_without_are_refused(llama_with, method):
    folder = llama_with(quantization_config={"quant_method": method})
    with pytest.raises(UserError, match=f"the {method} weights .* backbone.trust_remote_code=true"):
        encode(HuggingFaceBackbone(folder), TEXTS)


@pytest.mark.parametrize("trusted", [False, True])
def test_a_constructor_fetches_none(tmp_path, monkeypatch, asked, trusted):
    for check in ("is_ninja_available", "is_torch_cuda_available"):
        monkeypatch.setattr(f"transformers.models.rwkv.modeling_rwkv.{check}", lambda: True)
    config = transformers.RwkvConfig(vocab_size=8, hidden_size=4, num_hidden_layers=2)
    config.save_pretrained(tmp_path)
    checkpoint = Checkpoint(str(tmp_path), trust_remote_code=trusted)
    checkpoint.build(transformers.AutoModel).save_pretrained(tmp_path)
    checkpoint.load_weights(transformers.AutoModel, use_kernels=False)
    assert bool(asked) == trusted
