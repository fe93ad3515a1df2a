"""How probes do on other data than they were trained on."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lightprobe.metrics import rounded, written
from lightprobe.store.choice import best_first, transfers_of
from lightprobe.store.study import Study
from lightprobe.views.drawing import (
    COLUMN,
    GREY,
    MAX_LINES,
    MAX_PANELS,
    PAGE,
    SCORE_AND_INTERVAL,
    Plot,
    layer_axis,
    left_out,
    legend_below,
    line_style,
    line_with_band,
    panels,
    short,
)
from lightprobe.views.report.question import Question, along_layers
from lightprobe.views.report.table_formats import ReportTable, table_from
from lightprobe.views.text import with_interval

MAX_ROWS = 20


def by_layer(question: Question) -> Iterator[Plot]:
    """One model's tests share a panel. Several models share a panel for each test."""
    if (means := along_layers(question.study, question.means)).empty:
        return
    keys = ["model", "init", "setting"]
    leaders = best_first(means.merge(question.leading[["model", "init"]])).drop_duplicates("model")
    lines: list[tuple[str, str, pd.DataFrame]] = []
    for _, best in leaders.sort_values("model").iterrows():
        rows = means[(means[keys] == best[keys]).all(axis=1)].set_index("layer")
        tests = {"own test": rows[SCORE_AND_INTERVAL]} | {
            name: rows[[test, f"{test}.low", f"{test}.high"]]
            for test, name in question.study.transfers.items()
            if rows[test].notna().any()
            if not question.study.cells[best.cell].is_training_file(test)
        }
        if len(rows) > 1 and len(tests) > 1:
            lines += [(best.label, name, scores) for name, scores in tests.items()]
    if not lines:
        return
    if has_models := len({model for model, _, _ in lines}) > 1:
        lines = [(test, model, scores) for model, test, scores in lines]
    titles, labels = ([*dict.fromkeys(line[part] for line in lines)] for part in (0, 1))
    figure, all_axes = panels(len(titles[:MAX_PANELS]), sharey=True)
    for title, axes in zip(titles, all_axes, strict=False):
        for panel, label, scores in lines:
            if panel == title and (index := labels.index(label)) < MAX_LINES:
                line_with_band(axes, scores.index, scores, line_style(index), short(label))
        if question.headline == "auroc":
            axes.axhline(0.5, label="chance", **GREY)
        axes.set_title(short(title))
        layer_axis(axes)
    all_axes[0].set_ylabel(written(question.headline))
    legend_below(figure)
    caption = f"{question.name}: each layer's probe on further tests. Bands are 95% intervals."
    caption += left_out(len(labels), MAX_LINES, "models" if has_models else "tests")
    yield Plot("transfer", caption + left_out(len(titles), MAX_PANELS, "tests"), figure)


def matrices(study: Study) -> Iterator[Plot]:
    """For each model that was trained on several data sets and tested on several."""
    models = study.leading.groupby(["label", "headline"])
    for count, ((label, headline), rows) in enumerate(models, start=1):
        scores = rows[[*study.transfers]].set_axis(rows["question"])
        scores = scores.dropna(how="all").dropna(axis=1, how="all").iloc[:MAX_ROWS, :MAX_ROWS]
        if min(scores.shape) < 2:
            continue
        names = _training_names([*scores.index])
        scores = scores.set_axis(names).rename(columns=study.transfers)
        # In the order of the tests, so that a file's test on itself lies on the diagonal.
        order = [*study.transfers.values()]
        places = [[*order, name].index(name) for name in scores.index]
        figure = _draw_matrix(scores.iloc[np.argsort(places, kind="stable")], headline)
        caption = (
            f"Transfer of {label}: the {written(str(headline))} of each probe at its chosen layer."
        )
        yield Plot(f"transfer-matrix-{count}", caption, figure)


def _training_names(questions: list[str]) -> list[str]:
    """Without the label, if all share it."""
    labels, _, rests = zip(*(question.partition(", ") for question in questions), strict=True)
    return [*map(short, rests if len(set(labels)) == 1 else questions)]


def _draw_matrix(scores: pd.DataFrame, headline: str) -> Figure:
    width = COLUMN if scores.shape[1] <= 4 else PAGE
    figure = Figure(figsize=(width, 1.5 + 0.5 * len(scores)), layout="constrained")
    axes = figure.subplots()
    if headline == "auroc":  # Its colours turn at chance, so that a reversed probe stands out.
        image = axes.imshow(scores, cmap="RdBu", vmin=0, vmax=1, aspect="auto")
    else:
        image = axes.imshow(scores, cmap="Blues", aspect="auto")
    for (y, x), value in np.ndenumerate(scores.to_numpy()):
        if np.isfinite(value):
            is_dark = sum(image.cmap(image.norm(value))[:3]) < 1.5
            axes.text(x, y, f"{value:.2f}", ha="center", va="center", c="w" if is_dark else "k")
    axes.set_xticks(range(scores.shape[1]), map(short, scores.columns), rotation=30, ha="right")
    axes.set_yticks(range(len(scores)), scores.index)
    axes.set(title=written(headline), xlabel="tested on", ylabel="trained on")
    axes.grid(False)
    return figure


def transfer_table(study: Study) -> Iterator[ReportTable]:
    """With several training files, this is the matrix of those against the test files."""
    rows = []
    for row in study.leading.itertuples():
        choice = study.choices[row.question, row.model]
        tests = {
            f"On {name}": with_interval(*scores)
            for name, *scores in study.transfer_scores(row.place)
        }
        for test in transfers_of(choice) if len(choice.tied) > 1 else ():
            ends = study.cells[row.cell].other_tests[test].interval(row.headline)
            tied = (rounded(score, *ends) for score in choice.range_on(test))
            tests[f"Tied layers on {study.transfers[test]}"] = " to ".join(tied)
        if tests:
            about = {"Task": row.question, "Model": row.label, "Layer": row.layer}
            score = rounded(row.score, row.low, row.high)
            rows.append(about | {"Metric": written(row.headline), "Own test": score} | tests)
    caption = "Transfer: each probe, at its chosen layer, on each further test."
    return table_from("transfer", caption, rows)
