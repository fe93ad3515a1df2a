"""Splitting plain text into words."""

import pytest

from backbones.corpus import Corpus, split_words
from lightprobe_core.errors import UserError


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('"Well, (yes)!"', '" Well , ( yes ) ! "'),
        ("I can't; it's Ann’s.", "I ca n't ; it 's Ann ’s ."),
        ("Mr. Li left the U.S. at 9:30...", "Mr. Li left the U.S. at 9:30 ..."),
        ("$1,000.50 -- well-known", "$ 1,000.50 -- well - known"),
        ("1 @,@ 000 well @-@ known <unk> don 't", "1,000 well - known <unk> do n't"),
        ("cafe\u0301, हिन्दी।", "cafe\u0301 , हिन्दी ।"),
        ("猫が好き。犬も", "猫が好き 。 犬も"),
        ("nice😀 𠮷田", "nice 😀 𠮷田"),
        (" \t", ""),
    ],
)
def test_split_words(line, words):
    assert split_words(line) == words.split()


def test_a_corpus_skips_blank_lines_and_can_be_read_twice(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("a, b\n \nc.\n")
    corpus = Corpus(path)
    assert list(corpus) == list(corpus) == [["a", ",", "b"], ["c", "."]]
    assert list(Corpus(path, tokenized=True)) == [["a,", "b"], ["c."]]


def test_another_encoding_must_be_named(tmp_path):
    path = tmp_path / "text.txt"
    path.write_bytes("café".encode("cp1252"))
    with pytest.raises(UserError, match="--encoding"):
        list(Corpus(path))
    assert list(Corpus(path, "cp1252")) == [["café"]]
