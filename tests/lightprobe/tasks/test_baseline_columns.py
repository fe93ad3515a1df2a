"""Columns of the user's own scores, as baselines."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from planted_rows import PLANTED_ROWS, write_rows
from sklearn.metrics import roc_auc_score

import lightprobe
from lightprobe_core.errors import UserError


@pytest.fixture
def frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows("rows.csv", 200)
    frame = pd.read_csv("rows.csv")
    noise = np.random.default_rng(0).normal(size=(2, len(frame)))
    frame["sure"] = 3 * (frame["label"] == "yes") + noise[0]
    frame["perplexity"] = np.exp(-20 * frame["sure"])
    frame["noise"] = noise[1]
    frame.to_csv("rows.csv", index=False)
    return frame


def run(*overrides):
    words = f"{PLANTED_ROWS} data.train=rows.csv output=out {' '.join(overrides)}"
    return lightprobe.run("table", words.split())


def test_a_column_is_scored_on_the_probes_rows_whichever_way_it_points(frame, capsys):
    write_rows("other.csv", 40, "other")
    done = run(
        "backbone.name=seed_0_1.5 data.baseline_column=[sure,perplexity,noise]",
        "data.transfer=[other.csv]",
    )
    best = done.best
    assert best.nested
    tested = pd.read_json(next(Path("out").rglob("predictions.jsonl")), lines=True)
    folds = [rows for _, rows in tested.merge(frame, on="text").groupby("fold")]
    aurocs = [roc_auc_score(rows["label"], rows["sure"]) for rows in folds]
    expected = np.average(aurocs, weights=[len(rows) for rows in folds])
    assert best["baselines"]["column:sure"] == pytest.approx(expected)
    assert best["baselines"]["column:perplexity"] == pytest.approx(expected)

    lead = best["other_baselines"]["column:sure"]["difference"]
    assert lead["value"] == pytest.approx(best.score - expected)
    assert lead["interval"][0] < lead["value"] < lead["interval"][1] < 0
    [warning] = [one.message for one in best.warnings if one.kind == "not_above_rival"]
    assert "clearly worse than the column:sure baseline" in warning
    assert "column:noise" not in warning
    assert "not_above_baseline" not in [one.kind for one in best.warnings]
    assert "column:sure" not in best["other_tests"]["transfer:other.csv"]["baselines"]


def test_a_column_is_fitted_to_quantities_by_a_line(frame):
    frame.assign(label=frame["sure"] * 100 + 1900).to_csv("rows.csv", index=False)
    best = run("backbone.name=seed_1 data.baseline_column=sure data.cross_validate=false").best
    assert best["baselines"]["column:sure"] == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ("missing", "has no column named"),
        ("label", "are both"),
        ("sure", "line 4: .* finite"),
        ("views", "decimals or thousands"),
    ],
)
def test_a_column_that_holds_no_scores_is_refused(frame, column, message):
    frame.loc[2, "sure"] = np.nan
    frame["views"] = ["980", "1,250"] * 100
    frame.to_csv("rows.csv", index=False)
    with pytest.raises(UserError, match=message):
        run(f"backbone.name=seed_1 data.baseline_column={column}")
