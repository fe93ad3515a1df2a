"""A long text is read in the model's own context, as plain transformers reads it."""

import shutil

import pytest
import torch
import transformers
from architectures import LLAMA, Tiny, save_tiny
from chats import plain_states
from tiny_models import BLOCKS, CPU, WIDTH, assert_same, encode

from backbones import HuggingFaceBackbone, LoadedBackbone, Text, UserError
from backbones.text import Tokens
from datamodules.vectors.cache import cached_vectors


def text_of(length, seed=0):
    """Random ids, of which only the last is read."""
    ids = torch.randint(5, 100, (length,), generator=torch.Generator().manual_seed(seed)).tolist()
    return Text(("a",), "a", ((0, 1),), Tokens(tuple(ids), ((length - 1, length),)))


@pytest.fixture(scope="module")
def long_llama(tmp_path_factory):
    """A context of 32,768, and a tokenizer that was last used at 512."""
    tiny = Tiny("llama", LLAMA | {"max_position_embeddings": 32768})
    folder = save_tiny("llama", tiny, tmp_path_factory.mktemp("long") / "llama")
    transformers.AutoTokenizer.from_pretrained(folder, model_max_length=512).save_pretrained(folder)
    return folder


def test_5000_tokens_are_read_whole_unless_a_window_is_set(long_llama):
    text = text_of(5000)
    ids = list(text.tokens.ids)
    whole = cached_vectors(HuggingFaceBackbone(long_llama), [text], [1], CPU)
    assert_same(whole.matrices[1][0], plain_states(long_llama, ids, 1)[-1])
    assert not whole.counts["windowed_texts"]

    windowed = cached_vectors(HuggingFaceBackbone(long_llama, window=100), [text], [1], CPU)
    assert_same(windowed.matrices[1][0], plain_states(long_llama, [1, *ids[-99:]], 1)[-1])
    assert windowed.counts["windowed_texts"] == 1
    assert (whole.matrices[1] - windowed.matrices[1]).abs().max() > 0.01


@pytest.mark.parametrize("name", ["mamba", "mamba2", "rwkv", "bloom"])
def test_a_model_without_positions_reads_any_length(architectures, tmp_path, name):
    bloom = Tiny("gpt2", {"hidden_size": WIDTH, "n_layer": BLOCKS, "n_head": 2})
    folder = save_tiny(name, bloom, tmp_path / name) if name == "bloom" else architectures[name]
    text = text_of(1100)  # RWKV's config names a context of 1,024.
    [found], counts = encode(HuggingFaceBackbone(folder), [text], [BLOCKS])
    assert_same(found[0, 0], plain_states(folder, text.tokens.ids)[-1])
    assert "windowed_texts" not in counts


def test_a_window_cannot_exceed_a_table_of_positions(tiny_models):
    usual, wide = (
        encode(HuggingFaceBackbone(tiny_models["gpt2"], window=window), [text_of(100)])
        for window in (None, 1000)
    )
    assert_same(wide[0][0], usual[0][0])
    assert wide[1] == {"windowed_texts": 1}


def test_an_encoder_that_declares_no_context_reads_512_tokens_or_the_window(tiny_models, tmp_path):
    folder = shutil.copytree(tiny_models["t5"], tmp_path / "t5")
    transformers.AutoTokenizer.from_pretrained(folder, model_max_length=10**6).save_pretrained(
        folder
    )
    texts = [text_of(512), text_of(513)]
    assert encode(HuggingFaceBackbone(folder), texts)[1] == {"windowed_texts": 1}
    assert encode(HuggingFaceBackbone(folder, window=600), texts)[1] == {}


def test_too_little_main_memory_halves_the_batch_and_then_names_the_window(long_llama):
    def allocate_too_much(_, args):
        if args[0].numel() > 300:
            torch.empty(2**60, dtype=torch.uint8)

    model = transformers.AutoModel.from_pretrained(long_llama)
    tokenizer = transformers.AutoTokenizer.from_pretrained(long_llama)
    model.get_input_embeddings().register_forward_pre_hook(allocate_too_much)
    texts = [text_of(200, seed) for seed in range(4)]
    found, _ = encode(LoadedBackbone(model, tokenizer), texts, [BLOCKS])
    assert_same(found[3][0, 0], plain_states(long_llama, texts[3].tokens.ids)[-1])
    with pytest.raises(UserError, match=r"machine .* one text of 400 tokens.*backbone\.window"):
        encode(LoadedBackbone(model, tokenizer), [text_of(400)])
    assert encode(LoadedBackbone(model, tokenizer, window=256), [text_of(400)])[1]["windowed_texts"]
