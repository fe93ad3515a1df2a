"""A probe's one file is enough: it loads without training code, and plain torch can score it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import lightprobe

ROOT = Path(__file__).parents[3]
TRAINING = {"lightning", "pytorch_lightning", "torchmetrics", "matplotlib", "omegaconf", "wandb"}
SLOW = {"transformers", "scipy", "pandas", "pyarrow", "sklearn", "sympy", "datamodules"}
pytestmark = pytest.mark.slow


def packages_after(code, *paths):
    code = f"import sys, torch, lightprobe\n{code}\nprint(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code, *paths], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return {name.partition(".")[0] for name in done.stdout.split()}


def test_loading_and_scoring_vectors_imports_nothing_of_training(run):
    stored = sorted(ROOT.glob("tests/promises/format-1*/**/probe.safetensors"))
    code = """for path in sys.argv[1:]:
        probe = lightprobe.load_probe(path)
        probe(torch.ones(1, probe.record.network.inputs), probe.heads[0])"""
    assert stored
    assert not packages_after(code, run, *stored) & (TRAINING | SLOW)


def test_reading_a_text_imports_transformers_but_no_training(run):
    found = packages_after("lightprobe.load_probe(sys.argv[1]).predict(['The cat'])", run)
    assert "transformers" in found
    assert not found & TRAINING


@torch.no_grad()
def test_the_docs_plain_torch_gives_the_probes_scores(train, chat_model, monkeypatch):
    with torch.enable_grad():
        folder = train({"backbone.name": chat_model, "data.false_positive_rate": 0.5})
    probe, texts = lightprobe.load_probe(folder), ["The cat sat", "The dog is running"]
    model = transformers.AutoModel.from_pretrained(chat_model)
    tokenizer, vectors = transformers.AutoTokenizer.from_pretrained(chat_model), []
    for text in texts:
        words = [tokenizer.encode(w, add_special_tokens=False) for w in re.findall(r" ?\w+", text)]
        ids = torch.tensor([[tokenizer.bos_token_id, *(token for w in words for token in w)]])
        states = model(ids, output_hidden_states=True).hidden_states[2][0, 1:]
        by_word = [word.mean(0) for word in states.split([len(w) for w in words])]
        vectors.append(torch.stack(by_word).mean(0))
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/probes.md").read_text(), re.S)
    [code] = [block for block in blocks if "safe_open" in block]
    monkeypatch.chdir(folder)
    exec(code, names := {"vectors": torch.stack(vectors)})
    expected = probe.probabilities(texts)[:, 1]
    torch.testing.assert_close(names["log_odds"].sigmoid(), expected, atol=1e-4, rtol=0)
    assert names["flagged"].tolist() == [line["flagged"] for line in probe.predict(texts)]
