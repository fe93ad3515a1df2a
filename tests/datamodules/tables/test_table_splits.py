import json
import re
from collections import Counter
from operator import itemgetter
from pathlib import Path

import numpy as np
import pytest

from backbones import UserError
from datamodules import load_table
from datamodules.splitting import SPLITS, fill_missing_splits
from datamodules.tables.related import group_numbers
from datamodules.tables.rows import Row


def texts(table):
    return {split: [row.text for row in rows] for split, rows in table.splits.items()}


def sizes(table):
    return [len(table.splits[split]) for split in SPLITS]


def numbered_rows(*values):
    return [(f"t{n}", "ab"[n % 2], value) for n, value in enumerate(values)]


def stratified(labels, groups=None, seed=0):
    splits = {"train": list(zip(groups or range(len(labels)), labels, strict=True))}
    fill_missing_splits(splits, itemgetter(0), Path("x"), seed, label=itemgetter(1))
    return {split: [label for _, label in splits[split]] for split in SPLITS}


def test_plain_random_splits_are_those_of_the_first_release(save):
    found = texts(load_table(save("text,label,split", numbered_rows(*["train"] * 20)), sound=False))
    ranks = np.random.default_rng(0).permutation(20)
    assert found["dev"] == [f"t{n}" for n in range(20) if ranks[n] < 2]
    assert found["test"] == [f"t{n}" for n in range(20) if 2 <= ranks[n] < 4]


def test_shared_texts_and_groups_chain_but_empty_groups_do_not():
    pairs = zip("abcbdef", ["x", "y", "", "x", "y", "", "a"], strict=True)
    rows = [Row(text, (0, 1), "", "", group) for text, group in pairs]
    assert group_numbers(rows).tolist() == [0, 0, 1, 0, 0, 2, 3]


@pytest.mark.parametrize("sound", [False, True])
def test_a_group_stays_in_one_split_and_a_transfer_file_needs_none(save, sound):
    path = save("text,label,Pair", numbered_rows(*[n // 2 for n in range(100)]))
    other = save("text,label", [("x", "a")], "other.csv")
    table = load_table(path, group_column="pair", sound=sound, transfer=[str(other)])
    assert sizes(table) == [80, 10, 10]
    assert [len({row.group for row in table.splits[split]}) for split in SPLITS] == [40, 5, 5]
    with pytest.raises(UserError, match=r"data.group_column: .*other.csv has no column"):
        load_table(path, test=other, group_column="pair")


def test_a_json_row_may_lack_its_group_and_the_span_may_be_the_group(tmp_path):
    rows = [{"text": "a b", "label": 1, "span": "b"}, {"text": "c", "label": 0}]
    (path := tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    rows = load_table(path, path, path, sound=False, group_column="span").splits["train"]
    assert [(row.marked, row.group) for row in rows] == [("b", "b"), ("c", "")]


def test_given_splits_that_cut_a_group_are_pointed_out(save):
    rows = zip("abcd", "xyxy", "1223", ["train", "train", "test", "dev"], strict=True)
    table = load_table(save("text,label,g,s", rows), group_column="g", split_column="s")
    assert "1 of 3 groups, such as '2' in train and test" in table.notes[-1]


def test_a_split_column_is_read_in_its_usual_spellings(save):
    path = save(
        "text,label,Split", numbered_rows("Training", "VAL", "test set", "valid.", "ｔｒａｉｎ")
    )
    wanted = {"train": ["t0", "t4"], "dev": ["t1", "t3"], "test": ["t2"]}
    assert texts(load_table(path, split_column="split")) == wanted
    assert texts(table := load_table(path)) == wanted
    assert table.notes == ["The column 'Split' gives the splits: 2 train, 2 dev, 1 test."]
    for unused in (load_table(path, sound=False), load_table(path, split_column="")):
        assert "set data.split_column=Split" in unused.notes[0]


@pytest.mark.parametrize(
    ("name", "test", "train"),
    [("is_test", "True", "False"), ("isTrain", 0, 1), ("IN_TEST_SET", "1.0", "0.0")],
)
def test_a_true_or_false_column_is_read_by_its_name_and_dev_is_cut(save, name, test, train):
    path = save(f"text,label,{name}", numbered_rows(*[test] * 3, *[train] * 20))
    table = load_table(path, split_column=name)
    assert (texts(table)["test"], sizes(table)) == (["t0", "t1", "t2"], [18, 2, 3])


@pytest.mark.parametrize(
    ("name", "values", "options", "cause"),
    [
        ("not_test", [1, 0, 0], {}, "line 2: the name 'not_test' does not say which"),
        ("s", ["train", "tset", "", "dev"], {}, "line 3: 'tset' .* 2 of 4"),
        ("s", ["test", "dev"], {}, "line 2: .* nor any other in train"),
        ("s", ["train"], {"split_column": "z"}, "data.split_column: .* no column named 'z'"),
        ("s", ["train"], {"group_column": "Label"}, "group_column and data.label_column"),
        ("s", ["train"] * 5, {"group_column": "s"}, r"too few groups by data.group_column \(1\)"),
    ],
)
def test_a_column_that_gives_no_splits_is_refused(save, name, values, options, cause):
    path = save(f"text,label,{name}", numbered_rows(*values))
    with pytest.raises(UserError, match=cause):
        load_table(path, **{"split_column": name} | options)


def test_a_split_that_is_given_twice_is_refused_only_if_the_column_was_asked_for(save):
    path = save("text,label,split", numbered_rows("train", "train", "test"))
    with pytest.raises(UserError, match=r"line 4: .* data.test gives that split too"):
        load_table(path, test=path, split_column="split")
    other = save("text,label", [("x", "a")], "other.csv")
    assert re.search("not used.* data.test gives that", load_table(path, test=other).notes[0])


@pytest.mark.parametrize("value", ["left", 1, "test", ["a", "b"]])
def test_a_column_named_split_may_hold_something_else(tmp_path, value):
    rows = [
        {"text": f"t{n}", "label": "ab"[n % 2], "split": value, "pair_id": n} for n in range(20)
    ]
    (path := tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    table = load_table(path)
    assert sizes(table) == [16, 2, 2]
    assert "set data.group_column=pair_id" in table.notes[0]
    assert "'split' is not used" in table.notes[1]


@pytest.mark.parametrize("seed", range(5))
def test_a_rare_class_reaches_every_split_that_it_can(seed):
    found = stratified([*"a" * 134, *"b" * 60, *"ccc", *"dd", "e"], seed=seed)
    assert [set(part) for part in found.values()] == [set("abcde"), set("abc"), set("abcd")]
    assert [len(part) for part in found.values()] == [160, 20, 20]


def test_a_long_tail_of_classes_does_not_crowd_out_the_common_one():
    found = stratified(["common"] * 700 + [str(n // 3) for n in range(300)])
    assert [len(part) for part in found.values()] == pytest.approx([800, 100, 100], abs=2)
    assert Counter(found["test"])["common"] == pytest.approx(70, abs=3)


def test_each_quantity_is_stratified_by_quantile():
    values = np.random.default_rng(0).lognormal(size=(1000, 2))
    test = np.array(stratified(list(map(tuple, values)))["test"])
    for whole, part in zip(values.T, test.T, strict=True):
        counts, _ = np.histogram(part, np.quantile(whole, np.linspace(0, 1, 11)))
        assert counts == pytest.approx([10] * 10, abs=2)


def test_no_split_is_empty_however_uneven_the_groups():
    random = np.random.default_rng(0)
    for seed in range(200):
        count = random.integers(3, 25)
        groups = np.arange(count).repeat(random.choice([1, 1, 2, 30], count)).tolist()
        labels = random.integers(random.choice([2, 5, 500]), size=len(groups)).tolist()
        assert all(stratified(labels, groups, seed).values())


def test_the_training_file_as_a_transfer_file_holds_only_the_test_rows(save):
    rows = numbered_rows(*range(30))
    path, copy = save("text,label,n", rows), str(save("text,label,n", rows, "copy.csv"))
    table = load_table(path, transfer=[copy])
    assert table.splits[f"transfer:{copy}"] == table.splits["test"]
    assert "copy.csv is the training file" in table.notes[-1]
    assert len(load_table(path, transfer=[copy], sound=False).splits[f"transfer:{copy}"]) == 30


def test_a_split_column_that_nobody_asked_for_never_stops_a_run(save):
    path = save("text,label,split", numbered_rows(*["train", "test", "unsupervised"] * 10))
    table = load_table(path)
    assert sum(sizes(table)) == 30
    assert re.search("is not used.* line 4: 'unsupervised' in the column", table.notes[0])
