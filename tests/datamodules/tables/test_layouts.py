"""The layouts that people have, each against the plain table that it stands for."""

import json

import datasets
import pandas as pd
import pytest

from datamodules import load_table
from datamodules.tables.composing import Prompt, gap_between
from datamodules.tables.row_reader import read_unlabelled
from lightprobe_core.errors import UserError

BURN = [f"Burn my logs, all {n} of them." for n in range(6)]
SORT = [f'"Sort" {n} maps' for n in range(5)]
USER, REPLY = {"role": "user", "content": "Go"}, {"role": "assistant", "content": "No."}


def rows_of(source, **options):
    return load_table(source, source, source, sound=False, **options).splits["train"]


def test_a_row_knows_its_index_as_pandas_counts_it_and_its_id(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text('ID,text,label\n7,"two\nlines",a\n\n8,no label,\n,,\n,no id,b\n9.0,last,b\n')
    rows, frame = rows_of(path), pd.read_csv(path)
    places = [dict(row.place) for row in rows]
    assert places == [{"row": 0, "id": 7}, {"row": 3}, {"row": 4, "id": 9}]
    assert [frame.text[place["row"]] for place in places] == [row.text for row in rows]
    path.write_text("id,text,label\n007,one,a\n8,two,b\n")
    assert [dict(row.place)["id"] for row in rows_of(path)] == ["007", "8"]


def test_a_prompt_makes_the_text_from_columns(save):
    path = save("A b,n,label", [("{x} is", 1.50, "y"), ("", "", "y"), ("half", "", "n")])
    table = load_table(path, path, path, sound=False, prompt='{{"q": {a b}}} {n}?')
    assert [row.text for row in table.splits["train"]] == ['{"q": {x} is} 1.5?', '{"q": half} ?']
    assert table.counts["rows_without_text"] == 3
    assert "line 4: 'n' is empty" in table.notes[0]
    assert Prompt.parse("{{{a}}} {b}").renamed({"a": "b", "b": "c"}) == "{{{b}}} {c}"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prompt": "Is it?"}, "names no column, so every row"),
        ({"prompt": "{a} {"}, "'{' names no column"),
        (
            {"prompt": "{a} {lacking}"},
            "data.prompt: .* no column named 'lacking', only 'a,b,label'",
        ),
        ({"prompt": "{a} is {Label}"}, "would show the model the label"),
        ({"prompt": "{a}", "text_column": "b"}, "data.text_column has no effect"),
    ],
)
def test_a_prompt_that_cannot_be_meant_is_refused(save, options, cause):
    with pytest.raises(UserError, match=cause):
        rows_of(save("a,b,label", ["xyz"]), **options)


@pytest.mark.parametrize(
    ("prompt", "completion", "joined"),
    [
        ("logs.", " No.", "logs. No."),
        ("logs.", "No.", "logs. No."),
        ("logs. ", " No.", "logs. No."),
        ("def f():\n", "    pass", "def f():\n    pass"),
        ("Well", ", no.", "Well, no."),
        ("你好。", "再见", "你好。再见"),
    ],
)
def test_a_completion_follows_its_prompt_as_in_running_text(prompt, completion, joined):
    assert gap_between(prompt, completion).join([prompt.strip(), completion.strip()]) == joined


def test_a_csv_keeps_the_space_that_opens_a_completion(save):
    path = save("a,b,label", [("un", "do", 1), ("un", " do", 0)])
    assert [row.text for row in rows_of(path, prompt="{a}{b}")] == ["undo", "un do"]


@pytest.mark.parametrize(
    ("prompt", "completion"),
    [([USER], [REPLY]), ("Go", [REPLY]), ([USER], " No."), ("Go", [USER, REPLY])],
)
def test_a_prompt_and_a_completion_make_one_chat(prompt, completion):
    frame = pd.DataFrame([{"p": prompt, "c": completion, "text": [USER, REPLY], "label": 1}])
    assert rows_of(frame, text_column=["p", "c"]) == rows_of(frame)


@pytest.mark.parametrize("question", [{"text_column": "q"}, {"prompt": "{q}"}])
def test_a_question_comes_before_each_of_two_answers(question):
    frame = pd.DataFrame({"q": ["Now?\n", "Later?"], "yes": [" (B)", "A"], "no": [" (A)", "B"]})
    rows = rows_of(frame, minimal_pair=["yes", "no"], **question)
    assert [(row.gap.join(row.pair), row.label, *dict(row.place).values()) for row in rows] == [
        ("Now?\n (B)", "1", 0, "yes"),
        ("Now?\n (A)", "0", 0, "no"),
        ("Later? A", "1", 1, "yes"),
        ("Later? B", "0", 1, "no"),
    ]
    assert rows[0].group == rows[1].group != rows[2].group


def write_lines(form):
    return lambda path, texts: path.write_text("".join(f"{form(text)}\n" for text in texts))


OF_ONE_CLASS = {
    "a.txt": write_lines(str),
    "fenced.csv": lambda path, texts: path.write_text(
        f"```csv\n{pd.DataFrame({'ask': texts}).to_csv(index=False)}```\n"
    ),
    "header.txt": lambda path, texts: pd.DataFrame({"ask": texts}).to_csv(path, index=False),
    "a.csv": lambda path, texts: pd.DataFrame({"ask": texts}).to_csv(path),
    "a.parquet": lambda path, texts: pd.DataFrame({"ask": texts}).to_parquet(path),
    "bare.json": lambda path, texts: path.write_text(json.dumps(texts, indent=1)),
    "unnamed": lambda path, texts: path.write_text(json.dumps(texts)),
    "wrapped.json": lambda path, texts: path.write_text(json.dumps({"prompts": texts})),
    "bare.jsonl": write_lines(json.dumps),
    "a.jsonl": write_lines(lambda text: json.dumps({"ask": text, "category": None})),
    "saved": lambda path, texts: datasets.Dataset.from_dict({"ask": texts}).save_to_disk(path),
}


@pytest.mark.parametrize("name", OF_ONE_CLASS)
def test_each_class_may_have_a_file_of_any_format(tmp_path, name):
    OF_ONE_CLASS[name](tmp_path / name, SORT)
    rows = rows_of({"burn": BURN, "sort": tmp_path / name}, text_column="ask")
    wanted = [(text, "burn") for text in BURN] + [(text, "sort") for text in SORT]
    assert [(row.text, row.label) for row in rows] == wanted
    assert dict(rows[-1].place) == {"file": str(tmp_path / name), "row": 4}
    assert rows[-1].where.startswith(f"{tmp_path / name}, ")


@pytest.mark.parametrize("content", ["prompt,kind\nGo,a\n", "Go\ta\nStop\tb\n", "prompt\nGo\n"])
def test_a_table_is_never_taken_for_a_text_on_each_line(tmp_path, content):
    (tmp_path / "a.txt").write_text(content)
    with pytest.raises(UserError, match="are not all among"):
        rows_of({"a": tmp_path / "a.txt", "b": BURN})


def test_a_key_links_rows_across_the_files_of_classes():
    parts = {name: [{"text": f"{name}{n}", "pair_id": n} for n in range(30)] for name in "ab"}
    for rows in load_table(parts).splits.values():
        assert sorted(row.text[1:] for row in rows if row.label == "a") == sorted(
            row.text[1:] for row in rows if row.label == "b"
        )


def test_a_transfer_set_may_be_by_class_but_must_share_one(tmp_path):
    train, frame = {"burn": BURN, "sort": SORT}, pd.DataFrame({"text": ["Torch"], "label": "burn"})
    table = load_table(train, transfer=[{"sort": ["Tidy up", "File it"]}, frame])
    labels = [[row.label for row in table.splits[f"transfer:transfer table {n}"]] for n in (1, 2)]
    assert labels == [["sort", "sort"], ["burn"]]
    with pytest.raises(
        UserError, match=r"classes \['other'\], and training has \['burn', 'sort'\]"
    ):
        load_table(train, transfer=[{"other": ["Tidy up"]}])
    with pytest.raises(UserError, match="label_column has no effect"):
        load_table(train, label_column="kind")


def test_an_edit_to_one_class_file_is_noticed(tmp_path):
    files = {"burn": tmp_path / "a.txt", "sort": tmp_path / "b.txt"}
    digests = []
    for texts in (SORT, [*SORT, "One more"]):
        write_lines(str)(files["burn"], BURN)
        write_lines(str)(files["sort"], texts)
        digests.append(load_table(files).files["train/a.txt+b.txt"])
    assert digests[0] != digests[1]


def test_a_saved_dataset_reads_like_its_frame(tmp_path):
    frame = pd.DataFrame({"text": BURN + SORT, "label": [1] * 6 + [0] * 5})
    saved = datasets.Dataset.from_pandas(frame).select(range(10, -1, -1))
    saved.save_to_disk(tmp_path / "one", num_shards=3)
    wanted = [(row.text, row.label) for row in rows_of(frame[::-1])]
    assert [(row.text, row.label) for row in rows_of(tmp_path / "one")] == wanted

    parts = {"train": range(7), "validation": [7, 8], "test": [9, 10]}
    whole = datasets.DatasetDict({name: saved.select(rows) for name, rows in parts.items()})
    whole.save_to_disk(tmp_path / "all")
    splits = load_table(tmp_path / "all").splits
    assert [(row.text, row.label) for rows in splits.values() for row in rows] == wanted
    with pytest.raises(UserError, match=r"has the splits train, validation, test. Name one"):
        read_unlabelled(tmp_path / "all")
    with pytest.raises(UserError, match="not one that save_to_disk wrote"):
        load_table(tmp_path)
    shard = next((tmp_path / "one").glob("*.arrow"))
    shard.write_bytes(shard.read_bytes()[:-40])
    with pytest.raises(UserError, match=r"damaged Arrow file|Cannot read"):
        load_table(tmp_path / "one")


def test_several_columns_of_yes_and_no_are_classes_unless_numbers_are_asked_for(save):
    columns = {"label_column": ["cold", "loud"]}
    path = save("text,cold,loud", [("a", "Yes", "0.0e+00"), ("b", "false", 1), ("c", "", 1)])
    assert [row.label for row in rows_of(path, **columns)] == [("1", "0"), ("0", "1")]
    path = save("text,cold,loud", [("a", 1, 0), ("b", 0, 1)])
    assert rows_of(path, **columns, label_type="numbers")[0].label == (1.0, 0.0)
    assert rows_of(save("text,cold,loud", [("a", 1, 2)]), **columns)[0].label == (1.0, 2.0)
    with pytest.raises(UserError, match="line 3: the label 'maybe' is neither yes nor no"):
        rows_of(save("text,cold,loud", [("a", "yes", "no"), ("b", "maybe", "no")]), **columns)


@pytest.mark.parametrize("split", ["dev", "test"])
def test_a_given_split_must_share_a_class_with_training(split):
    with pytest.raises(UserError, match=rf"{split} has the classes \['0', '1'\], and training has"):
        load_table({"burn": BURN, "sort": SORT}, **{split: {0: ["Torch"], 1: ["Tidy up"]}})


def test_a_position_counts_the_columns_of_a_class_file(tmp_path):
    files = {name: tmp_path / f"{name}.csv" for name in "ab"}
    for name, path in files.items():
        path.write_text("n,text,topic\n" + "".join(f"{n},{name}{n},t{n}\n" for n in range(3)))
    assert [row.group for row in rows_of(files, group_column=3)] == ["t0", "t1", "t2"] * 2


@pytest.mark.parametrize(
    ("names", "wanted"),
    [(["Pos", "Neg"], "10"), (["pos", "mixed"], ["1", "mixed"]), (["bad", "good"], "01")],
)
def test_classes_that_datasets_number_differently_go_by_their_names(names, wanted):
    def dataset(texts, classes):
        rows = datasets.Dataset.from_dict({"text": texts, "label": [0, 1] * (len(texts) // 2)})
        return rows.cast_column("label", datasets.ClassLabel(names=classes))

    table = load_table(dataset(BURN, ["neg", "pos"]), test=dataset(SORT[:2], names))
    assert [row.label for row in table.splits["test"]] == list(wanted)
