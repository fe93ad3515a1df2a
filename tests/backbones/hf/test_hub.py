"""Published models, loaded by name."""

import re

import pytest
import torch
import transformers
from tiny_models import CPU, encode

from backbones.hf.alignment import align
from backbones.hf.backbone import HuggingFaceBackbone
from backbones.hf.checkpoint import Checkpoint
from backbones.hf.tokenizer import PlainTokenizer
from backbones.text import Text
from datamodules.formats.conllu import read_conllu

pytestmark = [pytest.mark.slow, pytest.mark.hub]

DISTILGPT2, BERT = "distilbert/distilgpt2", "google-bert/bert-base-cased"


@torch.no_grad()
def test_distilgpt2_gives_the_plain_models_vectors():
    backbone = HuggingFaceBackbone(DISTILGPT2)
    [vectors], counts = encode(backbone, [Text.from_words(["I", "do", "n't", "know"])])
    tokens = ["<|endoftext|>", "I", "Ġdo", "Ġn", "'t", "Ġknow"]
    ids = transformers.AutoTokenizer.from_pretrained(DISTILGPT2).convert_tokens_to_ids(tokens)
    model = transformers.AutoModel.from_pretrained(DISTILGPT2)
    states = torch.cat(model(torch.tensor([ids]), output_hidden_states=True).hidden_states)
    expected = torch.stack([states[:, word].mean(1) for word in ([1], [2], [3, 4], [5])], dim=1)
    torch.testing.assert_close(vectors, expected, atol=2e-3, rtol=1e-4)
    assert counts == {}
    assert re.fullmatch("[0-9a-f]{40}", backbone.fingerprint["revision"])


def test_distilgpt2_can_count():
    answers = [str(number) for number in range(1, 21)]
    scores = HuggingFaceBackbone(DISTILGPT2).score_answers(["9, 10, 11, {answer}"], answers, CPU)
    assert answers[scores.argmax()] == "12"


def test_the_token_table_of_bert():
    table = HuggingFaceBackbone(BERT).token_table()
    assert table.vectors.shape == (28_890, 768)
    assert table.counts == {"special_tokens": 5, "unused_tokens": 101}
    surfaces = dict(zip(table.tokens, table.surfaces, strict=True))
    assert [surfaces[token] for token in ("##ing", "#", "###")] == ["ing", "#", "#"]


@pytest.mark.parametrize(("spacing", "shared"), [("treebank", 447), ("spaces", 0)])
def test_shared_subwords_of_distilgpt2_on_ewt(real_data, spacing, shared):
    sentences = read_conllu(real_data / "ud/UD_English-EWT/en_ewt-ud-test.conllu.gz")
    tokenizer = PlainTokenizer(Checkpoint(DISTILGPT2).tokenizer)
    alignment = align([sentence.text(spacing) for sentence in sentences], tokenizer)
    assert len(alignment.word_tokens) == 25_094
    counts = {cause: flag.sum() for cause, flag in alignment.flags.items()}
    assert counts == {"shared_subword_words": shared, "stand_in_words": 0, "unknown_words": 0}
