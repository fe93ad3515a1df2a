"""Tiny random models with tiny real tokenizers, saved as folders that load like any other."""

import json
import string
from collections import Counter
from functools import cache

import pytest
import torch

ARCHITECTURES = ["gpt2", "bert", "roberta", "t5", "bart", "xlnet", "llama", "canine", "rinna"]
CAUSAL = {"gpt2", "llama", "rinna"}
CPU = torch.device("cpu")
WIDTH, BLOCKS, WINDOW = 32, 3, 64
SIZES = {
    "hidden_size": WIDTH,
    "num_hidden_layers": BLOCKS,
    "num_attention_heads": 2,
    "intermediate_size": 2 * WIDTH,
    "max_position_embeddings": WINDOW,
    "initializer_range": 0.2,  # Large enough for context to matter.
}
CORPUS = [
    "The cat sat on the mat , and the dog is running in the garden .",
    "I don't think that the old man was reading a book about cats .",
    "The number of characters in a word is not the number of its tokens .",
    "She sells 12 shells on the sea shore , and he is singing 10 songs .",
] * 3
ALPHABET = list(string.ascii_letters + string.digits + string.punctuation + "é")
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'user' %}[INST] {{ message.content }} [/INST]"
    "{% else %} {{ message.content }} {{ eos_token }}{% endif %}{% endfor %}"
)


class TinyModels(dict):
    """From an architecture's name to its folder, which is built on first use. Do not edit one."""

    def __init__(self, root):
        self.root = root

    def __missing__(self, name):
        from backbones.hf.checkpoint import quiet_transformers

        with torch.random.fork_rng(devices=[]), quiet_transformers():
            torch.default_generator.manual_seed(1234)
            tokenizer, model = _build(name)
            tokenizer.save_pretrained(self.root / name)
            model.save_pretrained(self.root / name)
        self[name] = str(self.root / name)
        return self[name]


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    """`tiny_models["bert"]` is a value for `backbone.name`. See `ARCHITECTURES`."""
    from transformers import CanineTokenizer

    # Each new CANINE tokenizer would list all of Unicode twice, which takes a second.
    get_vocab, vocabulary = CanineTokenizer.get_vocab, {}

    def get_vocab_once(tokenizer):
        if not vocabulary:
            vocabulary.update(get_vocab(tokenizer))
        return vocabulary

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CanineTokenizer, "get_vocab", get_vocab_once)
        yield TinyModels(tmp_path_factory.mktemp("tiny_models"))


def encode(backbone, texts, layers=None, device=CPU):
    """For each text in order, [layers, words, dim] on the CPU; and the counts."""
    layers = layers or range(len(backbone.widths))
    vectors, counts = {}, Counter()
    for encoded in backbone.encode(texts, layers, device):
        stacked = torch.stack([encoded.vectors[layer].cpu() for layer in layers])
        parts = stacked.split([len(texts[index].words) for index in encoded.indices], dim=1)
        assert not vectors.keys() & set(encoded.indices)
        vectors.update(zip(encoded.indices, parts, strict=True))
        counts.update(encoded.counts)
    return [vectors[index] for index in range(len(texts))], dict(counts)


def assert_same(found, expected):
    """Equal up to the rounding of float32."""
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)


@cache
def _learn_bpe(byte_level):
    """The pieces and merges of a small BPE vocabulary."""
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    if byte_level:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Metaspace(), pre_tokenizers.Digits(individual_digits=True)]
        )
        alphabet = ALPHABET
    trainer = trainers.BpeTrainer(
        vocab_size=len(alphabet) + 80, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return list(model["vocab"]), [tuple(merge) for merge in model["merges"]]


def _numbered(tokens):
    return {token: id_ for id_, token in enumerate(dict.fromkeys(tokens))}


def _byte_level(tokenizer_class, special):
    pieces, merges = _learn_bpe(byte_level=True)
    extra = [("Ã", "©"), ("#", "#"), ("##", "#")]
    vocab = _numbered([*special, *pieces, *map("".join, extra)])
    return tokenizer_class(vocab=vocab, merges=merges + extra)


def _unigram(special):
    pieces, _ = _learn_bpe(byte_level=False)
    scored = [(piece, -5 - rank / 100) for rank, piece in enumerate(pieces)]
    return [(token, 0.0) for token in special] + scored


def _build(name):
    import transformers as tf

    roberta_special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    match name:
        case "gpt2" | "rinna":
            if name == "gpt2":
                tokenizer = _byte_level(tf.GPT2Tokenizer, ["<|endoftext|>"])
            else:
                vocab = _unigram(["<unk>", "<s>", "</s>", "[PAD]"])
                tokenizer = tf.T5Tokenizer(vocab, bos_token="<s>", pad_token="[PAD]", extra_ids=0)
            model_class = tf.GPT2LMHeadModel
            config = tf.GPT2Config(
                n_embd=WIDTH,
                n_layer=BLOCKS,
                n_head=2,
                n_positions=WINDOW,
                initializer_range=0.2,
                bos_token_id=tokenizer.bos_token_id,
                eos_token_id=tokenizer.eos_token_id,
            )
        case "bert":
            special = ["[PAD]", "[unused0]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
            pieces = [*ALPHABET, *CORPUS[0].split(), *(f"##{end}" for end in [*ALPHABET, "ing"])]
            tokenizer = tf.BertTokenizer(_numbered(special + pieces), do_lower_case=False)
            model_class, config = tf.BertForMaskedLM, tf.BertConfig(**SIZES)
        case "roberta":
            tokenizer = _byte_level(tf.RobertaTokenizer, roberta_special)
            model_class = tf.RobertaForMaskedLM
            config = tf.RobertaConfig(**SIZES | {"max_position_embeddings": WINDOW + 2})
        case "bart":
            tokenizer = _byte_level(tf.BartTokenizer, roberta_special)
            model_class = tf.BartForConditionalGeneration
            sizes = {"layers": BLOCKS, "attention_heads": 2, "ffn_dim": 2 * WIDTH}
            config = tf.BartConfig(
                d_model=WIDTH,
                max_position_embeddings=WINDOW,
                init_std=0.2,
                **{f"{side}_{key}": sizes[key] for side in ("encoder", "decoder") for key in sizes},
            )
        case "t5":
            vocab = _unigram(["<pad>", "</s>", "<unk>"])
            vocab += [("<extra_id_1>", 0.0), ("<extra_id_0>", 0.0)]
            tokenizer = tf.T5Tokenizer(vocab, extra_ids=2)
            model_class = tf.T5ForConditionalGeneration
            config = tf.T5Config(
                d_model=WIDTH,
                d_kv=16,
                d_ff=2 * WIDTH,
                num_layers=BLOCKS,
                num_heads=2,
                decoder_start_token_id=0,
            )
        case "xlnet":
            special = "<unk> <s> </s> <cls> <sep> <pad> <mask> <eod> <eop>"
            tokenizer = tf.XLNetTokenizer(_unigram(special.split()))
            model_class = tf.XLNetLMHeadModel
            config = tf.XLNetConfig(
                d_model=WIDTH, n_layer=BLOCKS, n_head=2, d_inner=2 * WIDTH, initializer_range=0.2
            )
        case "llama":
            pieces, merges = _learn_bpe(byte_level=False)
            fallback = [f"<0x{byte:02X}>" for byte in range(256)]
            japanese = ["猫", "東", "京", "東京"]  # Appended, as Swallow extends LLaMA 2.
            vocab = _numbered(["<unk>", "<s>", "</s>", *fallback, *pieces, *japanese])
            tokenizer = tf.LlamaTokenizer(vocab, [*merges, ("東", "京")], add_bos_token=True)
            tokenizer.chat_template = CHAT_TEMPLATE
            model_class, config = tf.LlamaForCausalLM, tf.LlamaConfig(**SIZES)
        case "canine":
            sizes = SIZES | {"max_position_embeddings": 256}
            config = tf.CanineConfig(**sizes, num_hash_buckets=256, local_transformer_stride=16)
            return tf.CanineTokenizer(), tf.CanineModel(config)
        case _:
            raise KeyError(name)
    config.vocab_size = len(tokenizer) + 3  # Real models often have spare rows too.
    return tokenizer, model_class(config)
