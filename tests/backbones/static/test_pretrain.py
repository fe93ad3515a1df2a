"""Training word2vec and fastText from the command line."""

import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from backbones.static.backbone import StaticBackbone
from backbones.text import Text
from lightprobe.cli import main

TOPICS = [[stem + letter for letter in "abcdefghijklmnopqrst"] for stem in ("x", "y")]


@pytest.fixture(autouse=True)
def text(tmp_path, monkeypatch):
    """Each line keeps to one topic, and has punctuation against its words."""
    monkeypatch.chdir(tmp_path)
    generator = random.Random(0)
    lines = [generator.choices(TOPICS[line % 2], k=12) for line in range(1000)]
    Path("text.txt").write_text("".join(f"({' '.join(words)}).\n" for words in lines))


def pretrain(kind, out, *options):
    buckets = ["--buckets", "500"] if kind == "fasttext" else []
    return main(
        ["pretrain", kind, "--train", "text.txt", "--out", out, "--dim", "8", *buckets, *options]
    )


def encode(name, words):
    [encoded] = StaticBackbone(name).encode([Text.from_words(words)], [0], torch.device("cpu"))
    return encoded


def assert_topics_are_apart(name):
    vectors = encode(name, TOPICS[0] + TOPICS[1]).vectors[0]
    vectors = F.normalize(vectors - vectors.mean(0))
    similarity = vectors @ vectors.T
    assert similarity[:20, :20].mean() > similarity[:20, 20:].mean() + 1


@pytest.mark.parametrize(
    ("kind", "out", "new_word"),
    [
        ("word2vec", "v.bin", "unknown_words"),
        ("word2vec", "v.txt", "unknown_words"),
        ("fasttext", "v.bin", "ngram_words"),
        ("fasttext", "v.vec", "unknown_words"),
    ],
)
def test_vectors_learn_topics_with_punctuation_split(kind, out, new_word):
    assert pretrain(kind, out) == 0
    assert set(StaticBackbone(out).token_table().tokens) == {*TOPICS[0], *TOPICS[1], *"()."}
    assert_topics_are_apart(out)
    assert encode(out, ["xab"]).counts == {new_word: 1}


def test_the_end_of_a_very_long_line_is_trained():
    filler = " ".join(f"w{index % 2000}" for index in range(12_000))
    lines = Path("text.txt").read_text().splitlines()
    Path("text.txt").write_text(" ".join([filler, *lines[::2], *lines[1::2]]))
    assert pretrain("word2vec", "v.bin") == 0
    assert_topics_are_apart("v.bin")


@pytest.mark.parametrize("kind", ["word2vec", "fasttext"])
def test_the_seed_decides_the_vectors(kind):
    for out, seed in {"a.bin": "1", "b.bin": "1", "c.bin": "2"}.items():
        assert pretrain(kind, out, "--seed", seed, "--epochs", "1") == 0
    assert Path("a.bin").read_bytes() == Path("b.bin").read_bytes() != Path("c.bin").read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("text.txt", "already exists"),
        ("v.model", "must end in .bin"),
        ("v.bin --min-count 9999", "reaches --min-count"),
        ("v.bin --window 0", "--window is 0"),
        ("v.bin --buckets 5 --layers 2", "takes no --buckets, --layers"),
    ],
)
def test_mistakes_exit_with_status_2(capsys, arguments, message):
    before = Path("text.txt").read_bytes()
    assert pretrain("word2vec", *arguments.split()) == 2
    assert message in " ".join(capsys.readouterr().err.split())
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == {"text.txt": before}
