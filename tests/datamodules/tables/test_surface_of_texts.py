import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from datamodules import load_table
from datamodules.tables import neighbours
from datamodules.tables import text_features as features_module
from datamodules.tables.neighbours import near_duplicates
from datamodules.tables.rows import Row
from datamodules.tables.text_features import text_features


def rows(*texts):
    return [Row(text, (0, len(text)), "", "") for text in texts]


def nearest(train, test):
    found = text_features({"train": train, "test": test})
    return (found["test"] @ found["train"].T).toarray().argmax(1).tolist()


def test_features_come_from_the_training_rows_alone():
    train = rows("a cat", "a dog")
    alone, joined = (
        text_features({"train": train}),
        text_features({"train": train, "test": rows("zz")}),
    )
    assert (alone["train"] != joined["train"]).nnz == 0
    assert (joined["test"].format, joined["test"].dtype) == ("csr", np.float32)


def test_japanese_and_single_characters_have_features():
    assert nearest(rows("猫が好きです", "犬を飼っている"), rows("犬を見た", "猫が来た")) == [1, 0]
    assert nearest(rows("a", "A", "!"), rows("!", "A", "a")) == [2, 1, 0]


def test_a_marked_part_is_seen_apart_from_its_context():
    train = [Row("cats chase dogs", span, "", "") for span in ((0, 4), (11, 15))]
    test = [Row("dogs and cats", span, "", "") for span in ((0, 4), (9, 13))]
    assert nearest(train, test) == [1, 0]


def test_a_huge_table_keeps_the_heaviest_features_of_every_row(monkeypatch):
    monkeypatch.setattr(features_module, "CHUNK_CHARACTERS", 100)
    splits = {"train": rows(*(f"text number {n}" for n in range(30)))}
    whole = text_features(splits)["train"].toarray()
    monkeypatch.setattr(features_module, "MAX_ENTRIES", 30 * 4)
    cut = text_features(splits)["train"]
    assert cut.getnnz(1).tolist() == [4] * 30
    assert (cut.toarray().max(1) == whole.max(1)).all()


def test_a_near_duplicate_is_neither_a_copy_nor_only_of_one_template(monkeypatch):
    monkeypatch.setattr(neighbours, "BLOCK_ROWS", 7)
    train = rows(*(f"The town of t{n} lies in c{n % 3}." for n in range(30)))
    test = rows("The town of t9 lies in c1.", "The town of x lies in c1.", train[0].text, "Hello")
    assert near_duplicates(train, test) == (0.25, (test[0], train[9]))
    assert near_duplicates(train, train) == (0, None)
    assert (
        near_duplicates(rows("太郎は東京に住む。", "雨だ。"), rows("太郎は東京に住んだ。")).share
        == 1
    )


@pytest.mark.parametrize(("group", "share", "accuracy"), [("", 0.8, 0.2), ("city", 0, 0.5)])
def test_cities_split_by_row_have_near_duplicates_that_mislead_the_text_alone(
    real_data, group, share, accuracy
):
    path = real_data / "truth/cities.csv"
    splits = load_table(path, text_column="statement", group_column=group).splits
    assert near_duplicates(splits["train"], splits["test"]).share == pytest.approx(share, abs=0.05)
    found, gold = (
        text_features(splits),
        {split: [row.label for row in part] for split, part in splits.items()},
    )
    model = LogisticRegression().fit(found["train"], gold["train"])
    assert model.score(found["test"], gold["test"]) == pytest.approx(accuracy, abs=0.12)
