import re
import shutil
from collections import Counter
from pathlib import Path

import pytest
from synthetic import CPU, SAMPLE, conllu

from backbones import HuggingFaceBackbone, Text
from lightprobe.cli import main


@pytest.fixture
def check(quick, capsys, tiny_models):
    def run(overrides):
        arguments = (
            f"check --config pos_distilgpt2 data.name=sample backbone.name={tiny_models['bert']}"
        )
        status = main([*arguments.split(), *overrides.split()])
        return status, *capsys.readouterr()

    return run


def test_words_subwords_and_labels_line_up_and_nothing_is_extracted(check, cache):
    first = [("the", "DET", 2), ("unbelievable", "ADJ", 0), ("\u200b", "X", 2), ("cat", "adj", 2)]
    Path("own.conllu").write_text(conllu(first, [("a", "X", 0)] * 600), encoding="utf-8")
    status, out, _ = check("data.train=own.conllu data.dev=own.conllu data.test=own.conllu")
    words, subwords, labels = out.splitlines()[2:5]
    assert status == 0
    assert words.index("\\u200b") == subwords.index("[UNK]") == labels.index("X")
    assert re.search(r"test +2 +604 +600 +[\d.]+ +0.0% +1 +100.0%", out)
    for said in ("X 601 (99.5%)", "100% of test also", "only 2 texts", "stand in words 1"):
        assert said in out
    assert "GB of disk" in out
    assert not list(cache.rglob("layer-*"))
    assert not Path("runs").exists()


def test_a_folder_without_weights_serves_only_a_random_model(check, tiny_models):
    shutil.copytree(tiny_models["bert"], "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    status, _, error = check("backbone.name=bare")
    assert status == 2
    assert "found no weights for bare" in error
    assert check("backbone.name=bare backbone.init=random")[0] == 0


def test_all_problems_come_in_one_go(check):
    Path("a.conllu").write_text("1 a\n\n" + conllu([("a", "X", 0)]) + "2\tb\n")
    status, _, err = check("data.train=a.conllu data.test=absent backbone.layer=40")
    causes = ["a.conllu, line 1", "a.conllu, line 5", "Cannot read absent", "40 is out of range"]
    assert status == 2
    assert [cause in line for cause, line in zip(causes, err.splitlines(), strict=True)] == [
        True
    ] * 4
    assert len(check("sed=1 trainer.l=2")[2].splitlines()) == 2
    Path("b.conllu").write_text(conllu([("a", "X", 9)], [("b", "X", "_")]))
    overrides = f"task=distance data.train={SAMPLE}/dev.conllu data.test=b.conllu"
    assert check(overrides)[2].count("HEAD is") == 2


@pytest.mark.parametrize(
    ("overrides", "shown"),
    [
        ("task=depth", "→"),
        ("task=length data.name=null", "length 2"),
        ("task=character data.name=null data.level=word data.words=words.txt", "w1"),
        ("task=length_prompt data.name=null data.words=words.txt", "length 3"),
        ("task=label data.name=null data.train=t.csv", "odd"),
    ],
)
def test_every_kind_of_task_is_shown(check, overrides, shown):
    Path("words.txt").write_text("".join(f"w{n}\n" for n in range(40)))
    rows = [f"it is {n},{'odd' if n % 2 else 'even'},{n}\n" for n in range(40)]
    Path("t.csv").write_text("text,label,span\n" + "".join(rows))
    status, out, err = check(overrides)
    assert (status, err, shown in out) == (0, "", True)


def test_its_counts_are_those_of_extraction(tiny_models):
    texts = [Text.from_words(["a", "\u200b", "猫"]), Text.from_words(["cat"] * 700)]
    backbone = HuggingFaceBackbone(tiny_models["bert"])
    extracted = sum((part.counts for part in backbone.encode(texts, [0], CPU)), Counter())
    assert backbone.pieces(texts).counts == extracted
    assert extracted["windowed_texts"] == extracted["stand_in_words"] == 1


def test_it_refuses_and_warns_where_training_would(check, tiny_models):
    Path("words.txt").write_text("".join(f"{w}{n}x\n" for n in range(10, 60) for w in "wW"))
    overrides = "data.name=null data.words=words.txt"
    assert "do not give both" in check(f"task=substring data.level=word {overrides}")[2]
    assert (
        "no head"
        in check(f"task=length_prompt backbone.name={tiny_models['canine']} {overrides}")[2]
    )
    overrides += " task=length data.level=word"
    assert "also occurs in train" in check(f"{overrides} protocol=paper")[1]
    assert "also occurs in train" not in check(overrides)[1]
