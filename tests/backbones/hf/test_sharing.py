"""Texts that share their openings get the vectors that each would get alone."""

import itertools
import shutil

import pytest
import torch
import transformers
from tiny_models import CPU, assert_same, encode

from backbones import HuggingFaceBackbone, Text
from backbones.hf.sharing import make_packs
from backbones.hf.states import StateReader

NOUNS = ["cat", "dog", "old man", "sea", "book", "garden", "mat", "word", "shore", "number"]
TEXTS = [
    Text.from_words(f"The number of characters in the {first} is {end}{second}".split())
    for first, second, end in itertools.product(NOUNS, NOUNS[:4], ["", "not the "])
]
OPENED = [
    Text.from_words(f"The cat sat on the mat , and the dog is running in the {a} , {b}".split())
    for a, b in itertools.product(NOUNS, NOUNS[:8])
]
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 32}
OTHERS = {
    "mistral": SIZES | HEADS | {"sliding_window": 6},
    "gpt_neo": {"hidden_size": 32, "num_layers": 2, "num_heads": 2, "window_size": 12}
    | {"attention_types": [[["global", "local"], 1]], "initializer_range": 0.2},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.2},
    "mpt": {"d_model": 32, "n_layers": 2, "n_heads": 2, "initializer_range": 0.2},
    "mamba": SIZES,
}


def tokens_computed_with_the_vectors_of_lone_texts(
    name, monkeypatch, device=CPU, texts=TEXTS, **options
):
    backbone, sizes, call = HuggingFaceBackbone(name, **options), [], StateReader.__call__
    layers = [1, len(backbone.widths) - 1]
    alone = [encode(backbone, [text], layers, device)[0][0] for text in texts[::7]]

    def counting(reader, ids, *others, **inputs):
        sizes.append(ids.numel())
        return call(reader, ids, *others, **inputs)

    monkeypatch.setattr(StateReader, "__call__", counting)
    together, _ = encode(backbone, texts, layers, device)
    for found, expected in zip(together[::7], alone, strict=True):
        if "dtype" in options:
            assert found.dtype == torch.float32
            assert ((found - expected).norm(dim=-1) < 0.05 * expected.norm(dim=-1)).all()
        else:
            assert_same(found, expected)
    return sum(sizes) / sum(map(len, backbone.pieces(texts).of_words))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    ("name", "options", "shares"),
    [
        ("gpt2", {}, True),
        ("llama", {"pooling": "last", "start_token": False, "max_tokens": 100}, True),
        ("llama", {"dtype": "bfloat16"}, True),
        ("gpt2", {"dtype": "float16"}, True),
        ("bert", {}, False),
    ],
)
def test_only_a_causal_model_computes_fewer_tokens(
    tiny_models, monkeypatch, name, options, shares, device
):
    share = tokens_computed_with_the_vectors_of_lone_texts(
        tiny_models[name], monkeypatch, torch.device(device), **options
    )
    assert share < 0.75 if shares else share >= 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_an_opening_of_all_the_texts_is_run_once(tiny_models, monkeypatch, name, device):
    share = tokens_computed_with_the_vectors_of_lone_texts(
        tiny_models[name], monkeypatch, torch.device(device), OPENED
    )
    assert share < 0.35


@pytest.mark.parametrize(
    ("texts", "options"),
    [(TEXTS, {}), (OPENED, {}), (TEXTS, {"dtype": "bfloat16"})],
    ids=["packs", "cache", "bfloat16"],
)
@pytest.mark.parametrize("kind", OTHERS)
def test_a_model_that_would_misread_a_pack_is_given_none(
    tiny_models, tmp_path, monkeypatch, kind, texts, options
):
    folder = shutil.copytree(tiny_models["gpt2"], tmp_path / kind)
    size = transformers.AutoConfig.from_pretrained(folder).vocab_size
    config = transformers.AutoConfig.for_model(kind, vocab_size=size, **OTHERS[kind])
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    share = tokens_computed_with_the_vectors_of_lone_texts(
        str(folder), monkeypatch, CPU, texts, **options
    )
    assert share >= 1


def test_each_path_spells_its_text_and_no_pack_outgrows_the_window():
    texts = [[1, 2, 3], [1, 2], [1, 2, 3], [1, 4, 5, 6], [7], [1, 4, 8]]
    packs = make_packs(texts, size=6)
    spelt = {n: [pack.ids[k] for k in path] for pack in packs for n, path in pack.paths.items()}
    assert [spelt[n] for n in range(len(texts))] == texts
    assert [pack.ids for pack in packs] == [[1, 2, 3, 4, 5, 6], [1, 4, 8, 7]]
