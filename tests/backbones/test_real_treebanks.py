"""Every sentence of every real treebank, through each family's published tokenizer."""

from functools import cache

import pytest
import torch
import transformers
from tiny_models import CPU

from backbones import HuggingFaceBackbone
from backbones.hf.alignment import align
from backbones.hf.checkpoint import Checkpoint
from backbones.hf.tokenizer import PlainTokenizer
from datamodules.formats.conllu import read_conllu
from datamodules.vectors.cache import cached_vectors

pytestmark = [pytest.mark.slow, pytest.mark.hub]
FAMILIES = {
    "wordpiece": "google-bert/bert-base-multilingual-cased",
    "byte-level": "distilbert/distilgpt2",
    "sentencepiece": "FacebookAI/xlm-roberta-base",
    "character": "google/canine-c",
}
sentences_of = cache(read_conllu)


@pytest.fixture(scope="module", params=FAMILIES.values(), ids=FAMILIES)
def model(request, tmp_path_factory):
    """The published tokenizer, on a small random model of the same architecture."""
    folder = tmp_path_factory.mktemp("model")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.from_pretrained(request.param)
    config.update(sizes | {"intermediate_size": 16})
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(request.param).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("spacing", ["spaces", "treebank"])
def test_each_word_gets_its_own_tokens_and_one_vector(real_data, model, spacing):
    paths = sorted(real_data.glob("ud/*/*.conllu*"))
    assert paths
    plain, sample = PlainTokenizer(Checkpoint(model).tokenizer), []
    for path in paths:
        texts = [sentence.text(spacing) for sentence in sentences_of(path)]
        sample += texts[:5] + sorted(texts, key=lambda text: len(text.string))[-1:]
        alignment = align(texts, plain)
        ids, ranges = alignment.ids.tolist(), alignment.word_tokens.tolist()
        written = [text.string[start:stop] for text in texts for start, stop in text.spans]
        assert len(ranges) == sum(len(text.words) for text in texts)
        flags = (alignment.flags[key].tolist() for key in alignment.flags)
        # The oracle is the way back: a word's tokens must decode to the word.
        for word, ids, unknown, stand_in, shared in {
            (word, tuple(ids[start:stop]), *marks)
            for word, (start, stop), *marks in zip(written, ranges, *flags, strict=True)
        }:
            assert ids
            if not (unknown or stand_in):
                decoded, wanted = (letters(plain, spelt) for spelt in (ids, plain.ids([word])[0]))
                assert wanted in decoded if shared else wanted == decoded, (path.name, word)
    vectors = cached_vectors(HuggingFaceBackbone(model), sample, [1], CPU).matrices[1]
    assert vectors.shape == (sum(len(text.words) for text in sample), 16)
    assert torch.isfinite(vectors).all()
    assert vectors.norm(dim=1).min() > 0


def letters(plain, ids):
    """Without markers and spaces, and still in bytes where the vocabulary is."""
    tokens = plain.tokenizer.convert_ids_to_tokens(list(ids))
    return "".join(tokens).translate(dict.fromkeys(map(ord, "#▁Ġ ")))
