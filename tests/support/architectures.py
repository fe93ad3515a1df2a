"""Tiny random models of today's architectures, each saved with its head and a tokenizer."""

from dataclasses import dataclass, field

import pytest
import torch
from tiny_models import BLOCKS, SIZES, WIDTH, WINDOW, _byte_level, _learn_bpe, _numbered, _unigram

LLAMA = SIZES | {"num_key_value_heads": 1, "head_dim": 16}
GEMMA = LLAMA | {"sliding_window": 32}
MAMBA = {"hidden_size": WIDTH, "num_hidden_layers": BLOCKS, "state_size": 4}
BOTH_WAYS = {"use_bidirectional_attention": True}
VISION = SIZES | {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
QWEN_VISION |= {"patch_size": 2, "out_hidden_size": WIDTH}
QWEN3_5 = LLAMA | {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "rope_parameters": {"rope_type": "default", "mrope_section": [1, 1, 0]},
}
MROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
MASKED_LM, WITH_IMAGES = "AutoModelForMaskedLM", "AutoModelForImageTextToText"


@dataclass(frozen=True)
class Tiny:
    """How to build one, and what it is known to be."""

    tokenizer: str
    sizes: dict = field(default_factory=dict)
    """Empty for a model that `tiny_models` builds."""
    head: str = "AutoModelForCausalLM"
    causal: bool = True
    model_type: str | None = None
    vision: dict | None = None


TINY = {
    "gpt2": Tiny("gpt2"),
    "gpt_neox": Tiny("gpt2", SIZES),
    "llama": Tiny("llama"),
    "mixtral": Tiny("llama", LLAMA | {"num_local_experts": 3}),
    "phi3": Tiny("llama", LLAMA),
    "olmo2": Tiny("gpt2", LLAMA),
    "qwen3": Tiny("qwen", LLAMA),
    "gemma3_text": Tiny("gemma", GEMMA),
    "xglm": Tiny(
        "xglm",
        {"d_model": WIDTH, "num_layers": BLOCKS, "attention_heads": 2, "ffn_dim": 64}
        | {"init_std": 0.2, "max_position_embeddings": WINDOW},
    ),
    "mamba": Tiny("gpt2", MAMBA),
    "falcon_mamba": Tiny("gpt2", MAMBA),
    "mamba2": Tiny(
        "gpt2", MAMBA | {"num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 8}
    ),
    "rwkv": Tiny("gpt2", {"hidden_size": WIDTH, "num_hidden_layers": BLOCKS, "rescale_every": 2}),
    "gemma3": Tiny("gemma", GEMMA, WITH_IMAGES, vision=VISION),
    "qwen3_5": Tiny("qwen", QWEN3_5, WITH_IMAGES, vision=QWEN_VISION),
    "qwen2_5_vl": Tiny("qwen", LLAMA | MROPE, WITH_IMAGES, vision=QWEN_VISION),
    "mistral3": Tiny("llama", LLAMA | {"model_type": "mistral"}, WITH_IMAGES, vision=VISION),
    "llava": Tiny("llama", LLAMA | {"model_type": "llama"}, WITH_IMAGES, vision=VISION),
    "gemma2_both_ways": Tiny("gemma_closed", GEMMA | BOTH_WAYS, causal=False, model_type="gemma2"),
    "gemma3_both_ways": Tiny(
        "gemma_closed", GEMMA | BOTH_WAYS, causal=False, model_type="gemma3_text"
    ),
    "bert": Tiny("bert", head=MASKED_LM, causal=False),
    "roberta": Tiny("roberta", head=MASKED_LM, causal=False),
    "modernbert": Tiny("roberta", SIZES | {"cls_token_id": 0, "sep_token_id": 2}, MASKED_LM, False),
    "t5": Tiny("t5", head="AutoModelForSeq2SeqLM", causal=False),
}
NAMES = list(TINY)
CAUSAL_NAMES = [name for name in NAMES if TINY[name].causal]


class Architectures(dict):
    """From a name in `NAMES` to a folder, which is built on first use. Do not edit one."""

    def __init__(self, root, tiny_models):
        self.root, self.tiny_models = root, tiny_models

    def __missing__(self, name):
        if not TINY[name].sizes:
            return self.tiny_models[name]
        return self.setdefault(name, save_tiny(name, TINY[name], self.root / name))


@pytest.fixture(scope="session")
def architectures(tmp_path_factory, tiny_models):
    """`architectures["llava"]` is a value for `backbone.name`. `TINY[name].head` loads it."""
    return Architectures(tmp_path_factory.mktemp("architectures"), tiny_models)


def save_tiny(name, tiny, folder):
    import transformers

    from backbones.hf.checkpoint import quiet_transformers

    with torch.random.fork_rng(devices=[]), quiet_transformers():
        torch.default_generator.manual_seed(1234)
        tokenizer = _tokenizer(tiny.tokenizer)
        ids = {f"{role}_token_id" for role in ("bos", "eos", "pad")}
        options = tiny.sizes | {key: getattr(tokenizer, key) for key in ids}
        options["vocab_size"] = len(tokenizer) + 3
        if tiny.vision:
            options = {"text_config": options, "vision_config": dict(tiny.vision)}
        config = transformers.AutoConfig.for_model(tiny.model_type or name, **options)
        getattr(transformers, tiny.head).from_config(config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return str(folder)


def _tokenizer(family):
    import transformers as tf

    pieces, merges = _learn_bpe(byte_level=False)
    match family:
        case "gpt2":
            return _byte_level(tf.GPT2Tokenizer, ["<|endoftext|>"])
        case "qwen":
            return _byte_level(tf.Qwen2Tokenizer, ["<|endoftext|>"])
        case "roberta":
            return _byte_level(tf.RobertaTokenizer, ["<s>", "<pad>", "</s>", "<unk>", "<mask>"])
        case "llama":
            vocab = _numbered(["<unk>", "<s>", "</s>", *pieces])
            return tf.LlamaTokenizer(vocab, list(merges), add_bos_token=True)
        case "gemma" | "gemma_closed":
            vocab = _numbered(["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *pieces])
            closed = family == "gemma_closed"
            return tf.GemmaTokenizer(vocab, list(merges), add_bos_token=True, add_eos_token=closed)
        case "xglm":
            return tf.XGLMTokenizer(_unigram(["<s>", "<pad>", "</s>", "<unk>"]))
    raise KeyError(family)
