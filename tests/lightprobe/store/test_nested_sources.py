"""Nested scores where the folds are sources, which differ far more than random folds do."""

import numpy as np
import pandas as pd
import pytest
from planted_rows import PLANTED_ROWS, write_rows
from sklearn.metrics import r2_score

import lightprobe


@pytest.fixture
def frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parts = []
    for name in "abcd":
        write_rows("rows.csv", 60, name)
        parts.append(pd.read_csv("rows.csv").assign(origin=name))
    return pd.concat(parts)


def run(overrides):
    """Some fold chooses another layer than the saved one, or nesting would change nothing."""
    words = f"{PLANTED_ROWS} data.train=rows.csv data.source_column=origin output=out {overrides}"
    done = lightprobe.run("table", words.split())
    assert {*done.best.nested.layers} != {done.best.provenance.layer}
    return done


def lines_of_chosen_layers(done):
    """Each fold's predictions, from the layer that it chose."""
    layers = done.best.nested.layers
    cells = [pd.read_json(folder / "predictions.jsonl", lines=True) for folder in done.folders]
    return pd.concat(cells[layer].query(f"fold == {fold}") for fold, layer in enumerate(layers))


@pytest.mark.parametrize("columns", ["years", "[years,grams]"])
def test_the_nested_r2_is_that_of_the_chosen_layers_predictions(frame, columns):
    # The labels of one source hardly vary, and those of another not at all.
    is_yes = frame["label"] == "yes"
    years = is_yes * frame["origin"].map({"a": 0.01, "b": 0, "c": 2.5, "d": 2.5})
    frame.assign(years=years, grams=is_yes * 900.5).to_csv("rows.csv", index=False)
    done = run(
        f"backbone.name=noise_0_0_0_0_0_0 data.label_column={columns} data.label_type=numbers"
    )
    lines = lines_of_chosen_layers(done)
    r2 = r2_score(*(pd.DataFrame([*lines[key]]) for key in ("gold", "predicted")))
    assert done.best.score == pytest.approx(r2, abs=1e-5)
    low, high = done.best.intervals["r2"]
    assert r2 - 0.6 < low < r2 < high < r2 + 0.6


def test_nested_shares_weigh_each_source_by_the_rows_that_they_count(frame):
    rare = frame[(frame["origin"] == "a") & (frame["label"] == "yes")].iloc[3:]
    frame[~frame["text"].isin(rare["text"])].to_csv("rows.csv", index=False)
    best = run(
        "backbone.name=weak_.4_.4_.4_.4 data.false_positive_rate=0.2 controls=[word_type]"
    ).best
    recalls = [fold.metrics["recall_at_fpr"] for fold in best.folds]
    positives = [fold.units["recall_at_fpr"] for fold in best.folds]
    assert min(positives) == 3
    assert best.metrics["recall_at_fpr"] == pytest.approx(np.average(recalls, weights=positives))
    control = best.controls["word_type"].metrics["accuracy"]
    assert best.metrics["selectivity"] == pytest.approx(best.metrics["accuracy"] - control)
