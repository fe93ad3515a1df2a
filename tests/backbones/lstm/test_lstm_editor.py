import math

import numpy as np
import pytest
import torch
from tiny_models import CPU
from torch import nn

from backbones import LstmBackbone, Text, UserError
from backbones.editor import Edit
from backbones.scoring import ProbedText, answer_bits, token_losses

WORDS = ["<unk>", "<eos>", ".", "a", "b", "c"]
TEXTS = [Text.from_words(letters) for letters in ("abcaz", "cbab", "b")]


def turn(states, _=None):
    return states + 0.5 * states.flip(-1)


@pytest.fixture
def model(tmp_path):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        parts = {"encoder": nn.Embedding(6, 4), "rnn": nn.LSTM(4, 4, 2), "decoder": nn.Linear(4, 6)}
    torch.save((model := nn.ModuleDict(parts)).state_dict(), tmp_path / "model.pt")
    (tmp_path / "vocab.txt").write_text("\n".join(WORDS))
    return model


@torch.no_grad()
def stepwise(model, ids, layer, places):
    """[tokens, words] in bits, one word and one layer at a time."""
    cells, memory, rows = [nn.LSTMCell(4, 4), nn.LSTMCell(4, 4)], [None, None], []
    for cell, weights in zip(cells, model.rnn.all_weights, strict=True):
        cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh = weights
    for place, id_ in enumerate(ids):
        state = model.encoder.weight[id_]
        for number in range(3):
            if number:
                state, _ = memory[number - 1] = cells[number - 1](state, memory[number - 1])
            state = turn(state) if number == layer and place in places else state
        rows.append(model.decoder(state).log_softmax(-1) / math.log(2))
    return torch.stack(rows).numpy()


@pytest.mark.parametrize(("start", "prefix"), [("zero", []), ("eos", [2, 1])])
def test_losses_are_those_of_a_stepwise_run(model, tmp_path, start, prefix):
    editor = LstmBackbone(str(tmp_path), start=start).editor(CPU)
    edits = [Edit(n, change) for change in (lambda states, _: states, turn) for n in range(3)]
    bits = token_losses(editor, TEXTS, edits, 0).bits
    assert (bits[1:4] == bits[0]).all()
    rows = [prefix + [WORDS.index(w) if w in WORDS else 0 for w in text.words] for text in TEXTS]
    expected = [
        [
            -stepwise(model, ids, layer, range(len(prefix), len(ids)))[n - 1, ids[n]]
            for ids in rows
            for n in range(len(prefix) or 1, len(ids))
        ]
        for layer in range(3)
    ]
    assert bits[4:] == pytest.approx(np.array(expected), abs=1e-5)


def test_an_answer_of_two_words_after_an_edited_span(model, tmp_path):
    editor = LstmBackbone(str(tmp_path)).editor(CPU)
    bits = answer_bits(
        editor, [ProbedText(TEXTS[1], (1, 3))], [" a c", "b"], [Edit(0, turn)], "mean"
    )
    log_p = stepwise(model, [5, 4, 3, 4, 3], 0, [1, 2])
    assert bits[1, 0] == pytest.approx([log_p[3, 3] + log_p[4, 5], log_p[3, 4]], abs=1e-5)
    with pytest.raises(UserError, match="' z' is not in the vocabulary"):
        editor.answer_ids(" z", TEXTS[0])


def test_a_checkpoint_with_no_output_layer_is_refused(model, tmp_path):
    del model["decoder"]
    torch.save(model.state_dict(), tmp_path / "model.pt")
    with pytest.raises(UserError, match=r"has no decoder\.weight"):
        LstmBackbone(str(tmp_path)).editor(CPU)
