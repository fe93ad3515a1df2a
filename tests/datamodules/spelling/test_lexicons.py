import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic import CPU

from backbones import UserError
from backbones.lightning_setup import quiet_trainer
from datamodules import (
    CharacterDataModule,
    Lexicon,
    PresenceDataModule,
    SubstringDataModule,
    TensorDataModule,
    load_word_list,
    make_folds,
)
from datamodules.spelling.substrings import Pairs
from probes import BinaryProbe, Member

WORDS = ["".join(word) for n in range(1, 6) for word in itertools.product("abc", repeat=n)]


def fold_of(kind, words=WORDS, **options):
    lexicon = Lexicon(words, words, [], lambda: ([torch.arange(len(words))[:, None].float()], []))
    data = kind(lexicon, make_folds(words, 3)[0], standardise=False, **options)
    data.setup()
    return data


def test_a_word_list_is_cleaned_and_what_was_dropped_is_counted(tmp_path):
    path = tmp_path / "words.txt"
    path.write_bytes('\ufeff#!comment\r\nnull\t12\r\nNA \r\n\r\n007\r\n"\r\nnull\r\n#'.encode())
    found = load_word_list(path=path)
    assert found.words == ["null", "NA", "007", '"', "#"]
    assert found.counts == {"comment_lines": 1, "blank_lines": 1, "repeated_words": 1}


@pytest.mark.parametrize(
    ("content", "dropped"),
    [
        ("My words, 2024\n\ncat\ndog\ntotal\n", {"title_lines": 1, "blank_lines": 1}),
        ("Animals\nword\tcount\ncat\t9\ndog\t5\ntotal\t2\n", {"title_lines": 1, "header_lines": 1}),
        ("cat\t9\ndog\t5\ntotal\t2\nTotal\t16\n", {"total_lines": 1}),
        ("cat\ndog\ntotal\nTotal\n", {"total_lines": 1}),
        ("```\ncat\ndog\ntotal\n```\n", {"fence_lines": 2}),
        ("~~~tsv\ncat\t9\ndog\t5\ntotal\t2\n~~~", {"fence_lines": 2}),
        ('My words:\n```text\n"cat"\n"dog"\n"total"\n```', {"title_lines": 1, "fence_lines": 2}),
        ('"cat"\n"dog"\n"total"\n', {}),
        ('"cat"\t"9"\n"dog"\t"5"\n"total"\t"2"\n', {}),
    ],
)
def test_a_title_a_total_and_quotes_are_no_words(tmp_path, content, dropped):
    (path := tmp_path / "words.txt").write_text(content)
    found = load_word_list(path=path)
    assert (found.words, found.counts) == (["cat", "dog", "total"], dropped)


def test_a_lone_fence_is_a_token_like_any_other(tmp_path):
    (path := tmp_path / "words.txt").write_text("```\ncat\ndog\n")
    assert load_word_list(path=path).words == ["```", "cat", "dog"]


def test_phrases_are_no_title_in_a_list_of_phrases(tmp_path):
    (path := tmp_path / "words.txt").write_text("New York\nParis\nRome\nSan Juan\nOslo\n")
    assert load_word_list(path=path).words[0] == "New York"


def test_the_named_lists_load(real_data):
    assert len(load_word_list("wiktionary").words) == 83_403
    assert len(load_word_list("sudachi").words) > 640_000


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.text("aAbBßS", min_size=1, max_size=3), max_size=40), st.integers(2, 5))
def test_grouped_folds_partition_the_words_and_keep_case_variants_together(extra, count):
    words = [*"vwxyz", *extra]
    folds = make_folds(words, count)
    assert sorted(np.concatenate([fold["test"] for fold in folds])) == list(range(len(words)))
    for fold in folds:
        assert sorted(np.concatenate(list(fold.values()))) == list(range(len(words)))
        keys = [{words[row].casefold() for row in rows} for rows in fold.values()]
        assert all(keys)
        assert sum(map(len, keys)) == len(set.union(*keys))


def test_the_papers_random_folds_do_leak_case_variants():
    words = WORDS + [word.upper() for word in WORDS]
    fold = make_folds(words, grouped=False)[0]
    assert {words[n].lower() for n in fold["test"]} & {words[n].lower() for n in fold["train"]}


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.text("ab猫", min_size=1, max_size=5), min_size=1, max_size=25))
def test_pairs_match_comparing_everything_with_everything(words):
    shorter = [
        (a, b) for a, b in np.ndindex(len(words), len(words)) if len(words[b]) < len(words[a])
    ]
    pairs = Pairs(words)
    numbered = pairs.numbered(np.arange(pairs.count))
    assert sorted(map(tuple, numbered)) == shorter
    assert pairs.is_positive(numbered).tolist() == [words[b] in words[a] for a, b in numbered]


@pytest.mark.parametrize("negatives", ["random", "length_matched"])
def test_substring_training_is_balanced_and_the_test_has_every_pair(negatives):
    data = fold_of(SubstringDataModule, negatives=negatives)
    for name, split in data.splits.items():
        assert split.labels[0].tolist() == [WORDS[b] in WORDS[a] for a, b in split.rows]
        words = data.fold[{"balanced": "test", "tuning": "dev"}.get(name, name)]
        assert {*split.rows.ravel()} <= {*words}
    assert data.tests == ["balanced", "test"]
    train, test = data.splits["train"], data.surfaces["test"]
    assert train.labels.mean() == 0.5
    assert len(data.splits["test"]) == sum(len(b) < len(a) for a in test for b in test)
    yes, no = (sorted(len(WORDS[b]) for b in train.rows[train.labels[0] == n, 1]) for n in (1, 0))
    assert (yes == no) == (negatives == "length_matched")
    batch = next(iter(data.test_dataloader()))
    assert (
        batch["features"][0, batch["pairs"], 0].numpy() == data.splits["test"].rows[batch["ids"]]
    ).all()


def test_a_users_own_split_named_tuning_is_tested():
    splits = ("train", "dev", "tuning", "test")
    data = TensorDataModule(dict.fromkeys(splits, torch.eye(2)), dict.fromkeys(splits, ("a", "b")))
    data.setup()
    assert data.tests == ["tuning", "test"]


def test_sampled_negatives_are_weighted_back_to_their_number():
    whole, sample = (
        fold_of(SubstringDataModule, max_test_pairs=n).splits["test"] for n in (10**6, 900)
    )
    assert len(sample) < len(whole) / 2
    assert sample.labels.sum() == whole.labels.sum()
    assert np.where(sample.labels[0], 1, sample.weights).sum() == pytest.approx(len(whole))


def test_a_shuffled_control_keeps_the_share_of_positives_in_a_sampled_test():
    data = fold_of(SubstringDataModule, max_test_pairs=900, controls=["shuffle"])
    always_yes = torch.nn.Linear(data.dim, 1)
    torch.nn.init.zeros_(always_yes.weight)
    torch.nn.init.ones_(always_yes.bias)
    probe = BinaryProbe([Member(always_yes, labels=labels) for labels in (0, 1)])
    quiet_trainer(CPU).test(probe, datamodule=data, verbose=False)
    share = fold_of(SubstringDataModule).splits["test"].labels.mean()
    assert [scores["accuracy"] for scores in probe.scores] == pytest.approx([share, share])


def test_a_position_has_a_target_only_in_words_that_reach_it():
    data = fold_of(CharacterDataModule, positions=6)
    assert data.subtasks == ["1", "2", "3", "4", "5", "-1", "-2", "-3", "-4", "-5"]
    for head, labels in zip(map(int, data.subtasks), data.splits["test"].labels, strict=True):
        wanted = [
            (w if head > 0 else w[::-1])[abs(head) - 1 : abs(head)] for w in data.surfaces["test"]
        ]
        assert [data.classes[label] if label >= 0 else "" for label in labels] == wanted


def test_presence_is_balanced_for_each_letter_and_ignores_case():
    data = fold_of(PresenceDataModule, [word.title() for word in WORDS])
    for letter, labels in zip(data.subtasks, data.splits["train"].labels, strict=True):
        present = np.array([letter in word.lower() for word in data.surfaces["train"]])
        assert (labels[labels >= 0] == present[labels >= 0]).all()
        assert labels[labels >= 0].mean() == 0.5


def test_too_few_words_for_substrings_are_refused():
    with pytest.raises(UserError, match="Use more words"):
        fold_of(SubstringDataModule, list("abcdefghijkl"))
