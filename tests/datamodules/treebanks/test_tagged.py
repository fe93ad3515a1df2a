import json

import pandas as pd
import pytest

from backbones import UserError
from datamodules import load_tagged
from datamodules.treebanks.annotations import marks_spans, spans_of
from datamodules.treebanks.tagged import read_untagged

WORDS = [["[", "New", "York", '"'], ["#", "null", "#win"], ["#tag", "007"]]
TAGS = [["O", "B-LOC", "I-LOC", "O"], ["O", "O", "B-X"], ["O", "O"]]
FRAME = pd.DataFrame({"text": WORDS, "label": TAGS})


def lines(form, top="", before="", gap="\n"):
    sentences = (
        before
        + "".join(
            form.format(*word, n=n) + "\n" for n, word in enumerate(zip(*pair, strict=True), 1)
        )
        for pair in zip(WORDS, TAGS, strict=True)
    )
    content = top + gap.join(sentences)
    return lambda path: path.write_text(content)


SAVED = {
    "wnut.conll": lines("{}\t{}", gap="\t\n"),
    "spaces.txt": lines("{}  {} ", gap="\n\n"),
    "windows.tsv": lines("{}\t{}\r", top="\ufeffWord\tTag\r\n"),
    "quoted.tsv": lambda path: path.write_text(
        "\n".join(
            pd.DataFrame([*pair]).T.to_csv(sep="\t", quoting=1, header=False, index=False)
            for pair in zip(WORDS, TAGS, strict=True)
        )
    ),
    "eng.train": lines("{} NN B-NP {}", top="-DOCSTART- -X- -X- O\n\n"),
    "ewt.iob2": lines("{n}\t{}\t{}\t-\tann", before="# sent_id = a\tb\n# A remark\n"),
    "t.jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "t.json": lambda path: FRAME.to_json(path, orient="records", indent=1),
    "t.parquet": FRAME.to_parquet,
    "t.csv": FRAME.to_csv,
    "t.tsv": lambda path: FRAME.to_csv(path, sep="\t"),
    "spaced.csv": FRAME.map(" ".join).to_csv,
}


def read(source, **options):
    sentences = load_tagged(source, source, source, **options).splits["train"]
    return [list(sentence.words) for sentence in sentences], [
        list(sentence.tags) for sentence in sentences
    ]


@pytest.mark.parametrize("name", SAVED)
def test_each_layout_gives_the_same_words_and_tags(tmp_path, name):
    SAVED[name](tmp_path / name)
    assert read(tmp_path / name) == read(FRAME) == (WORDS, TAGS)
    assert [list(sentence.words) for sentence in read_untagged(tmp_path / name)] == WORDS


def test_a_column_is_chosen_by_position_and_a_guess_is_stated(tmp_path):
    SAVED["eng.train"](path := tmp_path / "eng.train")
    assert read(path, label_column=3)[1][2] == ["B-NP", "B-NP"]
    assert "the tags in column 4" in load_tagged(path, path, path).notes[0]


@pytest.mark.slow
def test_a_datasets_numbers_become_its_names(tmp_path):
    from datasets import ClassLabel, Dataset, List

    names = ["O", "B-LOC", "I-LOC", "B-X"]
    numbers = [[*map(names.index, tags)] for tags in TAGS]
    plain = Dataset.from_dict({"tokens": WORDS, "ner_tags": numbers})
    named = plain.cast_column("ner_tags", List(ClassLabel(names=names)))
    named.to_parquet(tmp_path / "t.parquet")
    options = {"text_column": "tokens", "label_column": "ner_tags"}
    assert read(named, **options) == read(tmp_path / "t.parquet", **options) == (WORDS, TAGS)
    assert "no span_f1" in load_tagged(plain, plain, plain, **options).notes[0]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t", "a\tO\nb\nc\tO\n", "line 2: 1 columns, where other lines have 2"),
        ("t", "a\tO\n\n#tag\nc\tO\n", "line 3: 1 columns"),
        ("t", "a\tO\n\tO\nc\tO\n", "line 2: a word must have"),
        ("t", "a\nb\n", "line 1: the word and its tag must be in two columns"),
        ("t", "a\tO\n" * 20_001, "at most 20,000 words"),
        ("t", "B-X\tAnna\nO\tran\n", "column 1 looks like tags"),
        ("t", "\n", "holds no sentences"),
        ("t.csv", "text,label\na,O\nb,O\n", "Every sentence .* has one word"),
        ("t.csv", "text,label\na b,O\n", "line 2: 1 tags for 2 words.* task=label"),
        ("t.jsonl", json.dumps({"text": ["a", ["b"]], "label": ["O", "O"]}), "one text or number"),
        ("t.conllu", "1\ta\n", "is a treebank"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_names_its_line(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=cause):
        read(tmp_path / name)


def test_new_words_need_no_tags_and_plain_sentences_are_told_apart(tmp_path):
    lines("{}")(path := tmp_path / "new.txt")
    assert [list(sentence.words) for sentence in read_untagged(path)] == WORDS
    path.write_text("Cats purr.\nDogs bark.\n")
    assert read_untagged(path) is None


def test_wnut_has_its_published_sizes(real_data):
    names = ("wnut17train.conll.gz", "emerging.dev.conll.gz", "emerging.test.annotated.gz")
    splits = load_tagged(*(real_data / "ner" / name for name in names)).splits.values()
    assert [len(part) for part in splits] == [3394, 1009, 1287]
    assert [sum(len(sentence.words) for sentence in part) for part in splits] == [
        62_730,
        15_733,
        23_394,
    ]
    assert [sum(len(spans_of(sentence.tags)) for sentence in part) for part in splits] == [
        1975,
        836,
        1079,
    ]


def test_only_tags_of_a_scheme_mark_spans(tmp_path):
    schemes = ["O B-X I-X", "O I-X", "B I O", "O S-X E-X", "S O", "S M L", "O B-X NOUN", "O"]
    assert [marks_spans(tags.split()) for tags in schemes] == [True] * 4 + [False] * 4
    bilou = ["U-X", "B-X", "I-X", "L-X", "I-X"]
    assert spans_of(bilou) == {(0, 1, "X"), (1, 4, "X"), (4, 5, "X")}
    (path := tmp_path / "t").write_text("a\tB-X\nb\t0\n")
    assert "line 2: '0' is not a BIO tag, so there is no" in load_tagged(*[path] * 3).notes[0]
