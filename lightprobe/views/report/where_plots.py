"""Figures of where a label lies: in which heads, which layers of a mix, and how few units."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
from matplotlib.ticker import MaxNLocator

from lightprobe.config.schema import MIX
from lightprobe.store.choice import best_first
from lightprobe.store.places import describe_place, is_blend
from lightprobe.views.report.heads import heads_of, without_head
from lightprobe.views.report.plot import (
    MAX_LINES,
    SCORE_AND_ENDS,
    Legend,
    Plot,
    layer_axis,
    left_out,
    line_with_band,
    panels,
    short,
)
from lightprobe.views.report.study import Study
from lightprobe.views.style import GREY, line_style, log_axis

CURVES = (MIX, "neurons")
"""Those that have a figure of their own here."""
MAX_MAPS = 6
RING: dict[str, Any] = {"marker": "o", "ms": 7, "mfc": "none", "color": "#D55E00", "ls": "none"}


def head_map(study: Study, question: str, means: pd.DataFrame) -> Iterator[Plot]:
    means = means.assign(head=heads_of(study, means))[~means["layer"].map(is_blend)].dropna(
        subset="head"
    )
    others = without_head(means["setting"])
    maps = []
    for _, own in means.assign(others=others).groupby("model"):
        if own["head"].nunique() > 1:
            best = best_first(own).iloc[0]
            rivals = own[own["others"] == best["others"]].groupby("label")
            maps += [(rows, best) for _, rows in rivals]
    if not maps:
        return
    drawn, headline = maps[:MAX_MAPS], means["headline"].iloc[0]
    scores = pd.concat([rows["score"] for rows, _ in drawn])
    height = min(max(0.14 * max(rows["layer"].nunique() for rows, _ in drawn), 1.5), 4) + 0.3
    figure, all_axes = panels(len(drawn), height)
    colours = "viridis_r" if study.defined.metric(headline).lower_is_better else "viridis"
    for axes, (rows, best) in zip(all_axes, drawn, strict=True):
        grid = rows.astype({"layer": int, "head": int}).pivot_table("score", "layer", "head")
        layers, heads = (range(min(own), max(own) + 1) for own in grid.axes)
        image = axes.imshow(
            grid.reindex(index=layers, columns=heads),
            colours,
            vmin=scores.min(),
            vmax=scores.max(),
            aspect="auto",
            origin="lower",
            extent=[end - 0.5 for own in (heads, layers) for end in (own.start, own.stop)],
        )
        axes.plot(best["head"], best["layer"], **RING | {"mew": 1.5})
        axes.set(title=short(rows["label"].iloc[0]), xlabel="head", ylabel="layer")
        axes.grid(visible=False)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(12, integer=True, min_n_ticks=1))
    figure.colorbar(image, ax=all_axes, label=headline)
    Legend({"chosen": RING}).draw(figure)
    caption = (
        f"{question}: each head's test score. The ringed head was chosen. Report the findings' "
        "score for it: the brightest of many owes some of its score to luck."
    )
    yield Plot("heads", caption + left_out(len(maps), MAX_MAPS), figure)


def mix_weights(study: Study, question: str, means: pd.DataFrame) -> Iterator[Plot]:
    mixes = best_first(means[means["layer"] == MIX])
    best = mixes.drop_duplicates("model")[["model", "setting"]].head(MAX_LINES)
    if best.empty:
        return
    figure, [axes] = panels(1)
    legend, models = Legend(), sorted(best["model"])
    for row in mixes.merge(best).itertuples():
        record, style = study.record(row), line_style(models.index(row.model), row.init)
        points, centre = pd.DataFrame(record["curves"][MIX]), record["metrics"]["centre_of_gravity"]
        axes.plot(points["layer"], points["weight"], **style)
        axes.axvline(centre, color=style["color"], linestyle=style["linestyle"], linewidth=0.6)
        legend.add(f"{short(row.label)}: centre {centre:.1f}", **style)
    if len(models) == 1:
        axes.axhline(1 / len(points), **GREY)
        legend.add("equal weights", **GREY)
    axes.set(ylabel="weight", ylim=(0, None))
    layer_axis(axes)
    legend.draw(figure)
    caption = (
        f"{question}: the learned weight of each layer, with the first seed. An upright line is "
        "the centre of gravity."
    )
    yield Plot("mix", caption + left_out(mixes["model"].nunique(), MAX_LINES), figure)


def few_units(study: Study, question: str, means: pd.DataFrame) -> Iterator[Plot]:
    leading = study.leading[study.leading["question"] == question].itertuples()
    rows = [row for row in leading if "neurons" in study.record(row)["curves"]]
    if not rows:
        return
    figure, all_axes = panels(len(rows[:MAX_MAPS]), sharey=True)
    legend = Legend({"best units": line_style(0), "random units": line_style(1)})
    for axes, row in zip(all_axes, rows, strict=False):
        record = study.record(row)
        points = pd.DataFrame(record["curves"]["neurons"])
        line_with_band(axes, points["units"], points[SCORE_AND_ENDS], line_style(0))
        axes.plot(points["units"], points["random"], **line_style(1))
        axes.axhline(record["metrics"][row.headline], color="k", linewidth=0.8)
        legend.add("all units", color="k", linewidth=0.8)
        if row.baseline_name:
            axes.axhline(row.baseline, **GREY)
            legend.add(f"{row.baseline_name} baseline", **GREY)
        place = describe_place(study.cells[row.cell])
        axes.set(title=f"{short(row.label, 20)}, {place}", xlabel="units")
        log_axis(axes, "x")
        axes.set_xticks(points["units"])
    all_axes[0].set_ylabel(rows[0].headline)
    legend.draw(figure)
    caption = (
        f"{question}: the test score from a few units, ranked on training data, with the first "
        "seed. The band is the 95% interval."
    )
    yield Plot("neurons", caption + left_out(len(rows), MAX_MAPS), figure)
