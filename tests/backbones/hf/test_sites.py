"""Each site against plain hooks on the model as transformers loads it, one text at a time."""

import itertools
import math

import pytest
import torch
import transformers
from architectures import NAMES, TINY
from tiny_models import BLOCKS, CPU

from backbones import HuggingFaceBackbone, LoadedBackbone, Text, UserError
from backbones.editor import Edit
from backbones.hf.states import SiteReader
from backbones.scoring import token_losses
from backbones.text import Tokens
from datamodules.vectors.cache_entries import list_entries
from datamodules.vectors.sources import Source, extract_sources

pytestmark = pytest.mark.slow

# In a block: the last matrices of attention and of the MLP, and what takes the stream between them.
LLAMA = ("self_attn.o_proj", "mlp.down_proj", "post_attention_layernorm")
GEMMA = (*LLAMA[:2], "pre_feedforward_layernorm")
BERT = ("attention.output.dense", "output.dense", "attention.output.LayerNorm")
PARTS = {
    "gpt2": ("attn.c_proj", "mlp.c_proj", "ln_2"),
    "gpt_neox": ("attention.dense", "mlp.dense_4h_to_h", None),  # Its two halves run side by side.
    "mixtral": (LLAMA[0], None, LLAMA[2]),
    "olmo2": (*LLAMA[:2], "mlp"),
    "xglm": ("self_attn.out_proj", "fc2", "final_layer_norm"),
    "rwkv": (None, "feed_forward.value", None),
    "modernbert": ("attn.Wo", "mlp.Wo", "mlp_norm"),
    "t5": ("layer.0.SelfAttention.o", "layer.1.DenseReluDense.wo", "layer.1"),
    **dict.fromkeys(["bert", "roberta"], BERT),
    **dict.fromkeys([name for name in NAMES if "gemma" in name], GEMMA),
    **dict.fromkeys([name for name in NAMES if "mamba" in name], (None, None, None)),
}
IDS = [tuple(range(20, 29)), tuple(range(41, 31, -1))]  # They share a batch, so one is padded.
TEXTS = [
    Text(("x",) * len(ids), "x", ((0, 1),) * len(ids), Tokens(ids, words))
    for ids in IDS
    for words in [tuple(itertools.pairwise(range(len(ids) + 1)))]
]


class Hooked:
    """What went into and came out of every module, for the tokens of all of `IDS`."""

    def __init__(self, model, run=None):
        self.seen = {}
        for module in model.modules():
            module.register_forward_hook(self.keep, with_kwargs=True)
        with torch.no_grad():
            for ids in IDS:
                (run or model)(input_ids=torch.tensor([ids]))
        lists = (
            module for module in (run or model).modules() if type(module) is torch.nn.ModuleList
        )
        self.blocks = next(module for module in lists if len(module) == BLOCKS)

    def keep(self, module, args, kwargs, output):
        given = args[0] if args else kwargs.get("hidden_states")
        for side, state in enumerate([given, output[0] if type(output) is tuple else output]):
            if torch.is_tensor(state) and state.ndim > 1:
                self.seen.setdefault((module, side), []).append(state.flatten(0, -2).clone())

    def into(self, layer, path=""):
        return torch.cat(self.seen[self.blocks[layer - 1].get_submodule(path), 0])

    def out_of(self, layer, path=""):
        return torch.cat(self.seen[self.blocks[layer - 1].get_submodule(path), 1])


def read(backbone, layers=None, texts=TEXTS, device=CPU):
    layers = layers or [n for n, width in enumerate(backbone.widths) if width]
    found = {}
    for batch in backbone.encode(texts, layers, device):
        sizes = [len(texts[index].words) for index in batch.indices]
        for layer in layers:
            assert batch.vectors[layer].shape[1] == backbone.widths[layer]
            found |= zip([(layer, n) for n in batch.indices], batch.vectors[layer].split(sizes))  # noqa: B905
    return {n: torch.cat([found[n, index].cpu() for index in range(len(texts))]) for n in layers}


def close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4 * float(expected.abs().max()))


@pytest.mark.parametrize("name", NAMES)
def test_each_site_is_what_a_plain_hook_sees(architectures, name):
    model = getattr(transformers, TINY[name].head).from_pretrained(architectures[name]).eval()
    if name == "gemma2_both_ways":  # Or transformers would ignore its config.
        model.config.is_causal = False
    plain = Hooked(model, model.encoder if name == "t5" else None)
    attention, mlp, between = PARTS.get(name, LLAMA)
    at = {
        site: HuggingFaceBackbone(architectures[name], site=site) for site in ("attention", "head")
    }
    at["mlp"] = HuggingFaceBackbone(architectures[name], site="mlp")
    for site, backbone in at.items():
        if (mlp if site == "mlp" else attention) is None:
            with pytest.raises(UserError, match=rf"backbone.site={site}: .* such as \S+\.\*\."):
                _ = backbone.widths
    if mlp:
        neurons = read(at["mlp"])
        assert list(neurons) == [1, 2, 3]
        for layer, found in neurons.items():
            close(found, plain.into(layer, mlp))
    if not attention:
        return
    added, heads = read(at["attention"]), [read(head) for head in at["head"].split_into_heads()]
    assert len(heads) == 2  # With one head of keys and values, in most of these.
    assert [*added] == ([2] if name == "qwen3_5" else [1, 2, 3])
    for layer, found in added.items():
        block = plain.blocks[layer - 1]
        if between:
            close(found, plain.into(layer, between) - plain.into(layer))
        else:
            close(found, plain.out_of(layer) - plain.into(layer) - plain.out_of(layer, "mlp"))
        for head, expected in zip(heads, plain.into(layer, attention).chunk(2, 1), strict=True):
            close(head[layer], expected)
        projection = block.get_submodule(attention)
        weights = (projection.weight if name == "gpt2" else projection.weight.T).detach().chunk(2)
        total = sum(head[layer] @ weight for head, weight in zip(heads, weights, strict=True))
        total = total if projection.bias is None else total + projection.bias.detach()
        if "gemma" in name or name == "olmo2":
            total = block.post_attention_layernorm.forward(total).detach()
        close(found, total)


@pytest.mark.parametrize(
    ("name", "site", "layers", "path"),
    [
        ("gpt2", "attn.c_attn", [1, 2, 3], "attn.c_attn"),
        ("gpt2", "transformer.h.*.mlp", [1, 2, 3], "mlp"),
        ("gpt2", "h.1.ln_2", [2], "ln_2"),
        ("mixtral", "model.layers.*.mlp", [1, 2, 3], "mlp"),
        ("mamba", "mixer", [1, 2, 3], "mixer"),
        ("llava", "self_attn.k_proj", [1, 2, 3], "self_attn.k_proj"),
        ("bert", "bert.encoder.layer.0.intermediate", [1], "intermediate"),
    ],
)
def test_any_module_is_read_by_its_path(architectures, name, site, layers, path):
    model = getattr(transformers, TINY[name].head).from_pretrained(architectures[name]).eval()
    backbone, plain = HuggingFaceBackbone(architectures[name], site=site), Hooked(model)
    found = read(backbone)
    assert list(found) == layers
    assert backbone.resolve_layer(-1) == layers[-1]
    for layer in layers:
        close(found[layer], plain.out_of(layer, path))


def test_a_module_outside_the_blocks_belongs_to_the_nearest_layer(architectures):
    stream = read(HuggingFaceBackbone(architectures["gpt2"]))
    for site, layer in {"drop": 0, "ln_f": BLOCKS}.items():
        [(number, found)] = read(HuggingFaceBackbone(architectures["gpt2"], site=site)).items()
        assert number == layer
        close(found, stream[layer])


def test_tokens_that_come_before_the_batch_are_put_back(tiny_models):
    plain = Hooked(transformers.AutoModel.from_pretrained(tiny_models["xlnet"]).eval())
    found = read(HuggingFaceBackbone(tiny_models["xlnet"], site="mlp"))
    close(found[2], plain.into(2, "ff.layer_2"))


@pytest.mark.parametrize(
    ("options", "layer", "message"),
    [
        ({"site": "mlp"}, 0, "layer 0 has no site mlp. These have: 1 to 3"),
        ({"site": "heads"}, 1, "no 'heads'. Perhaps: head"),
        ({"site": "wpe"}, 0, "wpe gives no vector per token"),
        ({"site": "h"}, 0, "h runs 0 times"),
        ({"site": "head", "head": 2}, 1, "has heads 0 to 1"),
        ({"site": "mlp", "head": 0}, 1, "needs backbone.site=head"),
    ],
)
def test_a_place_that_the_model_lacks_is_refused(architectures, options, layer, message):
    with pytest.raises(UserError, match=message):
        HuggingFaceBackbone(architectures["gpt2"], **options).resolve_layer(layer)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("site", ["attention", "head", "mlp"])
def test_texts_that_share_an_opening_get_their_own_values(architectures, monkeypatch, site, device):
    opening = "The cat sat on the mat , and the dog is running in the"
    words = ["cat", "dog", "old man", "sea", "book", "garden", "mat", "word"]
    texts = [Text.from_words(f"{opening} {a} , {b}".split()) for a in words for b in words]
    backbone, device = HuggingFaceBackbone(architectures["qwen3"], site=site), torch.device(device)
    alone = [read(backbone, [1, 2], [text], device) for text in texts[-3:]]
    sizes, call = [], SiteReader.__call__

    def counting(reader, ids, *others, **inputs):
        sizes.append(ids.numel())
        return call(reader, ids, *others, **inputs)

    monkeypatch.setattr(SiteReader, "__call__", counting)
    for layer, found in read(backbone, [1, 2], texts, device).items():
        expected = torch.cat([vectors[layer] for vectors in alone])
        close(found[-len(expected) :], expected)
    assert sum(sizes) < 0.5 * sum(map(len, backbone.pieces(texts).of_words))


@pytest.mark.parametrize(
    ("name", "options", "path", "columns"),
    [
        ("gpt2", {"site": "mlp"}, "transformer.h.{}.mlp.c_proj", slice(None)),
        ("qwen3", {"site": "head", "head": 1}, "model.layers.{}.self_attn.o_proj", slice(16, 32)),
        ("olmo2", {"site": "attention"}, "model.layers.{}.post_attention_layernorm", None),
        ("gpt2", {"site": "attn"}, "transformer.h.{}.attn.resid_dropout", None),
    ],
)
def test_an_edit_at_a_site_is_that_of_a_plain_hook(architectures, name, options, path, columns):
    def turn(states, _=None):
        return states + states.flip(-1)

    def on_input(_, args):
        args[0][:, 1:, columns] = turn(args[0][:, 1:, columns])

    def on_output(_, args, output):
        output[:, 1:] = turn(output[:, 1:])

    editor = HuggingFaceBackbone(architectures[name], **options).editor(CPU)
    texts = [Text.from_words(["The", "cat", "sat", "on", "the", "mat"])]
    clean, *edited = token_losses(editor, texts, [Edit(n, turn) for n in (1, BLOCKS)], 0).bits
    model = transformers.AutoModelForCausalLM.from_pretrained(architectures[name])
    [tokenized] = editor.tokenize(texts)
    ids = torch.tensor([[*tokenized.prefix, *tokenized.ids]])
    for layer, found in zip((1, BLOCKS), edited, strict=True):
        module = model.get_submodule(path.format(layer - 1))
        hook = module.register_forward_pre_hook if columns else module.register_forward_hook
        with hook(on_input if columns else on_output), torch.no_grad():
            nats = torch.nn.functional.cross_entropy(
                model(ids).logits[0, :-1], ids[0, 1:], reduction="none"
            )
        assert found == pytest.approx(nats.numpy() / math.log(2), abs=2e-3)
        assert abs(found - clean).max() > 0.05


def test_all_heads_come_from_one_pass_and_one_entry(architectures, monkeypatch):
    heads = HuggingFaceBackbone(architectures["qwen3"], site="head").split_into_heads()
    expected = [read(head)[layer] for head in heads for layer in (1, 3)]
    passes, call = [], SiteReader.__call__
    monkeypatch.setattr(SiteReader, "__call__", lambda *args: passes.append(1) or call(*args))
    sources = [Source(head, layer) for head in heads for layer in (1, 3)]
    for found, wanted in zip(extract_sources(sources, {"x": TEXTS}, CPU, 1), expected, strict=True):
        close(found.matrices["x"], wanted)
    assert passes == [1]
    assert [(entry.data, entry.layers) for entry in list_entries()] == [("x (head)", [1, 3])]


def test_a_fingerprint_names_a_site_only_off_the_residual_stream(architectures):
    folder = architectures["gpt2"]
    model = transformers.AutoModel.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    found = []
    for make in (
        lambda **options: HuggingFaceBackbone(folder, **options),
        lambda **options: LoadedBackbone(model, tokenizer, **options),
    ):
        plain, whole = make().fingerprint, make(site="head")
        assert not {"site", "head"} & set(plain)
        assert whole.fingerprint == plain | {"site": "head"}
        for head in (make(site="head", head=1), whole.split_into_heads()[1]):
            assert head.fingerprint == plain | {"site": "head", "head": 1}
        found.append(read(head)[2])
    close(*found)
