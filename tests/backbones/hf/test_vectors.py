"""Word vectors of every architecture, against the plain transformers model."""

from dataclasses import replace
from functools import cache

import pytest
import torch
import transformers
from tiny_models import ARCHITECTURES, CAUSAL, WINDOW, assert_same, encode

from backbones.hf.backbone import HuggingFaceBackbone
from backbones.hf.forward import ForwardPasses
from backbones.text import Text, Tokens
from lightprobe_core.errors import UserError

SHORT = Text.from_words(["Cats", "sing"])
MEDIUM = Text.from_words(["The", "dog", "is", "running", "12", "miles", ",", "slowly", "."])
LONG = Text.from_words(["the", "cat", "sat", "on", "the", "mat"] * 5)

every_architecture = pytest.mark.parametrize("name", ARCHITECTURES)
load_tokenizer = cache(transformers.AutoTokenizer.from_pretrained)
load_model = cache(transformers.AutoModel.from_pretrained)


@torch.no_grad()
def plain_states(name, folder, ids):
    """[layers, tokens, dim] from the plain model."""
    model = load_model(folder)
    model = model.get_encoder() if name in ("t5", "bart") else model
    pads = [0] * 8 * (name == "canine")
    states = model(
        input_ids=torch.tensor([ids + pads]),
        attention_mask=torch.tensor([[1] * len(ids) + pads]),
        output_hidden_states=True,
    ).hidden_states
    per_token = [state for state in states if state.shape[1] == len(ids + pads)]
    return torch.cat(per_token)[:, : len(ids)]


def oracle(name, folder, text, start_token=True):
    """For each word, [layers, its tokens, dim]."""
    tokenizer = load_tokenizer(folder)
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


def means(words):
    return torch.stack([word.mean(1) for word in words], dim=1)


@every_architecture
def test_vectors_equal_the_plain_models(tiny_models, name):
    words = oracle(name, tiny_models[name], MEDIUM)
    expected = {
        "mean": means(words),
        "first": torch.stack([word[:, 0] for word in words], dim=1),
        "last": torch.stack([word[:, -1] for word in words], dim=1),
    }
    for pooling, pooled in expected.items():
        backbone = HuggingFaceBackbone(tiny_models[name], pooling=pooling)
        [vectors], counts = encode(backbone, [MEDIUM])
        assert_same(vectors, pooled)
        assert counts == {}
    assert backbone.widths == [vectors.shape[2]] * len(vectors)


@every_architecture
def test_vectors_do_not_depend_on_the_batch_or_the_other_layers(tiny_models, name, monkeypatch):
    # One band for all lengths, so that 2 words really are padded to the length of 30.
    monkeypatch.setattr("backbones.batching.PASS_COST", 1e9)
    backbone = HuggingFaceBackbone(tiny_models[name])
    texts = [SHORT, LONG, Text.from_words(["a"]), MEDIUM, Text.from_words(["Dogs", "bark"])]
    together, counts = encode(backbone, texts)
    assert counts == {}
    for text, vectors in zip(texts, together, strict=True):
        assert_same(encode(backbone, [text])[0][0], vectors)
    for layers in ([0], [2, 1], [3]):
        assert_same(encode(backbone, texts, layers)[0][3], together[3][layers])


@pytest.mark.parametrize("name", sorted(CAUSAL))
def test_a_causal_model_can_do_without_its_start_token(tiny_models, name):
    [vectors], _ = encode(HuggingFaceBackbone(tiny_models[name], start_token=False), [MEDIUM])
    assert_same(vectors, means(oracle(name, tiny_models[name], MEDIUM, start_token=False)))


@pytest.mark.parametrize(
    ("name", "position", "token"),
    [
        ("bert", 0, "[CLS]"),
        ("roberta", 0, "<s>"),
        ("bart", 0, "<s>"),
        ("canine", 0, "\ue000"),
        ("t5", -1, "</s>"),
        ("rinna", -1, "</s>"),
        ("xlnet", -1, "<cls>"),
        ("llama", -1, "Z"),
        ("gpt2", -1, "Z"),
    ],
)
def test_the_summary_is_read_at_the_papers_position(tiny_models, name, position, token):
    words = ["catZ", "QuixoticZ", "dogZ"]
    backbone = HuggingFaceBackbone(tiny_models[name], pooling="summary")
    vectors, _ = encode(backbone, [Text.from_words([word]) for word in words])
    tokenizer = load_tokenizer(tiny_models[name])
    for word, found in zip(words, vectors, strict=True):
        ids = [tokenizer.bos_token_id] * (name in ("gpt2", "rinna")) + tokenizer(word).input_ids
        assert tokenizer.convert_ids_to_tokens(ids)[position] == token
        assert_same(found[:, 0], plain_states(name, tiny_models[name], ids)[:, position])


@every_architecture
def test_every_word_of_a_long_text_keeps_a_vector(tiny_models, name):
    texts = [Text.from_words(LONG.words * 20), SHORT, Text.from_words(["a", "x-" * 300, "b"])]
    vectors, counts = encode(HuggingFaceBackbone(tiny_models[name]), texts)
    assert [each.shape[1] for each in vectors] == [600, 2, 3]
    assert all(each.isfinite().all() and each.norm(dim=2).min() > 0 for each in vectors)
    assert counts == {"windowed_texts": 2}


@pytest.mark.parametrize(("name", "size"), [("bert", WINDOW - 2), ("gpt2", WINDOW - 1)])
def test_a_token_takes_its_state_from_the_window_with_most_context(tiny_models, name, size):
    choices = torch.randint(3, (150,), generator=torch.Generator().manual_seed(0))
    text = Text.from_words(["The", *(("the", "cat", "on")[choice] for choice in choices)])
    tokenizer = load_tokenizer(tiny_models[name])
    ids = tokenizer(text.string, add_special_tokens=False).input_ids
    assert len(ids) == len(text.words)
    frame = (
        ([tokenizer.bos_token_id], [])
        if name == "gpt2"
        else ([tokenizer.cls_token_id], [tokenizer.sep_token_id])
    )
    starts = [*range(0, len(ids) - size, size // 2), len(ids) - size]
    [vectors], _ = encode(HuggingFaceBackbone(tiny_models[name], max_tokens=2 * WINDOW), [text])

    def context(token, start):
        before, after = token - start, start + size - 1 - token
        return -1 if after < 0 else before if name == "gpt2" else min(before, after)

    windows = {
        start: plain_states(name, tiny_models[name], frame[0] + ids[start:][:size] + frame[1])
        for start in starts
    }
    for token in range(len(ids)):
        best = max(reversed(starts), key=lambda start: context(token, start))
        assert_same(vectors[:, token], windows[best][:, 1 + token - best])


@pytest.mark.parametrize("name", ["bert", "roberta"])
def test_a_text_that_just_fits_is_not_cut(tiny_models, name):
    backbone = HuggingFaceBackbone(tiny_models[name])
    fits, over = (Text.from_words(["The"] + ["the"] * (WINDOW - less)) for less in (3, 2))
    assert encode(backbone, [fits])[1] == {}
    assert encode(backbone, [over])[1] == {"windowed_texts": 1}


def test_a_corpus_read_in_chunks_keeps_its_order(tiny_models, monkeypatch):
    backbone = HuggingFaceBackbone(tiny_models["bert"])
    texts = [SHORT, LONG, MEDIUM, SHORT, MEDIUM]
    expected, _ = encode(backbone, texts)
    monkeypatch.setattr("backbones.hf.token_reader.CHUNK_CHARACTERS", 50)
    assert_same(encode(backbone, texts)[0], expected)


def test_running_out_of_memory_gives_the_same_vectors(tiny_models, monkeypatch):
    backbone = HuggingFaceBackbone(tiny_models["gpt2"])
    texts = [*(Text.from_words([letter, "cat"]) for letter in "abcde")]
    texts.append(Text.from_words(LONG.words * 6))
    expected = encode(backbone, texts)
    run, refused = ForwardPasses._run, []

    def small_gpu(self, read, *rest):
        if len(read) > 2:
            refused.append(len(read))
            raise torch.OutOfMemoryError
        return run(self, read, *rest)

    monkeypatch.setattr(ForwardPasses, "_run", small_gpu)
    assert_same(encode(backbone, texts), expected)
    assert len(refused) >= 2  # Among the short texts, and among the windows.


@pytest.mark.parametrize("tokens", [None, Tokens((7,) * 200, ((0, 200),))], ids=["text", "chat"])
def test_a_window_too_large_for_the_gpu_names_the_keys_to_change(tiny_models, monkeypatch, tokens):
    def full_gpu(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(ForwardPasses, "_run", full_gpu)
    text = replace(Text.from_words(["cat " * 200]), tokens=tokens)
    with pytest.raises(UserError, match=r"one text of 64 tokens.*backbone\.dtype"):
        encode(HuggingFaceBackbone(tiny_models["gpt2"]), [text])


def test_a_low_layer_does_not_run_the_blocks_above_it(tiny_models):
    backbone = HuggingFaceBackbone(tiny_models["gpt2"])
    encode(backbone, [SHORT], [1])
    [model] = backbone._models.values()
    sizes = []
    model.h[1].register_forward_hook(lambda _, args, __: sizes.append(args[0].shape[1]))
    encode(backbone, [LONG], [1])
    assert max(sizes, default=0) < len(LONG.words)
    encode(backbone, [LONG], [2])
    assert max(sizes) > len(LONG.words)


@pytest.mark.cuda
@every_architecture
@pytest.mark.parametrize("init", ["pretrained", "random"])
@pytest.mark.parametrize("device_map", [None, "auto"])
def test_a_gpu_gives_the_cpus_vectors(tiny_models, name, init, device_map):
    texts = [SHORT, MEDIUM, Text.from_words(LONG.words * 20)]
    expected, _ = encode(HuggingFaceBackbone(tiny_models[name], init=init), texts)
    backbone = HuggingFaceBackbone(tiny_models[name], init=init, device_map=device_map)
    found, _ = encode(backbone, texts, device=torch.device("cuda"))
    torch.testing.assert_close(found, expected, atol=2e-2, rtol=2e-2)  # Convolutions use TF32.
