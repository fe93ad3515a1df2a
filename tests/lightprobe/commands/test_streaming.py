"""`predict` holds a few rows at a time, and a row that cannot be read costs only its own line."""

import json

import pandas as pd
import pytest
from chats import chat

import lightprobe
from datamodules.formats.sheets import PIECE_ROWS
from datamodules.tables.columns import Columns
from datamodules.tables.row_reader import read_unlabelled
from datamodules.tables.streaming import stream_rows
from lightprobe.cli import main

COLUMNS = Columns(("text",), ("label",))
WRITERS = {
    "a.csv": lambda frame, path: frame.to_csv(path, index=False),
    "a.tsv.gz": lambda frame, path: frame.to_csv(path, index=False, sep="\t"),
    "a.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "a.json": lambda frame, path: frame.to_json(path, orient="records", indent=1),
    "a.parquet": lambda frame, path: frame.to_parquet(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_stream_has_the_rows_of_the_whole_file(tmp_path, name):
    count = 2 * PIECE_ROWS + 7
    texts = [f'Row {n}, "said"\nthe cat' for n in range(count)]
    WRITERS[name](pd.DataFrame({"id": range(5, count + 5), "text": texts}), path := tmp_path / name)
    streamed = list(stream_rows(path, COLUMNS, "utf-8"))
    assert streamed == read_unlabelled(path)
    assert [dict(row.place) for row in streamed] == [{"row": n, "id": n + 5} for n in range(count)]


@pytest.mark.parametrize("header", ["", "text,label\n"])
def test_columns_by_position_keep_their_lines(tmp_path, header, recwarn):
    (path := tmp_path / "a.csv").write_text(header + "".join(f"a {n},1\n" for n in range(2100)))
    streamed = list(stream_rows(path, Columns(("1",), ("2",)), "utf-8"))
    assert streamed == read_unlabelled(path, text_column=1, label_column=2)


def test_the_first_row_comes_before_the_file_is_read(tmp_path):
    WRITERS["a.tsv.gz"](pd.DataFrame({"id": range(50_000), "text": "a"}), path := tmp_path / "a.gz")
    path.write_bytes(path.read_bytes()[:-100])
    rows = stream_rows(path, COLUMNS, "utf-8")
    assert next(rows).text == "a"
    with pytest.raises(ValueError, match="Cannot read"):
        list(rows)


@pytest.fixture(scope="module")
def folder(chat_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("streaming")
    texts = [f"The {n} {verb}" for n in range(10) for verb in ("sat", "is running")]
    keys = {"backbone.name": chat_model, "backbone.layer": 1, "data.cross_validate": False}
    keys |= {"text_only": False, "controls": [], "wandb.mode": "disabled", "output": folder / "out"}
    keys |= {"data.chat": True, "data.tokens": "user"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LIGHTPROBE_CACHE", str(folder / "cache"))
        table = pd.DataFrame({"text": texts, "label": [0, 1] * 10})
        return lightprobe.run("table", keys, table=table).output


def row(id_, text):
    return json.dumps({"id": id_, "text": text})


FILES = {
    "a.csv": (
        ["id,text", "a,The cat", "b,", "c,one,two", 'd,"open', "e,The dog"],
        ["line 3: this row has no text", "line 4: 3 fields", "line 5: a double quote"],
    ),
    "a.jsonl": (
        [
            row("a", "The cat"),
            row("b", ""),
            '{"id": "c", "te',
            '{"id": "d"}',
            row("f", {"a": 1}),
            row("g", "\ud83d"),
            row("h", chat(system="Only this")),
            row("e", "The dog"),
        ],
        ["no text", "line 3: expected one", "no key 'text'", "line 5", "half of a", "line 7"],
    ),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Nothing is flagged")
@pytest.mark.parametrize("name", FILES)
def test_a_bad_row_gets_its_error_and_the_others_go_on(folder, tmp_path, capsys, name):
    lines, errors = FILES[name]
    (tmp_path / name).write_text("\n".join(lines))
    capsys.readouterr()
    assert main(["predict", str(folder), str(tmp_path / name)]) == 1
    first, *bad, last = printed = [*map(json.loads, capsys.readouterr().out.splitlines())]
    assert [line["row"] for line in printed] == list(range(len(errors) + 2))
    assert (first["id"], bad[0]["id"], last["id"]) == ("a", "b", "e")
    for line, error in zip(bad, errors, strict=True):
        assert error in line["error"]
    odds = lightprobe.load_probe(folder).probabilities(["The cat", "The dog"]).log().diff()[:, 0]
    assert [first["score"], last["score"]] == pytest.approx(odds.tolist(), abs=1e-4)


@pytest.mark.slow
def test_a_late_bad_byte_costs_one_line(folder, tmp_path, capsys):
    (tmp_path / "a.txt").write_bytes(b"The cat\n" + b"\n" * 20_000 + b"caf\xe9\nThe dog\n")
    capsys.readouterr()
    assert main(["predict", str(folder), str(tmp_path / "a.txt")]) == 1
    lines = map(json.loads, capsys.readouterr().out.splitlines())
    assert ["error" in line for line in lines] == [False, True, False]
