"""Static vectors: every file format, and what a word outside the table gets."""

import gzip
import struct
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from gensim.models import KeyedVectors
from gensim.models.fasttext import load_facebook_vectors
from gensim.test.utils import datapath

from backbones.static.backbone import StaticBackbone
from backbones.text import Text
from lightprobe.cli import main
from lightprobe_core.errors import UserError

WORDS = ["007", "nan", "café", "#", '"', "us", "US", "</s>"]
VECTORS = np.arange(24, dtype=np.float32).reshape(8, 3) / 4 - 2
ROWS = list(zip(WORDS, VECTORS, strict=True))
GLOVE = "".join(f"{word} {' '.join(map(str, row))}\n" for word, row in ROWS)
WORD2VEC = "8 3\n" + GLOVE
BINARY_ROWS = [f"{word} ".encode() + struct.pack("<3f", *row) for word, row in ROWS]
FILES = {
    "glove": GLOVE.encode(),
    "glove from windows": GLOVE.replace("\n", "\r\n").encode("utf-8-sig"),
    "glove with tabs and blank lines": GLOVE.replace(" ", "\t").replace("\n", "\n\n").encode(),
    "glove with a repeat and no last newline": (GLOVE + "us 9 9 9").encode(),
    "word2vec": WORD2VEC.encode(),
    "word2vec from windows": WORD2VEC.replace("\n", "\r\n").encode("utf-8-sig"),
    "fasttext text": WORD2VEC.replace("\n", " \n").encode(),
    "binary from word2vec": b"8 3\n" + b"\n".join(BINARY_ROWS) + b"\n",
    "binary from gensim": b"8 3\n" + b"".join(BINARY_ROWS),
}


@pytest.fixture
def backbone_of(tmp_path):
    def build(content, zipped=False, **options):
        path = tmp_path / ("vectors.gz" if zipped else "vectors")
        path.write_bytes(gzip.compress(content) if zipped else content)
        return StaticBackbone(str(path), **options)

    return build


def encode(backbone, words):
    """Each word as a text of its own: [words, dim], and the counts."""
    texts = [Text.from_words([word]) for word in words]
    batches = list(backbone.encode(texts, [0], torch.device("cpu")))
    assert [index for batch in batches for index in batch.indices] == list(range(len(words)))
    vectors = torch.cat([batch.vectors[0] for batch in batches])
    assert vectors.dtype == torch.float32
    return vectors.numpy(), sum((batch.counts for batch in batches), Counter())


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_vectors(backbone_of, name, zipped):
    backbone = backbone_of(FILES[name], zipped)
    assert backbone.widths == [3]
    vectors, counts = encode(backbone, WORDS * 40)
    assert np.array_equal(vectors, np.tile(VECTORS, (40, 1)))
    assert not counts
    table = backbone.token_table()
    assert table.tokens == table.surfaces == WORDS[:-1]
    assert np.array_equal(table.vectors, VECTORS[:-1])
    assert table.counts == {"special_tokens": 1}


@pytest.mark.parametrize("key", [". . .", ".\xa0.\xa0.", "at name@example.com", "\x85"])
@pytest.mark.parametrize("layout", ["{row}{rest}", "{rest}{row}", "9 3\n{row}{rest}"])
def test_keys_with_spaces(backbone_of, key, layout):
    backbone = backbone_of(layout.format(row=f"{key} 7 8 9\n", rest=GLOVE).encode())
    assert np.array_equal(encode(backbone, [key, *WORDS])[0], [[7, 8, 9], *VECTORS])


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("name", ["lee_fasttext.bin", "lee_fasttext_new.bin"])
def test_real_fasttext_models_build_new_words_from_ngrams(backbone_of, name, zipped):
    backbone = backbone_of(Path(datapath(name)).read_bytes(), zipped)
    words = ["the", "governmental"]
    vectors, counts = encode(backbone, words)
    assert np.array_equal(vectors, load_facebook_vectors(datapath(name))[words])
    assert backbone.widths == [vectors.shape[1]]
    assert counts == {"ngram_words": 1}


def test_real_glove_vectors(real_data):
    path = real_data / "vectors/glove.6B.50d.top25k.txt.gz"
    table = StaticBackbone(str(path)).token_table()
    assert table.vectors.shape == (25_000, 50)
    assert table.tokens[0] == "the"
    assert table.vectors[0, :2].tolist() == pytest.approx([0.418, 0.24968])


def test_words_outside_the_table(backbone_of):
    vectors, counts = encode(backbone_of(FILES["glove"]), ["US", "Us", "zebra", "\u200b"])
    assert np.array_equal(vectors[:2], VECTORS[[6, 5]])
    assert np.array_equal(vectors[2], vectors[3])
    assert vectors[2].all()
    assert counts == {"lowercased_words": 1, "unknown_words": 2}
    vectors, _ = encode(backbone_of(FILES["glove"], lowercase=True), ["US"])
    assert np.array_equal(vectors, VECTORS[[5]])


@pytest.mark.parametrize("name", ["euclidean_vectors.bin", "lee_fasttext_new.bin"])
def test_random_twins_are_seeded(name):
    words = ["the", "to", "governmental"][: 3 if "fasttext" in name else 2]
    real = encode(StaticBackbone(datapath(name)), words)[0]
    twin, again, other = (
        encode(StaticBackbone(datapath(name), "random", seed), words)[0] for seed in (1, 1, 2)
    )
    assert np.array_equal(twin, again)
    assert (twin != other).all()
    assert (twin != real).all()
    with pytest.raises(UserError, match="nothing above"):
        StaticBackbone(datapath(name), "random_above_embeddings")


def test_the_fingerprint_follows_all_that_changes_the_vectors(backbone_of):
    changes = [{}, {"lowercase": True}, {"encoding": "latin-1"}]
    changes += [{"init": "random", "init_seed": seed} for seed in (0, 1)]
    found = [backbone_of(FILES["glove"], **options).fingerprint for options in changes]
    found.append(backbone_of(FILES["glove"].replace(b"0.5", b"0.6")).fingerprint)
    assert len(set(map(str, found))) == len(found)
    assert backbone_of(FILES["glove"], init_seed=1).fingerprint == found[0]


@pytest.mark.parametrize("name", ["glove", "binary from word2vec"])
def test_another_encoding_must_be_named(backbone_of, name):
    content = FILES[name].replace("é".encode(), "é".encode("cp1252"))
    with pytest.raises(UserError, match=r"backbone\.encoding"):
        encode(backbone_of(content), WORDS)
    assert np.array_equal(encode(backbone_of(content, encoding="cp1252"), WORDS)[0], VECTORS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no vectors"),
        (b"0 3\n", "holds no vectors"),
        (b"a,1,2\n", "line 1: expected a word and numbers"),
        (b"a 1 2\nb 1\n", "line 2: expected a word and 2 numbers"),
        (b"a 1 2\nb 1 2 3\n", "line 2: expected a word and 2 numbers"),
        (b"a 1 2\nb 1 nan\n", "the vector of 'b' is not finite"),
        (b"3 2\na 1 2\n", "has 1 vectors, but its first line says 3"),
        (FILES["binary from word2vec"][:-9], "as word2vec vectors"),
        (Path(datapath("lee_fasttext_new.bin")).read_bytes()[:200], "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("zipped", [False, True])
def test_damaged_files_are_refused(backbone_of, content, message, zipped):
    with pytest.raises(UserError, match=message):
        encode(backbone_of(content, zipped), ["a"])


def test_an_archive_and_a_missing_file_are_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "glove.zip", "w") as archive:
        archive.writestr("glove.txt", GLOVE)
    with pytest.raises(UserError, match="Unpack it"):
        encode(StaticBackbone(str(tmp_path / "glove.zip")), WORDS)
    with pytest.raises(UserError, match="not a file, nor one of glove-wiki"):
        encode(StaticBackbone(str(tmp_path / "absent")), WORDS)


@pytest.mark.parametrize("out", ["safe.bin", "safe.txt"])
def test_a_pickle_is_opened_only_on_request(tmp_path, monkeypatch, out):
    monkeypatch.chdir(tmp_path)
    table = KeyedVectors(3)
    table.add_vectors(WORDS, VECTORS)
    table.save("table.kv")
    with pytest.raises(UserError, match=r"lightprobe convert table\.kv --trust-pickle"):
        encode(StaticBackbone("table.kv"), WORDS)
    assert main(["convert", "table.kv", "--out", out]) == 2
    assert main(["convert", "table.kv", "--trust-pickle", "--out", out]) == 0
    assert np.array_equal(encode(StaticBackbone(out), WORDS)[0], VECTORS)
