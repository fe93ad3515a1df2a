"""Every way to save a table gives the rows of its CSV file."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from backbones import UserError
from datamodules import InMemory, load_table
from datamodules.formats.sheets import MissingColumns
from datamodules.tables.row_reader import read_unlabelled

TEXTS = ['She said "no", twice', "null", "007", "a\\b; c", "é ", '5" tall', *"uvwxyz"]
FRAME = pd.DataFrame({"id": range(12), "text": TEXTS, "label": [0, 1] * 6})
RECORDS = FRAME.to_dict("records")


def rows_of(table):
    return {k: [replace(row, where="") for row in rows] for k, rows in table.splits.items()}


def write_table(delimiter, row_names=True, header=True):
    """R quotes every text, escapes a quote with a backslash, and has no name for the row names."""
    quoted = ['"' + text.replace('"', '\\"') + '"' for text in TEXTS]
    lines = [['"text"', '"label"']] * header
    lines += [[f'"{n + 1}"'] * row_names + [text, str(n % 2)] for n, text in enumerate(quoted)]
    return lambda path: path.write_text("".join(delimiter.join(line) + "\n" for line in lines))


SAVED = {
    "t.parquet": FRAME.to_parquet,
    "unnamed": FRAME.to_parquet,
    "array.json": lambda path: path.write_text(json.dumps(RECORDS)),
    "indented": lambda path: path.write_text(json.dumps(RECORDS, indent=1)),
    "wrapped.json": lambda path: path.write_text(json.dumps({"n": 12, "data": RECORDS}, indent=1)),
    "columns.json": FRAME.to_json,
    "split.json": lambda path: FRAME.to_json(path, orient="split"),
    "r.txt": write_table(" "),
    "r.tsv": write_table("\t"),
    "r.csv": write_table(","),
    "no_row_names.txt": write_table(" ", row_names=False),
    **dict.fromkeys(["t.csv.gz", "t.csv.bz2", "t.csv.xz", "t.csv.zip"], FRAME.to_csv),
}
BY_POSITION = {
    "bare.csv": lambda path: FRAME.to_csv(path, header=False, index=False),
    "bare.tsv": lambda path: FRAME.to_csv(path, header=False, index=False, sep="\t"),
    "semicolons": lambda path: FRAME.to_csv(path, header=False, index=False, sep=";"),
    "header.csv": lambda path: FRAME.to_csv(path, index=False),
    "values.json": lambda path: FRAME.to_json(path, orient="values"),
    "t.parquet": FRAME.to_parquet,
    "r.txt": write_table(" ", header=False),
}


@pytest.fixture
def clean(tmp_path):
    FRAME.to_csv(tmp_path / "clean.csv", index=False)
    rows = rows_of(load_table(tmp_path / "clean.csv"))
    assert sorted(row.text + row.closing_space for part in rows.values() for row in part) == sorted(
        TEXTS
    )
    return rows


@pytest.mark.parametrize("name", SAVED)
def test_each_format_reads_like_the_csv(tmp_path, clean, name):
    SAVED[name](tmp_path / name)
    assert rows_of(load_table(tmp_path / name)) == clean
    assert [row.text + row.closing_space for row in read_unlabelled(tmp_path / name)] == TEXTS


@pytest.mark.parametrize("name", BY_POSITION)
def test_columns_by_position_read_like_the_csv(tmp_path, clean, name, recwarn):
    BY_POSITION[name](path := tmp_path / name)
    assert rows_of(load_table(path, text_column=2, label_column="3")) == clean
    assert len(read_unlabelled(path, text_column=2, label_column=3)) == 12
    assert sum("read as a header" in str(warning.message) for warning in recwarn) == (
        name == "header.csv"
    )


def test_a_name_wins_over_a_position_but_a_rows_numbers_are_no_names(tmp_path):
    (path := tmp_path / "t.csv").write_text("0,1,2\n7,one text,a\n8,another,b\n")
    rows = load_table(path, path, path, sound=False, text_column=1, label_column=2).splits["train"]
    assert [(row.text, row.label) for row in rows] == [("one text", "a"), ("another", "b")]
    path.write_text("3,2,one text\n4,1,another\n")
    rows = load_table(path, path, path, sound=False, text_column=3, label_column=2).splits["train"]
    assert [(row.text, row.label) for row in rows] == [("one text", "2"), ("another", "1")]


def test_a_first_row_that_may_be_a_header_is_pointed_out(save):
    path = save("noun,number", zip("abcd", ["one", "many"] * 2, strict=True))
    table = load_table(path, path, path, sound=False, text_column=1, label_column=2)
    assert "line 1: this is read as a row, though no other row is like it in 'num" in table.notes[0]


def test_without_a_header_the_splits_are_found_by_their_values(save):
    path = save(
        "tr,0,t", [(split, n % 2, f"t{n}") for n, split in enumerate(["tr"] * 3 + ["va", "te"] * 2)]
    )
    options = {"text_column": 3, "label_column": 2}
    for table in (
        load_table(path, **options),
        load_table(path, split_column=1, **options),
    ):
        assert [len(rows) for rows in table.splits.values()] == [4, 2, 2]
    assert "set data.split_column=1" in load_table(path, sound=False, **options).notes[0]
    with pytest.raises(UserError, match="Without a header, give positions"):
        load_table(path)


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("t.feather", FRAME.to_feather, "is an Arrow or Feather file"),
        ("t.csv", FRAME.to_pickle, "is a pickle"),
        ("t.csv", lambda path: FRAME.to_csv(path, compression="gzip"), "compressed with gzip"),
        ("t.xlsx", lambda path: path.write_bytes(b"PK\x03\x04..[Content_Types].xml"), "Office"),
        ("t.parquet", lambda path: path.write_bytes(FRAME.to_parquet()[:-20]), "damaged Parquet"),
        ("t.json", lambda path: path.write_text('[\n{"text": 1},\n{"a"}]'), "line 3: not valid"),
    ],
)
def test_a_format_that_is_not_read_is_named(tmp_path, name, write, cause):
    write(tmp_path / name)
    with pytest.raises(UserError, match=cause):
        load_table(tmp_path / name)


def test_a_frame_reads_like_its_csv_and_its_digest_follows_its_content(clean):
    table = load_table(FRAME)
    assert rows_of(table) == clean
    assert load_table(FRAME.copy()).files == table.files
    assert load_table(FRAME.replace("u", "t")).files != table.files
    assert list(load_table(InMemory(FRAME, "reviews")).files) == ["train/reviews"]
    with pytest.raises(UserError, match="reviews, row 1: 'label' must be one"):
        load_table(InMemory(pd.DataFrame({"text": ["a", "b"], "label": [1, [2]]}), "reviews"))
    with pytest.raises(UserError, match="pandas DataFrame or a Hugging Face Dataset, not a int"):
        load_table(3)


def test_typed_columns_and_their_gaps_read_like_the_csv(tmp_path):
    frame = pd.DataFrame(
        {
            "text": ["one cat", None, "two cats", "a cat"],
            "label": np.array([0.1, 2, np.nan, 3], np.float32),
            "start": [4, 0, 4, None],
            "end": pd.array([7, 1, 8, None], "Int64"),
        }
    )
    frame.to_csv(csv := tmp_path / "t.csv")
    frame.to_parquet(parquet := tmp_path / "t.parquet")
    for source in (csv, parquet, frame):
        table = load_table(source, source, source, sound=False)
        rows = table.splits["test"]
        assert [(row.marked, row.label) for row in rows] == [("cat", 0.1), ("a cat", 3.0)]
        assert table.counts == {"rows_without_text": 3, "rows_without_label": 3}


@pytest.mark.slow
def test_a_dataset_reads_like_its_csv_in_its_own_order(clean):
    from datasets import ClassLabel, Dataset, DatasetDict

    dataset = Dataset.from_list(RECORDS[::-1]).select(range(11, -1, -1))
    assert rows_of(load_table(dataset.with_format("torch"))) == clean
    assert load_table(dataset).files != load_table(dataset.select(range(11))).files
    with pytest.raises(UserError, match=r"has the splits train. Pass one"):
        load_table(DatasetDict(train=dataset))
    many = Dataset.from_dict({"text": [f"t{n}" for n in range(31)], "label": range(-1, 30)})
    many = many.cast_column("label", ClassLabel(30))
    table = load_table(many, many, many, sound=False)
    assert [row.label for row in table.splits["test"]] == [str(n) for n in range(30)]


def test_new_texts_need_no_label_and_none_is_skipped_in_silence(save):
    path = save("text,label", [("a", ""), ("b", "NA"), ("a", "x")])
    assert [row.text for row in read_unlabelled(path)] == ["a", "b", "a"]
    assert read_unlabelled(save("text", [["so, yes"]]))[0].text == "so, yes"
    for header, rows in (("text,id", [("a", 1), ("", 2)]), ("text", [["a"], [""]])):
        with pytest.raises(UserError, match="line 3: this row has no text"):
            read_unlabelled(save(header, rows))
    with pytest.raises(MissingColumns):
        read_unlabelled(save("A plain sentence.", []))


@pytest.mark.parametrize("minimal_pair", [None, ["good", "bad"]])
@pytest.mark.parametrize("parses", [False, True])
def test_a_new_text_is_a_chat_only_if_chats_are_parsed(save, minimal_pair, parses):
    path = save("text", [['[{"role": "user", "content": "Hi"}]']])
    [row] = read_unlabelled(path, minimal_pair=minimal_pair, parses_chats=parses)
    assert bool(row.chat) == parses


def test_one_mistake_on_every_line_is_one_message_with_a_count(save):
    rows = [(f"text {n}", "a", f"it's {n}") for n in range(50)]
    with pytest.raises(UserError) as error:
        load_table(save("text,label,span", [*rows, ("painter", "a", "paint")]))
    repeated, other = error.value.args
    assert "line 2: the span" in repeated
    assert repeated.endswith("This mistake occurs 50 times.")
    assert "line 52: the span 'paint' occurs only inside another word" in other
