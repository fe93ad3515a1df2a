"""Models by hub id, from a hub cache that the tests fill. The hub itself is switched off."""

import json
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import peft
import pytest
import torch
import transformers
from huggingface_hub import constants
from tiny_models import assert_same, encode

from backbones.hf.backbone import HuggingFaceBackbone
from backbones.hf.in_memory import LoadedBackbone
from backbones.text import Text
from lightprobe_core.errors import UserError

TEXT = Text.from_words(["The", "cat", "sat"])
OLD, NEW = "a" * 40, "b" * 40
OWN_CODE = """
from pathlib import Path
from transformers import GPT2Config, GPT2LMHeadModel, GPT2Model
Path({ran!r}).touch()
class OwnConfig(GPT2Config):
    model_type = "own"
class Own(GPT2Model):
    config_class = {config}
class OwnWithHead(GPT2LMHeadModel):
    config_class = {config}
"""


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Files a folder in the hub cache as one commit of a repository, and returns the copy."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "py"))
    monkeypatch.setattr(sys, "path", [*sys.path])

    def file(folder, name, commit=NEW, branch="main"):
        root = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        (root / "refs").mkdir(parents=True, exist_ok=True)
        (root / "refs" / branch).write_text(commit)
        return shutil.copytree(folder, root / "snapshots" / commit)

    yield file
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


def vectors_of(name, **options):
    return encode(HuggingFaceBackbone(name, **options), [TEXT])[0][0]


@pytest.mark.parametrize("own_config", [False, True])
def test_a_twin_runs_only_the_code_of_its_revision(tiny_models, publish, tmp_path, own_config):
    classes = {"AutoModel": "own.Own", "AutoModelForCausalLM": "own.OwnWithHead"}
    changes = {"auto_map": classes}
    if own_config:
        changes = {"auto_map": classes | {"AutoConfig": "own.OwnConfig"}, "model_type": "own"}
    for commit, branch in [(OLD, "v1"), (NEW, "main")]:
        folder = publish(tiny_models["gpt2"], "someone/own", commit, branch)
        config = "OwnConfig" if own_config else "GPT2Config"
        (folder / "own.py").write_text(OWN_CODE.format(ran=str(tmp_path / branch), config=config))
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    pinned = {"revision": "v1", "trust_remote_code": True}
    for init in ("random", "random_above_embeddings", "pretrained", "random"):
        assert vectors_of("someone/own", init=init, **pinned).isfinite().all()
        backbone = HuggingFaceBackbone("someone/own", init=init, **pinned)
        assert backbone.token_table().tokens
    model = transformers.AutoModel.from_pretrained("someone/own", **pinned)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_models["gpt2"])
    twin = LoadedBackbone(model, tokenizer, init="random", trust_remote_code=True)
    assert_same(encode(twin, [TEXT])[0][0], vectors_of("someone/own", init="random", **pinned))
    assert (tmp_path / "v1").exists()
    assert not (tmp_path / "main").exists()


def test_a_missing_revision_is_not_blamed_on_the_name(tiny_models, publish):
    publish(tiny_models["gpt2"], "someone/model")
    with pytest.raises(UserError, match=r"^backbone\.revision: .* not the revision v9"):
        vectors_of("someone/model", revision="v9")
    with pytest.raises(UserError, match=r"^backbone\.name: someone/other"):
        vectors_of("someone/other", revision="v9")


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_loads_by_its_id(tiny_models, publish, tmp_path):
    publish(tiny_models["llama"], "someone/base")
    model = transformers.AutoModelForCausalLM.from_pretrained("someone/base")
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    peft.get_peft_model(model, config).save_pretrained(tmp_path / "lora")
    publish(tmp_path / "lora", "someone/lora", OLD)
    whole = publish(tiny_models["llama"], "someone/whole")
    shutil.copytree(tmp_path / "lora", whole, dirs_exist_ok=True)

    expected = vectors_of(tiny_models["llama"], adapter=str(tmp_path / "lora"))
    assert not torch.allclose(vectors_of("someone/base"), expected, atol=0.01)
    assert_same(vectors_of("someone/base", adapter="someone/lora"), expected)
    assert_same(vectors_of("someone/lora"), expected)
    assert_same(vectors_of("someone/whole"), expected)
    fingerprint = HuggingFaceBackbone("someone/lora").fingerprint
    assert (fingerprint["revision"], fingerprint["adapter"]) == (NEW, OLD)


def test_a_cached_model_does_not_wait_for_a_hub_that_is_busy(tiny_models, publish, monkeypatch):
    asked = []

    class Busy(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            self.send_error(429)

        do_GET = do_HEAD

    publish(tiny_models["gpt2"], "team/model")
    with ThreadingHTTPServer(("127.0.0.1", 0), Busy) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{hub.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        found = vectors_of("team/model")
        hub.shutdown()
    assert_same(found, vectors_of(tiny_models["gpt2"]))
    # Only a request that is tried again is waited for.
    assert {path.rpartition("/")[2] for path in asked if "/resolve/" in path} == {"config.json"}
    assert len(asked) < 5
