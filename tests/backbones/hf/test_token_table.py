"""Input embeddings, and the text that each token spells."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import ARCHITECTURES, WIDTH

from backbones.hf.backbone import HuggingFaceBackbone
from lightprobe_core.errors import UserError

with_tokens = pytest.mark.parametrize("name", sorted({*ARCHITECTURES} - {"canine"}))


def table_of(folder, **options):
    return HuggingFaceBackbone(str(folder), **options).token_table()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("bert", {"##ing": "ing", "#": "#", "###": "#", "[unused0]": None, "[CLS]": None}),
        ("gpt2", {"Ġcat": "cat", "Ã©": "é", "###": "###", "Ã": None, "Ġ": None}),
        ("roberta", {"Ġcat": "cat", "Ã©": "é", "###": "###", "<mask>": None}),
        ("t5", {"▁the": "the", "é": "é", "▁": None, "<extra_id_0>": None}),
        ("xlnet", {"▁the": "the", "<cls>": None, "<eop>": None}),
        ("rinna", {"▁the": "the", "[PAD]": None, "<unk>": None}),
        ("llama", {"▁the": "the", "東京": "東京", "<0xE2>": None, "<0x41>": None}),
    ],
)
def test_markers_are_not_part_of_a_surface(tiny_models, name, expected):
    table = table_of(tiny_models[name])
    surfaces = dict(zip(table.tokens, table.surfaces, strict=True))
    vocabulary = transformers.AutoTokenizer.from_pretrained(tiny_models[name]).get_vocab()
    assert expected.keys() <= vocabulary.keys()
    assert {token: surfaces.get(token) for token in expected} == expected


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("bert", {"special_tokens": 5, "unused_tokens": 1}),
        # Ten of the ASCII characters are white space, and no byte above them is a character.
        ("gpt2", {"special_tokens": 1, "partial_utf8_tokens": 128, "empty_tokens": 10}),
        ("llama", {"special_tokens": 3, "byte_fallback_tokens": 256, "empty_tokens": 1}),
    ],
)
def test_tokens_left_out_are_counted_by_cause(tiny_models, name, counts):
    assert table_of(tiny_models[name]).counts == counts | {"rows_without_token": 3}


@with_tokens
def test_vectors_are_the_models_input_embeddings(tiny_models, name):
    table = table_of(tiny_models[name])
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_models[name])
    rows = transformers.AutoModel.from_pretrained(tiny_models[name]).get_input_embeddings().weight
    assert torch.equal(table.vectors, rows[tokenizer.convert_tokens_to_ids(table.tokens)])
    assert len(table.tokens) + table.counts.total() == len(rows)


@pytest.mark.parametrize("key", ["model.embed_tokens.weight", "embed_tokens.weight"])
def test_only_the_embedding_matrix_is_needed(tiny_models, tmp_path, key):
    folder = shutil.copytree(tiny_models["llama"], tmp_path / "llama")
    matrix = load_file(folder / "model.safetensors")["model.embed_tokens.weight"].bfloat16()
    save_file({key: matrix}, folder / "model.safetensors")
    vectors = table_of(folder).vectors
    assert vectors.dtype == torch.float32
    assert torch.equal(vectors, table_of(tiny_models["llama"]).vectors.bfloat16().float())


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_only_the_shard_with_the_embeddings_is_needed(tiny_models, tmp_path, name):
    ignore = shutil.ignore_patterns("*.safetensors")
    folder = shutil.copytree(tiny_models[name], tmp_path / name, ignore=ignore)
    auto_class = {"llama": "AutoModelForCausalLM", "t5": "AutoModelForSeq2SeqLM"}[name]
    model = getattr(transformers, auto_class).from_pretrained(tiny_models[name])
    model.save_pretrained(folder, max_shard_size="40KB")
    shards = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    needed = shards["model.embed_tokens.weight" if name == "llama" else "shared.weight"]
    others = {*shards.values()} - {needed}
    assert others
    for filename in others:
        (folder / filename).unlink()
    assert torch.equal(table_of(folder).vectors, table_of(tiny_models[name]).vectors)
    (folder / needed).unlink()
    with pytest.raises(UserError, match=needed):
        table_of(folder)


def test_a_checkpoint_without_the_matrix_is_refused(tiny_models, tmp_path):
    folder = shutil.copytree(tiny_models["llama"], tmp_path / "llama")
    save_file({"other": torch.zeros(2, WIDTH)}, folder / "model.safetensors")
    with pytest.raises(UserError, match=r"have no model\.embed_tokens\.weight"):
        table_of(folder)


@pytest.mark.parametrize("name", ["bert", "t5", "bart"])
def test_a_random_table_is_seeded_and_at_the_starting_scale(tiny_models, name):
    folder = tiny_models[name]
    untrained, twin = table_of(folder), table_of(folder, init="random")
    assert twin.tokens == untrained.tokens
    assert torch.equal(twin.vectors, table_of(folder, init="random").vectors)
    assert not torch.equal(twin.vectors, table_of(folder, init="random", init_seed=1).vectors)
    assert not torch.equal(twin.vectors, untrained.vectors)
    assert 0.9 < twin.vectors.std() / untrained.vectors.std() < 1.1
    assert torch.equal(table_of(folder, init="random_above_embeddings").vectors, untrained.vectors)


def test_canine_has_no_subword_level(tiny_models):
    backbone = HuggingFaceBackbone(tiny_models["canine"])
    assert not backbone.has_token_table
    with pytest.raises(UserError, match=r"data\.level=word"):
        backbone.token_table()
