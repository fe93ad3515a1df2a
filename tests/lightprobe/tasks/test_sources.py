"""Each source of a table, held out in turn."""

import numpy as np
import pandas as pd
import pytest
import torch
from planted_rows import PLANTED_ROWS, PlantedRows, write_rows
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

import lightprobe
from backbones.text import Text
from datamodules.tables.loading import load_table
from lightprobe_core.errors import UserError
from probes.solvers.left_out import PENALTIES, left_out_source_loss


@pytest.fixture
def frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parts = []
    for name, prefix in {"a": "a", "b": "b", "c": "other", "d": "otherwise"}.items():
        write_rows("rows.csv", 100, prefix)
        parts.append(pd.read_csv("rows.csv").assign(origin=name))
    frame = pd.concat(parts).sample(frac=1, random_state=0)
    frame.to_csv("rows.csv", index=False)
    return frame


def run(*overrides):
    words = f"{PLANTED_ROWS} data.train=rows.csv data.source_column=origin {' '.join(overrides)}"
    return lightprobe.run("table", [*words.split(), "output=out"])


def test_each_source_is_scored_by_a_probe_of_the_others(frame):
    best = run("backbone.name=seed_2:1 probe.solver=means data.standardise=false").best
    texts = [Text.from_words([text]) for text in frame["text"]]
    encoded = PlantedRows("seed_2:1").encode(texts, [0], None)
    vectors = torch.cat([one.vectors[0] for one in encoded]).numpy()
    table = load_table("rows.csv", source_column="origin")
    labels = (frame["label"] == "yes").to_numpy()
    for fold in table.folds:
        name = table.rows[fold["test"][0]].source
        test = (frame["origin"] == name).to_numpy()
        train = frame["text"].isin([table.rows[n].text for n in fold["train"]]).to_numpy()
        assert (train.sum(), (train & test).sum()) == (270, 0)
        direction = vectors[train & labels].mean(0) - vectors[train & ~labels].mean(0)
        found = best["other_tests"][f"source:{name}"]["metrics"]["auroc"]
        assert found == pytest.approx(roc_auc_score(labels[test], vectors[test] @ direction))


def test_folds_choose_the_layer_that_holds_on_other_sources(frame):
    # Layer 0 is perfect within each source, but points the other way in two of them.
    done = run("backbone.name=seed_9:-9_1.5")
    best = done.best
    assert best.provenance.layer == 1
    assert best.nested.layers == [1, 1, 1, 1]
    assert not [warning for warning in best.warnings if warning.code == "reversed_ranking"]
    [reversed_] = [cell for cell in done.results if cell.provenance.layer == 0]
    assert "reversed_ranking@source:a" in [warning.kind for warning in reversed_.warnings]


def test_a_copy_of_a_held_out_row_is_not_trained_on(frame):
    first = frame[frame["origin"] == "a"].head(5)
    copies = first.assign(origin="b", text=first["text"].str.upper())
    table = load_table(pd.concat([frame, copies]), source_column="origin")
    assert table.counts["train_copies_of_test"] == 10
    for fold in table.folds:
        texts = {split: {table.rows[n].text.lower() for n in rows} for split, rows in fold.items()}
        assert not texts["test"] & (texts["train"] | texts["dev"])
    assert sum(len(fold["test"]) for fold in table.folds) == 405


def test_a_named_group_that_spans_sources_is_never_cut_apart(frame):
    # Neighbouring sources have half of their topics in common.
    first_topics = frame["origin"].map({"a": 0, "b": 50, "c": 100, "d": 150})
    frame = frame.assign(topic=first_topics + frame.groupby("origin").cumcount())
    table = load_table(frame, source_column="origin", group_column="topic")
    assert table.counts["train_copies_of_test"] == 300
    for fold in table.folds:
        topics = [{table.rows[n].group for n in rows} for rows in fold.values()]
        assert len(set.union(*topics)) == sum(map(len, topics))
    everywhere = frame.assign(topic=frame["topic"] % 50)
    with pytest.raises(UserError, match=r"values of data\.group_column"):
        load_table(everywhere, source_column="origin", group_column="topic")


def test_sources_that_cannot_be_held_out_are_refused(frame):
    for origin, message in [("a", "from 2 to 100"), ("", "no value"), (frame["label"], "two diff")]:
        with pytest.raises(UserError, match=message):
            load_table(frame.assign(origin=origin), source_column="origin")
    with pytest.raises(UserError, match=r"cannot go with data\.test"):
        load_table(frame, test=frame, source_column="origin")


@pytest.mark.parametrize("dim", [5, 80])
def test_the_loss_across_sources_is_that_of_ridge_regression(dim):
    random = np.random.default_rng(0)
    sources, labels = np.arange(90) // 30, random.integers(2, size=90)
    vectors = random.normal(size=(90, dim)) + 0.3 * labels[:, None] + 5 * sources[:, None]
    aurocs = np.zeros((len(PENALTIES), 3))
    for (penalty, source), _ in np.ndenumerate(aurocs):
        train = vectors[others := sources != source]
        alpha = float(PENALTIES[penalty]) * np.linalg.norm(train - train.mean(0), 2) ** 2
        predicted = Ridge(alpha).fit(train, labels[others]).predict(vectors[~others])
        aurocs[penalty, source] = roc_auc_score(labels[~others], predicted)
    tensors = map(torch.from_numpy, (vectors, np.eye(2)[labels], sources))
    found = left_out_source_loss(*tensors, most_rows=90, by_rank=True)
    assert found == pytest.approx(1 - aurocs.mean(1).max())
