"""Today's architectures, each against plain transformers."""

import inspect
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from architectures import NAMES, TINY
from format_1 import save_in_format_1
from tiny_models import BLOCKS, CPU, assert_same, encode

import lightprobe
from backbones.hf.architectures import QUIRKS, Conventions
from backbones.hf.backbone import HuggingFaceBackbone
from backbones.hf.states import StateReader
from backbones.text import Text
from lightprobe_core.errors import UserError

TEXT = Text.from_words(["The", "dog", "is", "running", "12", "miles", "."])
LONGER = Text.from_words([*TEXT.words, "a"])
FRAMES = {
    "gpt2": (["<|endoftext|>"], []),
    "qwen": (["<|endoftext|>"], []),
    "llama": (["<s>"], []),
    "gemma": (["<bos>"], []),
    "gemma_closed": (["<bos>"], ["<eos>"]),
    "xglm": (["</s>"], []),
    "bert": (["[CLS]"], ["[SEP]"]),
    "roberta": (["<s>"], ["</s>"]),
    "t5": ([], ["</s>"]),
}
BEGIN_AFTER_A_BLOCK = {"mamba", "falcon_mamba", "rwkv"}
if "output_hidden_states" in inspect.signature(transformers.Mamba2Model.forward).parameters:
    BEGIN_AFTER_A_BLOCK.add("mamba2")  # As in transformers 5.17.


class Plain:
    """What transformers gives for one model, with nothing of lightprobe's."""

    def __init__(self, name, folder):
        self.name, self.folder = name, folder
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.auto_class = transformers.T5EncoderModel if name == "t5" else transformers.AutoModel
        self.model = self.auto_class.from_pretrained(folder)

    def twin(self, seed):
        config = transformers.AutoConfig.from_pretrained(self.folder)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            return getattr(self.auto_class, "from_config", self.auto_class)(config).eval()

    @torch.no_grad()
    def states(self, text, model=None, frame=None, as_listed=False):
        """[layers, tokens, dim], and the characters of each token."""
        model, tokenizer = model or self.model, self.tokenizer
        frame = frame or FRAMES[TINY[self.name].tokenizer]
        before, after = map(tokenizer.convert_tokens_to_ids, frame)
        encoded = tokenizer(text.string, add_special_tokens=False, return_offsets_mapping=True)
        ids = torch.tensor([before + encoded.input_ids + after])
        # Gemma 2 builds a causal mask whatever its config says, unless it is told otherwise.
        options = {"is_causal": False} if self.name == "gemma2_both_ways" else {}
        output = model(input_ids=ids, output_hidden_states=True, use_cache=False, **options)
        states = output.hidden_states
        if self.name in BEGIN_AFTER_A_BLOCK and not as_listed:
            rows = model.embeddings.weight[ids]
            states = [rows, *states[: BLOCKS - 1], output.last_hidden_state]
        offsets = [(0, 0)] * len(before) + encoded.offset_mapping + [(0, 0)] * len(after)
        return torch.cat(list(states)), offsets

    def vectors(self, text, model=None, **options):
        """[layers, words, dim]"""
        states, offsets = self.states(text, model, **options)
        words = [[max(a, start) < min(b, stop) for a, b in offsets] for start, stop in text.spans]
        return torch.stack([states[:, word].mean(1) for word in words], dim=1)


@pytest.fixture(scope="module", params=NAMES)
def plain(request, architectures):
    return Plain(request.param, architectures[request.param])


def vectors_of(backbone, layers=None):
    return encode(backbone, [TEXT], layers)[0][0]


def edited(folder, copy, **changes):
    path = Path(shutil.copytree(folder, copy)) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return str(copy)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:lightprobe cannot tell")
class TestEveryArchitecture:
    def test_every_layer_with_its_special_tokens(self, plain, monkeypatch):
        monkeypatch.setattr("backbones.batching.PASS_COST", 1e9)  # So that TEXT is padded.
        backbone, expected = HuggingFaceBackbone(plain.folder), plain.vectors(TEXT)
        [found, longer], _ = encode(backbone, [TEXT, LONGER])
        assert len(found) == BLOCKS + 1
        assert_same(found, expected)
        for layer in range(BLOCKS):  # These stop early.
            assert_same(vectors_of(backbone, [layer])[0], expected[layer])
        assert torch.allclose(longer[:, :-1], found, atol=2e-4) == TINY[plain.name].causal
        other = Text.from_words(["The", "cat", *TEXT.words[2:]])
        if len({len(plain.tokenizer(text.string).input_ids) for text in (TEXT, other)}) == 1:
            assert_same(encode(backbone, [other], [0])[0][0][0, -1], found[0, -1])

        reader = StateReader(backbone._model(CPU, lm_head=False), backbone._architecture)
        assert len(reader.blocks) == BLOCKS

    def test_the_summary_has_seen_the_word(self, plain):
        words = [Text.from_words([word]) for word in ("cats", "dog")]
        found, _ = encode(HuggingFaceBackbone(plain.folder, pooling="summary"), words)
        position = -1 if TINY[plain.name].causal or plain.name == "t5" else 0
        for word, vectors in zip(words, found, strict=True):
            assert_same(vectors[:, 0], plain.states(word)[0][:, position])
        assert (found[0][-1] - found[1][-1]).abs().max() > 0.01

    def test_the_subword_table(self, plain):
        table = HuggingFaceBackbone(plain.folder).token_table()
        rows = plain.model.get_input_embeddings().weight
        assert torch.equal(table.vectors, rows[plain.tokenizer.convert_tokens_to_ids(table.tokens)])
        assert {"the", "cat"} <= set(table.surfaces)
        assert not set(table.tokens) & set(plain.tokenizer.all_special_tokens)
        drawn = HuggingFaceBackbone(plain.folder, init="random").token_table().vectors
        assert drawn.shape == table.vectors.shape
        assert not torch.equal(drawn, table.vectors)

    def test_both_random_twins(self, plain):
        twin = plain.twin(seed=5)
        random = vectors_of(HuggingFaceBackbone(plain.folder, init="random", init_seed=5))
        assert_same(random, plain.vectors(TEXT, twin))
        twin.get_input_embeddings().weight.data.copy_(plain.model.get_input_embeddings().weight)
        above = HuggingFaceBackbone(plain.folder, init="random_above_embeddings", init_seed=5)
        assert_same(vectors_of(above), expected := plain.vectors(TEXT, twin))
        assert not torch.equal(expected[0], random[0])


@pytest.mark.parametrize(
    ("name", "convention", "options"),
    [
        ("mamba", "layers_as_listed", {"as_listed": True}),
        ("xglm", "opens_with_bos", {"frame": (["<s>"], [])}),
        ("gemma3_both_ways", "objective_as_listed", {"frame": (["<bos>"], [])}),
    ],
)
def test_a_convention_changes_the_vectors_and_their_key(architectures, name, convention, options):
    usual = HuggingFaceBackbone(architectures[name])
    other = usual.with_options(conventions=Conventions(**{convention: True}))
    expected = Plain(name, architectures[name]).vectors(TEXT, **options)
    assert_same(vectors_of(other), expected)
    assert (vectors_of(usual) - expected).abs().max() > 0.01
    assert usual.differences(other.fingerprint) == ["conventions"]


def test_a_second_fingerprint_loads_no_tokenizer(architectures, monkeypatch):
    first = HuggingFaceBackbone(architectures["xglm"]).fingerprint
    monkeypatch.delattr(transformers.AutoTokenizer, "from_pretrained")
    assert HuggingFaceBackbone(architectures["xglm"]).fingerprint == first


@pytest.mark.parametrize("name", ["mistral3", "llava", "qwen3_5"])
@torch.no_grad()
def test_a_multimodal_model_answers_prompts(architectures, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(architectures[name])
    model = transformers.AutoModelForImageTextToText.from_pretrained(architectures[name])
    opening = tokenizer.convert_tokens_to_ids(FRAMES[TINY[name].tokenizer][0])
    context, ids = (
        opening + tokenizer(text, add_special_tokens=False).input_ids
        for text in ("The cat is", "The cat is 7")
    )
    log_p = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1)
    digits = [id_ for token, id_ in tokenizer.get_vocab().items() if token[0] in "0123456789"]
    expected = sum(log_p[n - 1, ids[n]] for n in range(len(context), len(ids)))
    expected += torch.log1p(-log_p[-1, digits].exp().sum())
    backbone = HuggingFaceBackbone(architectures[name])
    assert_same(backbone.score_answers(["The cat is {answer}"], ["7"], CPU)[0, 0], expected)


def test_only_the_embeddings_shard_of_a_multimodal_model_is_needed(architectures, tmp_path):
    ignore = shutil.ignore_patterns("*.safetensors")
    folder = shutil.copytree(architectures["llava"], tmp_path / "llava", ignore=ignore)
    model = transformers.AutoModelForImageTextToText.from_pretrained(architectures["llava"])
    model.save_pretrained(folder, max_shard_size="40KB")
    shards = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    for filename in {*shards.values()} - {shards["language_model.model.embed_tokens.weight"]}:
        (folder / filename).unlink()
    table = HuggingFaceBackbone(str(folder)).token_table()
    assert torch.equal(
        table.vectors, HuggingFaceBackbone(architectures["llava"]).token_table().vectors
    )


def test_a_decoder_whose_config_lifts_its_mask_keeps_its_closing_token(architectures, tmp_path):
    changes = {"use_bidirectional_attention": False, "is_causal": False}
    folder = edited(architectures["gemma2_both_ways"], tmp_path / "both", **changes)
    expected = Plain("gemma2_both_ways", folder).vectors(TEXT)
    assert_same(vectors_of(HuggingFaceBackbone(folder)), expected)


@pytest.fixture
def clip(architectures, tmp_path):
    """CLIP's text tower: causal, and in none of the tables of language models."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(architectures["roberta"])
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.CLIPTextConfig(
        vocab_size=len(tokenizer), num_hidden_layers=2, bos_token_id=0, eos_token_id=2, **sizes
    )
    transformers.CLIPTextModel(config).save_pretrained(tmp_path / "clip")
    tokenizer.save_pretrained(tmp_path / "clip")
    return str(tmp_path / "clip")


def test_an_unknown_architecture_is_warned_of(clip):
    with pytest.warns(UserWarning, match="cannot tell whether clip_text_model models are causal"):
        found = vectors_of(HuggingFaceBackbone(clip))
    assert_same(found, Plain("roberta", clip).vectors(TEXT))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:lightprobe cannot tell")
def test_the_result_keeps_that_warning_after_a_cache_hit(clip, solved):
    for output in ("first", "second"):
        results = solved(f"backbone.kind=hf backbone.name={clip} data.limit=20 output={output}")
        assert "unknown_architecture" in [warning["code"] for warning in results["warnings"]]


@pytest.mark.filterwarnings("ignore:lightprobe cannot tell")
def test_a_summary_that_would_see_no_word_is_refused(clip):
    with pytest.raises(UserError, match=r"backbone\.pooling: .* sees no other"):
        vectors_of(HuggingFaceBackbone(clip, pooling="summary"))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("modernbert", {"is_decoder": True}, "describes a causal model, but its tokens see later"),
        ("mamba", {"is_causal": False}, "reads in both directions, but its tokens do not see"),
    ],
)
def test_a_model_that_belies_its_config_is_refused(architectures, tmp_path, name, changes, message):
    with pytest.raises(UserError, match=message):
        vectors_of(HuggingFaceBackbone(edited(architectures[name], tmp_path / name, **changes)))


def test_states_that_begin_after_a_block_are_refused_unless_known(architectures, monkeypatch):
    monkeypatch.delitem(QUIRKS, "mamba")
    with pytest.raises(UserError, match="do not begin with the embeddings"):
        vectors_of(HuggingFaceBackbone(architectures["mamba"]))


@pytest.mark.slow
def test_a_probe_of_the_first_release_keeps_its_layers(architectures, solved):
    folder = architectures["mamba"]
    solved(f"backbone.kind=hf backbone.name={folder} backbone.layer=1 data.limit=10 output=run")
    probe, plain = lightprobe.load_probe("run"), Plain("mamba", folder)
    assert_same(probe.probabilities([TEXT.words])[0], probe(plain.vectors(TEXT)[1]).softmax(-1))
    path = save_in_format_1(probe, "first.safetensors", first_release=True)
    expected = probe(plain.vectors(TEXT, as_listed=True)[1]).softmax(-1)
    for loaded in ({}, {"model": plain.model, "tokenizer": plain.tokenizer}):
        [found] = lightprobe.load_probe(path, **loaded).probabilities([TEXT.words])
        assert_same(found, expected)
    [found] = lightprobe.load_probe(path).probabilities([TEXT.words], HuggingFaceBackbone(folder))
    assert_same(found, expected)
