"""Loading: random twins, precision, placement, the cache's key, and files that are wrong."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import huggingface_hub
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import ARCHITECTURES, CPU, assert_same, encode

from backbones.hf.backbone import HuggingFaceBackbone
from backbones.text import Text
from lightprobe_core.errors import UserError

TEXT = Text.from_words(["The", "cat", "is", "singing", "."])
GPT2_EMBEDDINGS = "transformer.wte.weight"

every_architecture = pytest.mark.parametrize("name", ARCHITECTURES)


def vectors_of(folder, device=CPU, **options):
    return encode(HuggingFaceBackbone(str(folder), **options), [TEXT], device=device)[0][0]


@pytest.fixture
def gpt2(tiny_models, tmp_path):
    """A copy of the tiny GPT-2 that a test may damage."""
    return shutil.copytree(tiny_models["gpt2"], tmp_path / "gpt2")


def edit_weights(folder, edit):
    weights = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    edit(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@every_architecture
def test_a_random_twin_depends_on_its_seed_alone(tiny_models, name):
    folder, before = tiny_models[name], torch.get_rng_state()
    twin = vectors_of(folder, init="random")
    assert torch.equal(torch.get_rng_state(), before)
    torch.rand(1)
    assert torch.equal(vectors_of(folder, init="random"), twin)
    for other in (vectors_of(folder), vectors_of(folder, init="random", init_seed=1)):
        assert (other - twin).abs().amax(dim=(1, 2)).min() > 0.01


@every_architecture
def test_a_twin_above_the_embeddings_keeps_them_and_nothing_else(tiny_models, name):
    def weights(init):
        model = HuggingFaceBackbone(tiny_models[name], init=init)._model(CPU, lm_head=False)
        return dict(model.named_parameters())

    trained, twin, random = map(weights, ["pretrained", "random_above_embeddings", "random"])
    kept = [key for key in twin if not torch.equal(twin[key], random[key])]
    assert len(kept) == (8 if name == "canine" else 1)
    assert all(torch.equal(twin[key], trained[key]) for key in kept)
    assert all("emb" in key or "wte" in key or "shared" in key for key in kept)


def test_a_random_twin_needs_no_weights(gpt2):
    expected = vectors_of(gpt2, init="random")
    (gpt2 / "model.safetensors").unlink()
    assert torch.equal(vectors_of(gpt2, init="random"), expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@every_architecture
def test_half_precision_gives_float32_vectors_close_to_full(tiny_models, name, dtype, device):
    full = vectors_of(tiny_models[name])
    half = vectors_of(tiny_models[name], torch.device(device), dtype=dtype)
    assert half.dtype == torch.float32
    assert 1e-5 < (half - full).norm() / full.norm() < 0.1


def test_xlnets_random_twin_runs_in_half_precision(tiny_models):
    assert vectors_of(tiny_models["xlnet"], init="random", dtype="bfloat16").isfinite().all()


def test_a_half_precision_checkpoint_runs_in_float32_by_default(gpt2):
    edit_weights(gpt2, lambda weights: weights.update({k: v.half() for k, v in weights.items()}))
    expected = vectors_of(gpt2)
    edit_config(gpt2, dtype="float16")
    assert torch.equal(vectors_of(gpt2), expected)


def test_an_activation_too_large_for_float16_stays_finite(gpt2):
    edit_weights(gpt2, lambda weights: weights[GPT2_EMBEDDINGS][:, 0].fill_(70_000))
    vectors = vectors_of(gpt2)
    assert vectors.isfinite().all()
    assert vectors.max() > torch.finfo(torch.float16).max


@pytest.mark.parametrize("init", ["pretrained", "random_above_embeddings"])
@pytest.mark.parametrize(
    ("name", "device_map"),
    [("llama", "auto"), ("t5", "sequential"), ("bart", "balanced"), ("bert", "balanced_low_0")],
)
def test_a_device_map_gives_the_same_vectors(tiny_models, name, device_map, init):
    found = vectors_of(tiny_models[name], init=init, device_map=device_map)
    assert_same(found, vectors_of(tiny_models[name], init=init))


def test_a_state_dict_in_a_pickle_loads(gpt2):
    expected, table = vectors_of(gpt2), HuggingFaceBackbone(str(gpt2)).token_table()
    torch.save(load_file(gpt2 / "model.safetensors"), gpt2 / "pytorch_model.bin")
    (gpt2 / "model.safetensors").unlink()
    assert_same(vectors_of(gpt2), expected)
    assert torch.equal(HuggingFaceBackbone(str(gpt2)).token_table().vectors, table.vectors)


def test_the_fingerprint_follows_the_options_that_change_vectors(gpt2):
    def key(**options):
        return json.dumps(HuggingFaceBackbone(str(gpt2), **options).fingerprint)

    keys = [key(), key(init="random"), key(init="random", init_seed=1), key(pooling="last")]
    keys += [key(init="random_above_embeddings"), key(start_token=False), key(dtype="float16")]
    assert len(set(keys)) == len(keys)
    assert key(init_seed=1) == key(max_tokens=7) == key(device_map="auto") == key()


@pytest.mark.parametrize("remember_above", [0, 10**9])
def test_the_fingerprint_follows_the_files_and_not_their_path(
    tiny_models, gpt2, monkeypatch, remember_above
):
    monkeypatch.setattr("backbones.hf.repository.REMEMBER_DIGESTS_ABOVE_BYTES", remember_above)
    original = HuggingFaceBackbone(tiny_models["gpt2"]).fingerprint
    (gpt2 / "README.md").write_text("Notes")
    assert HuggingFaceBackbone(str(gpt2)).fingerprint == original
    edit_weights(gpt2, lambda weights: weights[GPT2_EMBEDDINGS][5, 5].add_(1))
    retrained = HuggingFaceBackbone(str(gpt2)).fingerprint
    shutil.copy(Path(tiny_models["roberta"], "tokenizer.json"), gpt2)
    assert original != retrained != HuggingFaceBackbone(str(gpt2)).fingerprint


def test_a_layer_is_checked_without_weights_or_tokenizer(tiny_models, tmp_path):
    shutil.copy(Path(tiny_models["bert"], "config.json"), tmp_path)
    backbone = HuggingFaceBackbone(str(tmp_path))
    assert backbone.resolve_layer(-1) == 3
    with pytest.raises(UserError, match=r"backbone\.layer: 15 .* layers 0 .* to 3"):
        backbone.resolve_layer(15)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pooling": "sum"}, "backbone.pooling: 'sum' is not one of mean, max, first, last"),
        ({"init": "zero"}, "backbone.init: 'zero' is not one of pretrained"),
        ({"dtype": "int8"}, "backbone.dtype: 'int8' is not one of auto"),
        ({"device_map": "gpu"}, "backbone.device_map: 'gpu' is not one of auto"),
        ({"max_tokens": 0}, "backbone.max_tokens must be at least 1"),
        ({"revision": "main"}, "backbone.revision is for hub models"),
    ],
)
def test_a_bad_option_is_named(tiny_models, options, message):
    with pytest.raises(UserError, match=message):
        vectors_of(tiny_models["gpt2"], **options)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "is not a folder"),
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "cannot read the config"),
        (lambda folder: (folder / "model.safetensors").unlink(), "found no weights"),
        (lambda folder: (folder / "model.safetensors").write_text("x"), "cannot read the weights"),
        (lambda folder: edit_config(folder, n_layer=4), "missing from its checkpoint"),
        (lambda folder: edit_config(folder, n_inner=8), "wrong shape"),
    ],
)
def test_a_damaged_folder_is_refused(gpt2, damage, message):
    damage(gpt2)
    with pytest.raises(UserError, match=message):
        vectors_of(gpt2)


@pytest.mark.parametrize("name", sorted({*ARCHITECTURES} - {"canine"}))
def test_a_folder_with_no_vocabulary_is_refused(tiny_models, tmp_path, name):
    ignore = shutil.ignore_patterns("tokenizer*")
    folder = shutil.copytree(tiny_models[name], tmp_path / name, ignore=ignore)
    with pytest.raises(UserError, match=r"has no vocabulary|cannot read the tokenizer"):
        vectors_of(folder)


def test_a_tokenizer_that_is_too_large_for_its_model_is_refused(tiny_models, tmp_path):
    folder = shutil.copytree(tiny_models["rinna"], tmp_path / "mixed")
    for path in Path(tiny_models["llama"]).glob("tokenizer*"):
        shutil.copy(path, folder)
    with pytest.raises(UserError, match="does not belong to its model"):
        vectors_of(folder)
    with pytest.raises(UserError, match="does not belong to its model"):
        HuggingFaceBackbone(str(folder)).score_answers(["It is {answer}"], ["1"], CPU)


def test_a_pickle_that_would_run_code_is_refused(gpt2, tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (gpt2 / "model.safetensors").unlink()
    torch.save({GPT2_EMBEDDINGS: MakesAFile()}, gpt2 / "pytorch_model.bin")
    with pytest.raises(UserError, match=r"would run code.*save_pretrained"):
        vectors_of(gpt2)
    with pytest.raises(UserError, match="would run code"):
        HuggingFaceBackbone(str(gpt2)).token_table()
    assert not (tmp_path / "ran").exists()


def test_a_models_own_code_runs_only_when_trusted(gpt2, tmp_path):
    (gpt2 / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    edit_config(gpt2, model_type="own", auto_map={"AutoConfig": "own.Config"})
    with pytest.raises(UserError, match=r"backbone\.trust_remote_code=true"):
        vectors_of(gpt2)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (404, "RepoNotFound", "neither a folder nor a model on the hub"),
        (404, "RevisionNotFound", "has no revision v9"),
        (403, "GatedRepo", "is gated"),
        (403, "Other", "download the model elsewhere"),
    ],
)
def test_a_model_that_the_hub_refuses_is_explained(tmp_path, monkeypatch, status, code, message):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    download = huggingface_hub.hf_hub_download
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        local = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path}
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(
            huggingface_hub,
            "hf_hub_download",
            lambda *args, **options: download(*args, **options, **local, token=False),
        )
        try:
            with pytest.raises(UserError, match=message):
                HuggingFaceBackbone("nobody/nothing", revision="v9").resolve_layer(0)
        finally:
            server.shutdown()


@pytest.fixture
def little_memory(monkeypatch):
    """Leaves room for this share of a folder's weights, and no GPU."""

    def leave(share, folder):
        size = Path(folder, "model.safetensors").stat().st_size
        memory = psutil.virtual_memory()._replace(available=int(share * size))
        monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)

    return leave


@pytest.mark.parametrize(
    ("name", "init", "share"),
    [
        ("llama", "pretrained", 0.01),
        ("llama", "random", 0.6),
        ("mixtral", "pretrained", 0.6),
        ("rwkv", "pretrained", 0.6),
    ],
)
def test_a_model_that_cannot_run_from_disk_is_refused(
    architectures, little_memory, name, init, share
):
    little_memory(share, architectures[name])
    with pytest.raises(UserError, match=r"^backbone\.device_map: the model does not fit"):
        vectors_of(architectures[name], init=init, device_map="auto")


def test_blocks_that_stay_on_disk_give_the_same_vectors(tiny_models, little_memory):
    little_memory(0.6, tiny_models["llama"])
    backbone = HuggingFaceBackbone(tiny_models["llama"], device_map="auto")
    assert_same(encode(backbone, [TEXT])[0][0], vectors_of(tiny_models["llama"]))
    assert "disk" in backbone._model(CPU, lm_head=False).hf_device_map.values()
