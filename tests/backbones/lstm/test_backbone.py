"""The LSTM backbone, against a plain `nn.LSTM`."""

from collections import Counter
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from backbones.lstm.backbone import LstmBackbone
from backbones.lstm.weights import Vocabulary
from backbones.text import Text
from lightprobe_core.errors import UserError

TOKENS = ["the", "cat", "<eos>", ".", "<unk>", "The", "sat", "null"]
SHORT = ["The", "cat"]
LONG = ["the", "cat", "sat", "zebra", "null", "."] * 5


def make_weights(seed=0):
    """Three layers, in the published layout."""
    torch.manual_seed(seed)
    parts = {"encoder": nn.Embedding(8, 5), "rnn": nn.LSTM(5, 6, 3), "decoder": nn.Linear(6, 8)}
    return nn.ModuleDict(parts).state_dict()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join(TOKENS) + "\n")
    torch.save(make_weights(), tmp_path / "40.pt")
    return tmp_path


def encode(backbone, sentences, layers=(0, 1, 2, 3), device="cpu"):
    """For each sentence, {layer: [words, dim]}; and the counts."""
    vectors, counts = [{} for _ in sentences], Counter()
    texts = [Text.from_words(words) for words in sentences]
    for encoded in backbone.encode(texts, layers, torch.device(device)):
        for layer, matrix in encoded.vectors.items():
            parts = matrix.cpu().split([len(sentences[index]) for index in encoded.indices])
            for index, part in zip(encoded.indices, parts, strict=True):
                assert layer not in vectors[index]
                vectors[index][layer] = part
        counts += encoded.counts
    return vectors, counts


def oracle(words):
    """Layer N is the output of an `nn.LSTM` made of the first N layers."""
    weights = make_weights()
    ids = [TOKENS.index(word if word in TOKENS else "<unk>") for word in words]
    states = {0: weights["encoder.weight"][ids]}
    for depth in (1, 2, 3):
        lstm = nn.LSTM(5, 6, depth)
        lstm.load_state_dict({key: weights[f"rnn.{key}"] for key in lstm.state_dict()})
        states[depth] = lstm(states[0])[0].detach()
    return states


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("max_tokens", [1, 2048])
@pytest.mark.parametrize(("start", "prefix"), [("zero", []), ("eos", [".", "<eos>"])])
def test_every_layer_matches_a_plain_lstm_in_any_batch(folder, start, prefix, max_tokens, device):
    backbone = LstmBackbone(str(folder), start=start, max_tokens=max_tokens)
    sentences = [SHORT, LONG, ["."]]
    vectors, counts = encode(backbone, sentences, device=device)
    for words, found in zip(sentences, vectors, strict=True):
        expected = {layer: rows[len(prefix) :] for layer, rows in oracle(prefix + words).items()}
        torch.testing.assert_close(found, expected)
    assert counts == {"unknown_words": 5}
    assert backbone.widths == [5, 6, 6, 6]


@pytest.mark.parametrize("layer", [0, 2])
def test_one_layer_alone(folder, layer):
    [found], _ = encode(LstmBackbone(str(folder)), [LONG], layers=[layer])
    torch.testing.assert_close(found, {layer: oracle(LONG)[layer]})


SAVERS = {
    "wrapped.pt": lambda weights, path: torch.save({"state_dict": weights, "epoch": 40}, path),
    "old.pt": lambda weights, path: torch.save(weights, path, _use_new_zipfile_serialization=False),
    "double.pt": lambda weights, path: torch.save(
        {k: v.double() for k, v in weights.items()}, path
    ),
    "model.safetensors": safetensors.torch.save_file,
}


@pytest.mark.parametrize("name", SAVERS)
def test_other_ways_to_save_a_state_dict(folder, name):
    SAVERS[name](make_weights(), folder / name)
    [found], _ = encode(LstmBackbone(str(folder / name)), [LONG])
    torch.testing.assert_close(found, oracle(LONG))


def test_the_special_symbols_in_a_sentence_are_unknown_words(folder):
    [found], counts = encode(LstmBackbone(str(folder)), [["<eos>", "<unk>", "cat"]])
    torch.testing.assert_close(found, oracle(["zebra", "zebra", "cat"]))
    assert counts == {"unknown_words": 2}


@pytest.mark.parametrize(("init", "kept"), [("random", []), ("random_above_embeddings", [0])])
def test_random_twins_are_seeded_and_leave_the_global_generator_alone(folder, init, kept):
    def same_layers(first, second):
        return [layer for layer in first if torch.allclose(first[layer], second[layer])]

    before = torch.get_rng_state()
    twin, again, other = (
        encode(LstmBackbone(str(folder), init, seed), [LONG])[0][0] for seed in (1, 1, 2)
    )
    assert torch.equal(torch.get_rng_state(), before)
    assert same_layers(twin, again) == [0, 1, 2, 3]
    assert same_layers(twin, other) == same_layers(twin, oracle(LONG)) == kept


def test_the_fingerprint_follows_all_that_changes_the_vectors(folder):
    def fingerprint(**options):
        return str(LstmBackbone(str(folder), **options).fingerprint)

    assert fingerprint() == fingerprint(init_seed=1, max_tokens=7)
    found = [fingerprint(), fingerprint(start="eos"), fingerprint(init="random_above_embeddings")]
    found += [fingerprint(init="random", init_seed=seed) for seed in (0, 1)]
    torch.save(make_weights(seed=1), folder / "40.pt")
    found.append(fingerprint())
    (folder / "vocab.txt").write_text("\n".join(reversed(TOKENS)))
    found.append(fingerprint())
    assert len(set(found)) == len(found)


def test_the_token_table_leaves_out_the_special_symbols(folder):
    table = LstmBackbone(str(folder)).token_table()
    assert table.tokens == table.surfaces == ["the", "cat", ".", "The", "sat", "null"]
    assert torch.equal(table.vectors, make_weights()["encoder.weight"][[0, 1, 3, 5, 6, 7]])
    assert table.counts == {"special_tokens": 2}


def test_a_vocabulary_saved_on_windows_under_another_name(folder):
    (folder / "vocab.txt").unlink()
    with pytest.raises(UserError, match=r"backbone\.vocab"):
        encode(LstmBackbone(str(folder)), [LONG])
    (folder / "words").write_bytes(("\r\n".join(TOKENS) + "\r\n\r\n").encode("utf-8-sig"))
    [found], _ = encode(LstmBackbone(str(folder), vocab=str(folder / "words")), [LONG])
    torch.testing.assert_close(found, oracle(LONG))


@pytest.mark.parametrize(
    ("tokens", "message"),
    [(TOKENS[1:], "has 7 words, but .* for 8"), (TOKENS[3:], "no line <eos>")],
)
def test_a_wrong_vocabulary_is_refused(folder, tokens, message):
    (folder / "vocab.txt").write_text("\n".join(tokens))
    with pytest.raises(UserError, match=message):
        encode(LstmBackbone(str(folder)), [SHORT])


def test_a_vocabulary_from_text_keeps_the_commonest_words():
    lines = [["b", "a", "<unk>", "<unk>", "c"], ["a", "a", "b", "<eos>"]]
    assert Vocabulary.from_text(lines, 2, 10).tokens == ["<unk>", "<eos>", "a", "b"]
    assert Vocabulary.from_text(lines, 1, 3).tokens == ["<unk>", "<eos>", "a"]


def test_the_published_vocabulary(real_data):
    vocabulary = Vocabulary.read(real_data / "corpus/gulordava/vocab.txt.gz")
    assert (len(vocabulary), vocabulary.end, vocabulary.unknown) == (50_001, 19, 62)
    assert len(vocabulary.ids) == 49_999


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"encoder.weight": None}, "no matrix encoder.weight"),
        ({"rnn.weight_hh_l1": None}, "no matrix rnn.weight_hh_l1"),
        ({"rnn.bias_ih_l2": None}, "rnn.bias_ih_l2 is missing"),
        ({"rnn.weight_ih_l0": torch.zeros(18, 5)}, r"is \(18, 5\), where an LSTM has \(24, 5\)"),
        ({"rnn.weight_ih_l0_reverse": torch.zeros(24, 5)}, "where an LSTM has none"),
    ],
)
def test_other_architectures_are_refused(folder, change, message):
    torch.save(make_weights() | change, folder / "40.pt")
    with pytest.raises(UserError, match=message):
        encode(LstmBackbone(str(folder)), [SHORT])


def test_missing_ambiguous_and_damaged_checkpoints_are_refused(folder):
    (folder / "39.pt").write_bytes((folder / "40.pt").read_bytes()[:500])
    (folder / "empty").mkdir()
    for name, message in {
        folder: r"several checkpoints \(39.pt, 40.pt\)",
        folder / "39.pt": "Cannot read",
        folder / "empty": "holds no .pt",
        folder / "absent": "not a file or folder",
        Path("gulordava"): "lightprobe convert gulordava",
    }.items():
        with pytest.raises(UserError, match=message):
            encode(LstmBackbone(str(name)), [SHORT])


@pytest.mark.parametrize("record", [b"", b"{}", b"[]", b"null", b"\x80\x81\x82\x83"])
def test_the_weights_open_beside_a_damaged_record(folder, record):
    (folder / "pretraining.json").write_bytes(record)
    assert LstmBackbone(str(folder)).widths == [5, 6, 6, 6]
