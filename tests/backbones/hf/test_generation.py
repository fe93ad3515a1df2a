"""The generator, against a loop that runs the whole model on one text for each token."""

import math

import numpy as np
import pytest
import torch
from architectures import TINY
from plain_hooks import load, log2_p
from tiny_models import WIDTH

from backbones import HuggingFaceBackbone, LoadedBackbone, UserError
from backbones.generator import Shift
from backbones.text import Text

PROMPTS = [Text.from_words(text.split()) for text in ("She", "The cat sat on the mat", "A dog ran")]
CPU = torch.device("cpu")
STEP = torch.linspace(-2, 2, WIDTH)


def plain_reply(model, ids, size, shift):
    """The new ids, and their natural log-probabilities."""
    ids, chosen = list(ids), []
    for _ in range(size):
        edit = (shift.layer, lambda states: states + shift.step) if shift else (0, None)
        log_p = log2_p(model, ids, *edit, range(1, len(ids)))[-1] * math.log(2)
        ids.append(int(log_p.argmax()))
        chosen.append(log_p.max())
    return ids[-size:], chosen


def replies_of(generator, prompts, size, shift=None):
    found = {n: reply for b in generator.generate(prompts, size, shift) for n, reply in b.items()}
    return [found[index] for index in range(len(prompts))]


@pytest.mark.parametrize("shift", [None, Shift(1, STEP)], ids=["clean", "edited"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "mamba"])
def test_a_padded_batch_gives_each_prompts_own_reply(architectures, name, shift):
    model, tokenizer = load(architectures[name], TINY[name].head)
    generator = HuggingFaceBackbone(str(architectures[name])).generator(CPU)
    prompts = generator.tokenize(PROMPTS)
    for ids, reply in zip(prompts, replies_of(generator, prompts, 4, shift), strict=True):
        written, log_p = plain_reply(model, ids, 4, shift)
        size = [*written, tokenizer.eos_token_id].index(tokenizer.eos_token_id)
        assert reply.text == tokenizer.decode(written[:size], skip_special_tokens=True).strip()
        assert reply.confidence == pytest.approx(np.mean(log_p[: max(size, 1)]), abs=1e-3)
        assert reply.is_cut_off == (size == 4)


def test_a_reply_stops_at_an_end_token_and_ignores_the_checkpoints_sampling(tiny_models):
    model, tokenizer = load(tiny_models["llama"])
    prompts = LoadedBackbone(model, tokenizer).generator(CPU).tokenize(PROMPTS)
    shift = Shift(1, STEP / 100)
    written, log_p = plain_reply(model, prompts[1], 4, shift)
    size = written.index(written[-1])
    settings = {"do_sample": True, "repetition_penalty": 5.0, "suppress_tokens": written[:1]}
    model.generation_config.update(**settings, eos_token_id=[written[-1]])
    reply = replies_of(LoadedBackbone(model, tokenizer).generator(CPU), prompts, 6, shift)[1]
    assert (reply.text, reply.is_cut_off) == (tokenizer.decode(written[:size]).strip(), False)
    assert reply.confidence == pytest.approx(np.mean(log_p[: max(size, 1)]), abs=1e-3)
    assert model.generation_config.do_sample


def test_a_masked_model_is_refused(tiny_models):
    with pytest.raises(UserError, match="cannot write replies"):
        HuggingFaceBackbone(str(tiny_models["bert"])).generator(CPU)
