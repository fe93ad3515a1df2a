"""Word vectors of every architecture, against the plain transformers model."""

from collections import Counter

import pytest
import torch
import transformers
from tiny_models import ARCHITECTURES, WINDOW

from backbones.hf.backbone import HuggingFaceBackbone
from backbones.text import Text

CPU = torch.device("cpu")
CAUSAL = {"gpt2", "llama", "rinna"}
SHORT = Text.from_words(["Cats", "sing"])
MEDIUM = Text.from_words("The dog is running 12 miles , slowly .".split())
LONG = Text.from_words("the cat sat on the mat".split() * 5)

every_architecture = pytest.mark.parametrize("name", ARCHITECTURES)


def encode(backbone, texts, layers=None, device=CPU):
    """For each text, [layers, words, dim]; and the counts."""
    layers = layers or range(len(backbone.widths))
    vectors, counts = {}, Counter()
    for encoded in backbone.encode(texts, layers, device):
        stacked = torch.stack([encoded.vectors[layer].cpu() for layer in layers])
        parts = stacked.split([len(texts[index].words) for index in encoded.indices], dim=1)
        assert not vectors.keys() & set(encoded.indices)
        vectors.update(zip(encoded.indices, parts, strict=True))
        counts.update(encoded.counts)
    return [vectors[index] for index in range(len(texts))], dict(counts)


def plain_states(name, folder, ids):
    """[layers, tokens, dim] from the plain model."""
    model = transformers.AutoModel.from_pretrained(folder)
    model = model.get_encoder() if name in ("t5", "bart") else model
    pads = [0] * 8 * (name == "canine")
    with torch.no_grad():
        states = model(
            input_ids=torch.tensor([ids + pads]),
            attention_mask=torch.tensor([[1] * len(ids) + pads]),
            output_hidden_states=True,
        ).hidden_states
    return torch.cat([state for state in states if state.shape[1] == len(ids + pads)])[
        :, : len(ids)
    ]


def oracle(name, folder, text, start_token=True):
    """For each word, [layers, its tokens, dim]."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if name == "canine":
        ids = tokenizer(text.string).input_ids
        offsets = [(index - 1, index) for index in range(len(ids))]
    else:
        encoded = tokenizer(
            text.string, add_special_tokens=name not in CAUSAL, return_offsets_mapping=True
        )
        ids, offsets = encoded.input_ids, encoded.offset_mapping
    if name in CAUSAL and start_token:
        ids, offsets = [tokenizer.bos_token_id, *ids], [(0, 0), *offsets]
    states = plain_states(name, folder, ids)
    return [
        states[:, [max(a, start) < min(b, stop) for a, b in offsets]] for start, stop in text.spans
    ]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)


@every_architecture
def test_vectors_equal_the_plain_models(tiny_models, name):
    words = oracle(name, tiny_models[name], MEDIUM)
    expected = {
        "mean": [word.mean(1) for word in words],
        "first": [word[:, 0] for word in words],
        "last": [word[:, -1] for word in words],
    }
    for pooling, pooled in expected.items():
        backbone = HuggingFaceBackbone(tiny_models[name], pooling=pooling)
        [vectors], counts = encode(backbone, [MEDIUM])
        assert_same(vectors, torch.stack(pooled, dim=1))
        assert counts == {}
    assert backbone.widths == [vectors.shape[2]] * len(vectors)


@every_architecture
def test_vectors_do_not_depend_on_the_batch_or_the_other_layers(tiny_models, name):
    backbone = HuggingFaceBackbone(tiny_models[name])
    texts = [SHORT, LONG, Text.from_words(["a"]), MEDIUM]
    together, _ = encode(backbone, texts)
    for text, vectors in zip(texts, together, strict=True):
        assert_same(encode(backbone, [text])[0][0], vectors)
    for layers in ([0], [2, 1], [3]):
        assert_same(encode(backbone, texts, layers)[0][3], together[3][layers])
