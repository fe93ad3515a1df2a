import csv
import io
import json

import pytest
import torch

from backbones import UserError
from datamodules import load_table
from datamodules.tables.locating import Locator
from datamodules.tables.related import group_numbers
from datamodules.tables.rows import Row

ROWS = [
    ("null", "NA"),
    ('She said "no"; I, too', "None"),
    ("007", "007"),
    ('"', "nan"),
    ("=1+1", "é"),
]


def spreadsheet(delimiter, header=("text", "label"), rows=ROWS):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter).writerows([header, *rows])
    return out.getvalue()


def read(tmp_path, content, **options):
    path = tmp_path / "table"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_table(path, path, path, sound=False, **options)


@pytest.mark.parametrize(
    "content",
    [
        spreadsheet(","),
        "\ufeff" + spreadsheet(";", ("Text", " Label ")),
        spreadsheet("\t").replace("\r\n", "\r"),
        "My data, 2024;;\n\n" + spreadsheet(";") + ";\n\n",
        "sep=,\n" + spreadsheet(",", ("id", "label", "text", ""), [(1, b, a, "") for a, b in ROWS]),
        "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in ROWS),
        "\n" + "\n".join(json.dumps({"Label": label, "text": text}) for text, label in ROWS),
        spreadsheet(",", rows=ROWS[:2]) + spreadsheet(",", ("\ufeffText", "label"), ROWS[2:]),
    ],
    ids=["commas", "semicolons", "tabs", "title", "more columns", "unquoted", "json", "joined"],
)
def test_a_table_as_people_save_it_reads_like_the_clean_one(tmp_path, content):
    assert [(row.text, row.label) for row in read(tmp_path, content).splits["train"]] == ROWS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("text,label,Label\na,b,c\n", "more than one column is named 'label'"),
        ("sentence,class\na,b\n", "'sentence,class'.*data.text_column"),
        ("text,label\nyes, sir,polite\n", "line 2: 3 fields under a header of 2"),
        ('text,label\nfine,a\n"open,a\nnext,b\n', "line 3: a double quote is not closed"),
        ('text,label\n",a\nnext,b\n",a\n', "line 2: a double quote is not closed"),
        ("text,label\n", "no rows"),
        ("text,label\na,b\nlabel,text\nb,c\n", "line 3: a second header .* another order"),
        ("text,label\né,a\n".encode("cp1252"), "data.encoding"),
        ('{"text": "a", "label": ["b"]}', "line 1: 'label' must be one"),
        ('{"text": "a", "label": 1}\n[1]', "line 2: expected one JSON object"),
        ("text,label\na,0.5\nb,1.5\nc,high\n", "line 4: the label 'high' is not a number"),
        ("text;label\na;0.5\nb;2\nc;1,250.5\n", "line 4: .* no unit or thousands separator"),
        ("text;label\na;1,250\nb;3\n", "thousands or decimals"),
        ("text,label,span\nto be or to,a,to\n", "line 2: the span 'to' occurs 2 times"),
        ("text,label,start,end\nshort,a,2,9\n", "line 2: start '2' and end '9'"),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_cause(tmp_path, content, cause):
    with pytest.raises(UserError, match=cause):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("labels", "label_type", "wanted"),
    [
        (["0", "1"], "auto", ["0", "1"]),
        (["0", "-1"], "numbers", [0.0, -1.0]),
        (["0,5", "1e2"], "auto", [0.5, 100.0]),
        (["0.5", "2"], "classes", ["0.5", "2"]),
        (list(map(str, range(30))), "auto", list(map(float, range(30)))),
    ],
)
def test_labels_are_classes_or_quantities(tmp_path, labels, label_type, wanted):
    table = read(
        tmp_path, spreadsheet(";", rows=[("a", label) for label in labels]), label_type=label_type
    )
    assert [row.label for row in table.splits["train"]] == wanted


def test_a_span_is_found_by_its_text_or_its_place_and_empty_fields_are_counted(tmp_path):
    content = "text,label,span,start,end\nthis is it,a,is,,\n猫が好き,a,好,,\n"
    content += "to be to,b,to,6,8\nall,b\nx,\n"
    table = read(tmp_path, content)
    assert [row.span for row in table.splits["train"]] == [(5, 7), (2, 3), (6, 8), (0, 3)]
    assert table.counts == {"rows_without_label": 3}


def test_rows_about_one_text_stay_in_one_split(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text(spreadsheet(",", rows=[(f"text {n % 40}", "ab"[n % 2]) for n in range(120)]))
    texts = [{row.text for row in rows} for rows in load_table(path).splits.values()]
    assert ([len(part) for part in texts], len(set.union(*texts))) == ([32, 4, 4], 40)


def test_a_span_pools_exactly_its_own_words():
    sentence = "Cats don't purr."
    rows = [Row(sentence, span, "a", "") for span in ((0, 16), (5, 10), (0, 3))]
    located = Locator().locate(rows)
    assert [text.words for text in located.texts] == [
        ("Cats", "do", "n't", "purr", "."),
        ("Cat", "s", "do", "n't", "purr", "."),
    ]
    assert group_numbers(rows).tolist() == [0, 0, 0]  # So the bootstrap draws them together.
    vectors = torch.arange(11.0)[:, None]
    pooled = [located.pool(vectors, how).flatten().tolist() for how in ("mean", "first", "last")]
    assert pooled == [[2, 1.5, 5], [0, 1, 5], [4, 2, 5]]


def three_splits(path, text):
    path.write_text(text, encoding="utf-8")
    return load_table(path, path, path, sound=False)


@pytest.mark.parametrize("slip", ["Pos", "pos.", "ｐｏｓ"])
def test_labels_that_look_alike_stay_apart_and_are_pointed_out(tmp_path, slip):
    assert three_splits(tmp_path / "t.csv", "text,label\na,pos\nb,neg\nc,pos\n").notes == []
    table = three_splits(tmp_path / "t.csv", f"text,label\na,pos\nb,neg\nc,{slip}\n")
    assert [row.label for row in table.splits["train"]] == ["pos", "neg", slip]
    assert f"line 4: the label {slip!r} is a different class from 'pos'" in table.notes[0]


def test_a_spreadsheets_total_is_not_taken_for_an_example(tmp_path):
    rows = "text,label\na,1.5\nb,2.25\n"
    assert len(three_splits(tmp_path / "t.csv", rows + "total eclipse,4\n").splits["train"]) == 3
    with pytest.raises(UserError, match="line 4: this row is the total"):
        three_splits(tmp_path / "t.csv", rows + "Grand Total,3.75\n")
    with pytest.raises(UserError, match="line 5: this row is the total"):
        three_splits(tmp_path / "t.csv", "text,label\na,1\nb,0\nc,1\nTotal,2\n")


def test_the_span_may_be_in_a_column_of_any_name_which_must_then_exist(tmp_path):
    (path := tmp_path / "t.csv").write_text("text,Noun,label\nthe cats sleep,cats,plural\n")
    assert (
        load_table(path, path, path, sound=False, span_column="noun").splits["test"][0].marked
        == "cats"
    )
    with pytest.raises(UserError, match="'verb'"):
        load_table(path, path, path, sound=False, span_column="verb")
