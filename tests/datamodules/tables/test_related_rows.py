import json
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import adjusted_rand_score, roc_auc_score

from backbones import UserError
from datamodules import load_table
from datamodules.splitting import SPLITS
from datamodules.tables.neighbours import families
from datamodules.tables.related import group_numbers


def sentences(count, seed=0, words=12):
    drawn = np.random.default_rng(seed).zipf(1.2, (count, words)) % 5000
    return [" ".join(f"w{word}" for word in row) for row in drawn]


def variants(count, size):
    """Families whose members differ in their last word."""
    endings = iter(np.random.default_rng(1).integers(50, size=count * size))
    return [f"{text} m{n} e{next(endings)}" for text in sentences(count) for n in range(size)]


def frame(texts, seed=0, **columns):
    coins = np.random.default_rng(seed).integers(2, size=len(texts))
    return pd.DataFrame({"text": texts, "label": coins} | columns)


def groups_of(source, **options):
    return group_numbers(load_table(source, folds=3, **options).rows).tolist()


def word_auroc(table):
    """Of scikit-learn on word n-grams, as the mean over the table's folds."""
    scores = []
    for fold in [table, *table.later_folds()]:
        train, test = fold.splits["train"] + fold.splits["dev"], fold.splits["test"]
        words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
        model = LogisticRegression(C=30, solver="liblinear")
        model.fit(words.fit_transform(row.text for row in train), [row.label for row in train])
        outputs = model.decision_function(words.transform(row.text for row in test))
        scores.append(roc_auc_score([row.label for row in test], outputs))
    return np.mean(scores)


def test_pairs_are_the_mutual_neighbours_of_a_search_of_all_pairs():
    texts = sentences(400)
    vectors = TfidfVectorizer(sublinear_tf=True).fit_transform(texts)
    nearest = ((vectors @ vectors.T).toarray() - 2 * np.eye(400)).argmax(1)
    wanted = {(a, b) for a, b in enumerate(nearest) if a < b and nearest[b] == a}
    found = {(a, b) for b, a in enumerate(families(texts, largest=2)) if a != b}
    assert len(wanted) > 50
    # These texts are independent, so their neighbours are the hardest kind to find.
    assert len(found & wanted) > 0.9 * len(found | wanted)


@pytest.mark.parametrize("size", [2, 3, 5, 8])
def test_whole_families_are_found_and_do_not_chain(size):
    found = families(variants(100, size))
    assert adjusted_rand_score(np.arange(100).repeat(size), found) > 0.98


def test_independent_texts_make_hardly_any_family_of_over_two():
    sizes = np.bincount(families(sentences(1000)))
    assert sizes[sizes > 2].sum() < 20


@pytest.mark.parametrize("texts", [["!", "?", "-"], ["a", "b", "c"], ["a"]])
def test_texts_with_no_word_in_common_are_no_neighbours(texts):
    assert families(texts).tolist() == list(range(len(texts)))


def test_copies_are_equal_up_to_case_white_space_and_end_punctuation():
    texts = ["The cat.", "the  CAT", "The cat !?", "The cats.", "The, cat", "?", "!", "猫。", "猫"]
    assert groups_of(frame(texts), group_column="") == [0, 0, 0, 1, 2, 3, 4, 5, 5]
    assert groups_of(frame(texts), sound=False) == list(range(9))


def test_chats_and_pairs_have_copies_too():
    turns = [("user", "Hi."), ("user", "hi"), ("system", "hi"), ("user", "Bye"), ("user", "No")]
    chats = [json.dumps([{"role": role, "content": text}]) for role, text in turns]
    assert groups_of(frame(chats)) == [0, 0, 1, 2, 3]
    pairs = frame(["A.", "a", "a b", "c", "d"], other=["b c", "B c!", "c", "a", "a"])
    assert groups_of(pairs, text_column=["text", "other"]) == [0, 0, 1, 2, 3]


def test_a_named_column_or_an_empty_one_turns_the_search_off():
    table = frame(variants(40, 2), pair_id=np.arange(80) // 2, shop=np.arange(80) % 40)
    assert groups_of(table) == (np.arange(80) // 2).tolist()
    assert groups_of(table, group_column="shop") == (np.arange(80) % 40).tolist()
    assert groups_of(table, group_column="") == groups_of(table, sound=False) == list(range(80))


@pytest.mark.parametrize(
    ("name", "values", "count"),
    [
        ("Story_ID", np.arange(100) // 4, 25),
        ("pair", np.arange(100) // 2, 50),
        ("group", [*np.arange(60) // 2, *["NA", ""] * 20], 70),
        ("story", np.arange(100) // 4, 100),
        ("story_id", np.arange(100) // 10, 100),
        ("story_id", np.minimum(np.arange(100), 80), 100),
    ],
)
@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_only_a_column_that_is_plainly_a_key_links_rows(tmp_path, name, values, count, suffix):
    table = frame([f"t{n}" for n in range(100)], **{name: list(map(str, values))})
    write = {
        "csv": table.to_csv,
        "jsonl": lambda path: table.to_json(path, orient="records", lines=True),
        "parquet": table.to_parquet,
    }
    write[suffix](path := tmp_path / f"t.{suffix}")
    found = load_table(path, folds=3)
    assert group_numbers(found.rows).max() + 1 == count
    assert (f"make {count} groups" in found.notes[0] and name in found.notes[0]) == (count < 100)


def test_a_key_neither_hides_the_classes_nor_chains_the_table():
    texts, numbers = [f"t{n}" for n in range(400)], np.arange(400)
    intents = frame(texts, intent_id=numbers // 10, label=[f"c{n}" for n in numbers // 10])
    assert groups_of(intents) == numbers.tolist()
    table = load_table(frame(texts, user_id=numbers // 20, item_id=numbers % 20), folds=3)
    assert group_numbers(table.rows).tolist() == (numbers // 20).tolist()
    assert "one group of 400 rows: the rows with one 'item_id'" in table.notes[1]


@pytest.mark.parametrize("folds", [None, 5])
def test_related_rows_share_a_split_and_a_draw(folds):
    table = load_table(frame(variants(100, 3)), folds=folds)
    for fold in [table, *table.later_folds()]:
        stems = [[row.text.rsplit(" ", 2)[0] for row in fold.splits[split]] for split in SPLITS]
        assert sum(len(set(part)) for part in stems) == 100
        assert adjusted_rand_score(stems[2], group_numbers(fold.splits["test"])) == 1


def test_coin_flips_score_chance_when_copies_differ_in_case():
    once = frame(sentences(400))
    twice = pd.concat([once, once.assign(text=once.text.str.upper() + ".")])
    assert word_auroc(load_table(twice, folds=5, group_column="")) == pytest.approx(0.5, abs=0.08)
    assert word_auroc(load_table(twice, folds=5, sound=False)) > 0.9


def test_coin_flips_score_chance_when_the_test_is_half_in_training():
    rows = frame(sentences(900))
    train, test = rows[:600], rows[300:].assign(text=rows.text[300:].str.title())
    table = load_table(train, test=test)
    assert (table.counts, len(table.splits["test"])) == ({"train_copies_of_test": 300}, 600)
    assert word_auroc(table) == pytest.approx(0.5, abs=0.08)
    assert word_auroc(load_table(train, test=test, sound=False)) > 0.7


def test_a_dev_split_keeps_no_copy_and_is_cut_afresh_if_it_has_nothing_else():
    rows = frame(sentences(100))
    table = load_table(rows[:60], rows[50:85], rows[80:])
    assert [row.text for row in table.splits["dev"]] == list(rows.text[60:80])
    assert table.counts == {"dev_copies_of_test": 5, "dev_copies_of_train": 10}
    table = load_table(rows[:60], rows[80:], rows[80:], group_column="")
    assert [len(table.splits[split]) for split in SPLITS] == [54, 6, 20]
    with pytest.raises(UserError, match="copy of a test row, as are all the others"):
        load_table(rows[:60], test=rows)


def test_another_part_of_a_test_text_is_no_copy():
    train = frame(["a b", "A b.", "c d", "e f"], span=["a", "b", "c", "e"])
    table = load_table(train, test=frame(["a b"], span=["b"]))
    assert sorted(row.marked for row in table.splits["train"] + table.splits["dev"]) == [*"ace"]


@pytest.mark.parametrize("folds", [None, 5])
def test_a_transfer_file_loses_what_was_trained_on_and_training_nothing(tmp_path, folds):
    rows = frame(sentences(150))
    rows[50:].to_csv(other := tmp_path / "other.csv")
    table, alone = (
        load_table(rows[:100], transfer=files, folds=folds) for files in ([str(other)], [])
    )
    assert all(table.splits[split] == alone.splits[split] for split in SPLITS)
    trained_on = {row.text for row in table.rows or table.splits["train"] + table.splits["dev"]}
    scored = [row.text for row in table.splits[f"transfer:{other}"]]
    assert scored == [text for text in rows.text[50:] if text not in trained_on]
    assert table.counts == {f"transfer:{other}_copies_of_train": 100 - len(scored)}


def test_a_transfer_of_trained_rows_is_scored_only_if_it_asks_something_new():
    rows = frame(sentences(100))
    part = rows[:30]
    capitals, relabelled = part.assign(text=part.text.str.upper()), part.assign(label=rows.label[0])
    table = load_table(rows, transfer=[part, capitals, relabelled], folds=5)
    assert list(table.splits)[3:] == [f"transfer:transfer table {number}" for number in (2, 3)]
    assert table.counts == {"transfer:transfer table 1_copies_of_train": 30}


def test_a_limit_is_a_seeded_stratified_sample_of_whole_groups():
    numbers = np.arange(1000)
    labels = np.repeat([*"abc"], [700, 290, 10])
    source = frame([f"t{n}" for n in numbers], label=labels, g=numbers // 2)

    def sample(limit=100, seed=0):
        return load_table(source, group_column="g", folds=2, limit=limit, seed=seed).rows

    assert Counter(row.label for row in sample()) == pytest.approx(
        {"a": 70, "b": 28, "c": 2}, abs=2
    )
    assert Counter(Counter(row.group for row in sample()).values()) == {2: 50}
    assert sample() == sample() != sample(seed=1)
    assert {row.label for row in sample(20)} == {*"abc"}


def test_a_limit_draws_from_groups_too_large_to_fit_and_from_every_quantile():
    numbers = np.arange(1000)
    source = frame([f"t{n}" for n in numbers], label=numbers / 7, g=numbers % 5)
    rows = load_table(source, group_column="g", folds=5, limit=100).rows
    assert len({row.group for row in rows}) == 5
    assert np.histogram([row.label for row in rows], 5)[0] == pytest.approx([20] * 5, abs=2)


def test_a_limit_on_a_sorted_file_reaches_all_of_it(real_data):
    path = real_data / "truth/larger_than.csv"
    rows = load_table(path, text_column="statement", folds=5, limit=200).rows
    assert Counter(row.label for row in rows) == pytest.approx({"0": 100, "1": 100}, abs=2)
    assert len({row.text.split()[0] for row in rows}) > 40


@pytest.mark.parametrize(
    ("name", "text", "label", "group"),
    [
        ("chat/high_stakes.jsonl", "inputs", "labels", "pair_id"),
        ("truth/cities.csv", "statement", "label", "city"),
    ],
)
def test_real_pairs_score_as_with_their_true_groups(real_data, name, text, label, group):
    options = {"text_column": text, "label_column": label, "folds": 5}
    found, true, by_row = (
        word_auroc(load_table(real_data / name, group_column=column, **options))
        for column in (None, group, "")
    )
    assert found == pytest.approx(true, abs=0.06)
    assert by_row < true - 0.2


def test_a_key_stands_alone_only_where_it_explains_the_neighbours(real_data, tmp_path):
    frame = pd.read_json(real_data / "chat/high_stakes.jsonl", lines=True)
    frame = frame[["inputs", "labels", "pair_id"]]

    def groups(frame, column=None):
        frame.to_json(path := tmp_path / "rows.jsonl", orient="records", lines=True)
        options = {"text_column": "inputs", "label_column": "labels", "folds": 5}
        return [row.related for row in load_table(path, group_column=column, **options).rows]

    assert groups(frame) == groups(frame, "pair_id")
    unrelated = frame.assign(pair_id=[min(n, 280) for n in range(len(frame))])
    assert max(groups(unrelated)) < max(groups(unrelated, "pair_id")) - 80


def test_one_note_covers_all_the_splits_of_a_table():
    texts = [text for text in sentences(30) for _ in range(2)]
    table = frame(texts, split=[split for split in SPLITS for _ in range(20)])
    [note] = [note for note in load_table(table, group_column="").notes if "Related" in note]
    assert "60 rows of the table make 30 groups of up to 2. Linked: 60 copies of a text." in note
