"""How probes do on other data than their own."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lightprobe.store.choice import best_first
from lightprobe.store.study import Study
from lightprobe.views.drawing import (
    COLUMN,
    GREY,
    MAX_LINES,
    PAGE,
    Legend,
    Plot,
    layer_axis,
    line_style,
    line_with_band,
    panels,
    short,
)
from lightprobe.views.report.layers import along_layers

MAX_ROWS = 20


def transfer_by_layer(study: Study, question: str, means: pd.DataFrame) -> Iterator[Plot]:
    if (means := along_layers(study, means)).empty:
        return
    best = best_first(means).iloc[0]
    own = means[
        (means[["model", "init", "setting"]] == [best.model, best.init, best.setting]).all(axis=1)
    ]
    tests = {
        test: name
        for test, name in study.transfers.items()
        if own[test].notna().any() and not study.is_own_test(best.cell, test)
    }
    if len(own) < 2 or not tests:
        return
    figure, [axes] = panels(1)
    legend = Legend()
    for index, (test, name) in enumerate([("score", "own test"), *tests.items()][:MAX_LINES]):
        ends = [f"{test}.{end}" if index else end for end in ("low", "high")]
        line_with_band(axes, own["layer"], own[[test, *ends]], line_style(index))
        legend.add(short(name), **line_style(index))
    if best.headline == "auroc":
        axes.axhline(0.5, **GREY)
        legend.add("chance", **GREY)
    axes.set(title=short(best.label), ylabel=best.headline)
    layer_axis(axes)
    legend.draw(figure)
    caption = f"{question}: each layer's probe on further tests. Bands are 95% intervals."
    yield Plot("transfer", caption, figure)


def transfer_matrices(study: Study) -> Iterator[Plot]:
    """For each model that was trained on several data sets and tested on several."""
    for count, ((label, headline), rows) in enumerate(
        study.leading.groupby(["label", "headline"]), 1
    ):
        scores = rows[list(study.transfers)].set_axis(rows["question"])
        scores = scores.dropna(how="all").dropna(axis=1, how="all").iloc[:MAX_ROWS, :MAX_ROWS]
        if min(scores.shape) < 2:
            continue
        names = [
            short(own.rpartition("=")[2] if own.count("=") == 1 else own) for own in scores.index
        ]
        order = list(study.transfers.values())
        scores = scores.set_axis(names).iloc[
            np.argsort([[*order, x].index(x) for x in names], kind="stable")
        ]
        width = COLUMN if scores.shape[1] <= 4 else PAGE
        figure = Figure(figsize=(width, 1.5 + 0.5 * len(scores)), layout="constrained")
        axes = figure.subplots()
        # An AUROC's colours turn at chance, so that a reversed probe stands out.
        colours, least = ("RdBu", 0) if headline == "auroc" else ("Blues", None)
        image = axes.imshow(
            scores, cmap=colours, vmin=least, vmax=None if least is None else 1, aspect="auto"
        )
        for (y, x), value in np.ndenumerate(scores.to_numpy()):
            if np.isfinite(value):
                is_dark = sum(image.cmap(image.norm(value))[:3]) < 1.5
                axes.text(x, y, f"{value:.2f}", ha="center", va="center", c="w" if is_dark else "k")
        tests = [short(study.transfers[test]) for test in scores.columns]
        axes.set_xticks(range(len(tests)), tests, rotation=30, ha="right")
        axes.set_yticks(range(len(scores)), list(scores.index))
        axes.set(xlabel="tested on", ylabel="trained on")
        axes.grid(False)
        axes.set_title(headline)
        caption = f"Transfer of {label}: the {headline} of each probe at its chosen layer."
        yield Plot(f"transfer-matrix-{count}", caption, figure)
