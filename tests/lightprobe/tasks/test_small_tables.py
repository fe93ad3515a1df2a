"""What a table's defaults do, from the config to the task."""

import pytest

from lightprobe import load_config
from lightprobe.tasks.base import make_task


@pytest.fixture
def table(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("text,label\n" + "".join(f"{n},{n % 2}\n" for n in range(60)))
    return {"task": "label", "data": {"train": str(path)}, "backbone": {"name": "any"}}


@pytest.mark.parametrize(
    ("overrides", "folds"),
    [
        ([], 5),
        (["data.cross_validate=false"], 0),
        (["protocol=paper"], 0),
        (["protocol=paper", "data.cross_validate=true"], 10),
    ],
)
def test_a_small_table_has_five_folds_except_in_the_papers_protocol(table, overrides, folds):
    task = make_task(load_config(table, overrides))
    assert len(task.table.folds) == folds
    assert task.has_folds == task.pools_folds == bool(folds)


def test_a_word_list_keeps_ten_folds():
    assert load_config({"task": "length", "backbone.name": "any"}).data.folds == 10


@pytest.mark.parametrize("key", ["group_column", "split_column"])
def test_an_empty_column_name_is_not_null(table, tmp_path, key):
    for text, wanted in [("", ""), ("''", ""), ("null", None)]:
        assert getattr(load_config(table, [f"data.{key}={text}"]).data, key) == wanted
    for text, wanted in [("''", ""), ("", None)]:
        path = tmp_path / "own.yaml"
        path.write_text(f"task: label\nbackbone.name: any\ndata:\n  train: t\n  {key}: {text}\n")
        assert getattr(load_config(path).data, key) == wanted
