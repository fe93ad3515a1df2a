"""Tiny chat models, and plain transformers as the oracle for them."""

import shutil

import pytest
import torch
import transformers

CHAT_ML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content | trim }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="session")
def chat_model(tiny_models, tmp_path_factory):
    return make_chat_model(tiny_models["gpt2"], tmp_path_factory.mktemp("chat") / "model")


def make_chat_model(gpt2, folder):
    """The tiny GPT-2, with markers in two of its spare rows, and room for long texts."""
    shutil.copytree(gpt2, folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|start|>", "<|end|>"]})
    tokenizer.chat_template = CHAT_ML
    tokenizer.save_pretrained(folder)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = transformers.AutoConfig.from_pretrained(folder, n_positions=256)
        model = transformers.AutoModelForCausalLM.from_config(config)
    model.transformer.wpe.weight.data /= 10  # Or positions would drown tokens, at this width.
    model.save_pretrained(folder)
    return str(folder)


def chat(*contents, system=None):
    turns = [
        {"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)
    ]
    return [{"role": "system", "content": system}] * bool(system) + turns


@torch.no_grad()
def plain_states(name, ids, layer=-1, **inputs):
    """[tokens, dim]."""
    model = transformers.AutoModel.from_pretrained(name)
    inputs = {key: torch.tensor([values]) for key, values in inputs.items()}
    return model(torch.tensor([ids]), output_hidden_states=True, **inputs).hidden_states[layer][0]
