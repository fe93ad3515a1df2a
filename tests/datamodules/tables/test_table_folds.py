from collections import Counter

import numpy as np
import pytest
import torch

from backbones import Backbone, UserError
from backbones.base import Encoded
from datamodules import TableDataModule, load_table
from datamodules.splitting import SPLITS
from datamodules.tables.datamodule import table_folds

PAIRS = [(str(n), "rare" if n == 0 else "ab"[n % 2], n // 2) for n in range(60)]


class Numbers(Backbone):
    """Each word is a number, which is its vector."""

    name, widths, fingerprint = "numbers", (1,), "numbers"

    def __init__(self):
        self.read = []

    def encode(self, texts, layers, device):
        self.read.append(list(texts))
        vectors = torch.tensor([[float(word)] for text in texts for word in text.words])
        yield Encoded(range(len(texts)), dict.fromkeys(layers, vectors), Counter())


def test_every_row_is_tested_once_in_whole_groups_and_read_once(save, cache):
    path = save("text,label,g", [*PAIRS, ("", "a", 0)])
    other = save("text,label", [("99", "b")], "other.csv")
    transfer = [str(other), str(path)]
    table = load_table(path, group_column="g", folds=5, transfer=transfer)
    model, tested, counts = Numbers(), [], Counter()
    for number, data in enumerate(table_folds(table, model, standardise=False, accelerator="cpu")):
        data.setup()
        assert data.classes == ["a", "b", "rare"]
        assert len(data.splits) == (4 if number == 0 else 3)
        groups = [{row.group for row in data.table.splits[split]} for split in SPLITS]
        assert ([len(part) for part in groups], len(set.union(*groups))) == ([22, 2, 6], 30)
        for split, examples in data.splits.items():
            vectors = examples.vectors.gather(examples.rows).flatten().tolist()
            assert vectors == list(map(float, data.forms(split)))
            assert [data.classes[label] for label in examples.labels[0]] == data.names[split]
        assert data.splits["test"].groups.tolist() == np.arange(6).repeat(2).tolist()
        assert data.table.self_transfers == [f"transfer:{path}"]
        tested += zip(data.forms("test"), data.names["test"], strict=True)
        counts += data.counts
    assert sorted(tested) == sorted(row[:2] for row in PAIRS)
    assert model.read == [list(texts) for texts in data.texts().values()]
    assert [len(texts) for texts in model.read] == [60, 1]
    assert len(list((cache / "vectors").iterdir())) == 2
    wanted = {"test_examples": 60, "table_words": 60, "rows_without_text": 1}
    assert counts.items() >= (wanted | {"test_unseen_labels": 1}).items()


def test_folds_are_stratified_and_follow_the_seed(save):
    path = save("text,label", [(n, "ab"[n < 10]) for n in range(100)])
    table = load_table(path, folds=5)
    for fold in [table, *table.later_folds()]:
        rare = [sum(row.label == "b" for row in fold.splits[split]) for split in SPLITS]
        assert (rare, len(fold.splits["test"])) == ([7, 1, 2], 20)
    assert table.splits == load_table(path, folds=5).splits
    assert table.splits != load_table(path, folds=5, seed=1).splits


def test_a_limit_cuts_the_table_before_it_is_folded(save):
    table = load_table(save("text,label,g", PAIRS), folds=4, limit=20, sound=False)
    tested = [row for fold in [table, *table.later_folds()] for row in fold.splits["test"]]
    assert sorted(int(row.text) for row in tested) == list(range(20))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"folds": 5, "limit": 8}, r"data.folds: .* groups \(4\) for 5 folds"),
        ({"folds": 2, "limit": 6}, r"data.folds: .* groups \(3\) for 2 folds"),
        ({"folds": 1}, "at least 2"),
        ({"folds": 5, "test": "t.csv"}, "cannot go with data.test"),
        ({"folds": 5, "split_column": "g"}, "cannot go with data.split_column"),
    ],
)
def test_folds_that_cannot_be_made_are_refused(save, options, cause):
    with pytest.raises(UserError, match=cause):
        load_table(save("text,label,g", PAIRS), group_column="g", **options)


def test_several_quantities_are_subtasks_and_a_row_that_lacks_one_is_skipped(save):
    path = save("text,x,y", [(1, "0,1", 7), (2, "", 8), (3, 5, "NA"), (4, -2, 9), (5, 1)])
    table = load_table(path, path, path, sound=False, label_column=["y", "X"])
    data = TableDataModule(table, Numbers(), controls=["shuffle"], accelerator="cpu")
    data.setup()
    assert (list(data.subtasks), data.gold("test")) == (["y", "X"], [(7, 0.1), (9, -2)])
    assert data.splits["test"].labels.shape == (4, 2)
    assert (data.splits["test"].labels[:2] == np.float32([[7, 9], [0.1, -2]])).all()
    assert data.counts["rows_without_label"] == 3 * 3
    assert load_table(
        path, path, path, sound=False, label_column=["text"], text_column="x"
    ).subtasks == ("",)


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        (["x", "y"], "line 3: the label 'big' in the column 'y' is not a number"),
        (["x", "z"], "data.label_column: .* no column named 'z'"),
        (["x", "X"], "each of them once"),
        ([], "one or more"),
    ],
)
def test_several_label_columns_must_all_be_there_and_hold_numbers(save, columns, cause):
    with pytest.raises(UserError, match=cause):
        load_table(save("text,x,y", [("a", 1, 2), ("b", 3, "big")]), label_column=columns)


@pytest.mark.parametrize(("rows", "folds"), [(1999, 5), (2000, 0), (4, 4), (3, 3)])
def test_only_a_small_table_is_cross_validated_unasked(save, rows, folds):
    path = save("text,label", [(n, n % 2) for n in range(rows)])
    table = load_table(path, folds=5, folds_if_small=True)
    assert len(table.folds) == folds
    assert sum(len(table.splits[split]) for split in SPLITS) == rows


def test_held_out_rows_of_the_users_own_rule_out_folds(save):
    options = {"folds": 5, "folds_if_small": True, "sound": True}
    path = save("text,label", [(n, n % 2) for n in range(40)])
    other = save("text,label", [(n, n % 2) for n in range(40, 50)], "other.csv")
    rows = [(n, n % 2, "test" if n < 8 else "train") for n in range(40)]
    marked = save("text,label,split", rows, "marked.csv")
    assert not load_table(path, dev=other, **options).folds
    assert not load_table(path, test=other, **options).folds
    assert len(load_table(marked, **options).splits["test"]) == 8
    assert not load_table(marked, **options).folds
    assert len(load_table(marked, split_column="", **options).folds) == 5
    assert len(load_table(path, transfer=[str(other)], **options).folds) == 5
