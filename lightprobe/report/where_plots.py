"""Figures of where a label lies: in which heads, which layers of a mix, and how few units."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
from matplotlib.ticker import MaxNLocator

from lightprobe.config.schema import MIX
from lightprobe.report.plot import MAX_LINES, Legend, Plot, left_out, panels, short
from lightprobe.report.study import Study
from lightprobe.results.places import describe_place, is_blend
from lightprobe.results.style import GREY, line_style, log_axis

CURVES = (MIX, "neurons")
"""Those that have a figure of their own here."""
MAX_MAPS = 6
RING: dict[str, Any] = {"marker": "o", "ms": 7, "mfc": "none", "color": "#D55E00", "ls": "none"}


def _heads(study: Study, means: pd.DataFrame) -> pd.Series:
    """For each row, the head that it reads, or NaN."""
    return pd.to_numeric(means["cell"].map(study.frame["backbone.head"]))


def has_heads(study: Study) -> bool:
    return bool(study.frame["backbone.head"].nunique() > 1)


def _without_head(settings: pd.Series) -> pd.Series:
    return settings.str.replace(r"(^|, )backbone\.head=\w+", "", regex=True).str.removeprefix(", ")


def along_layers(study: Study, means: pd.DataFrame) -> pd.DataFrame:
    """The rows that a line over the layers joins: no blend, and each layer's best `head` on dev.

    Head 3 of one layer has nothing to do with head 3 of the next.
    """
    means = means.assign(head=_heads(study, means))[~means["layer"].map(is_blend)].infer_objects()
    if means["head"].nunique() < 2:
        return means
    means = means.assign(setting=_without_head(means["setting"]))
    ranked = means.sort_values(["is_random", "dev_loss"], kind="stable")
    place = ["model", "setting", "layer"]
    return means.merge(ranked.drop_duplicates(place)[[*place, "head"]]).sort_values("layer")


def head_map(study: Study, question: str, means: pd.DataFrame) -> Iterator[Plot]:
    means = means.assign(head=_heads(study, means))[~means["layer"].map(is_blend)].dropna(
        subset="head"
    )
    others = _without_head(means["setting"])
    maps = []
    for _, own in means.assign(others=others).groupby("model"):
        if own["head"].nunique() > 1:
            best = own.sort_values(["is_random", "dev_loss"], kind="stable").iloc[0]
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
    legend = Legend()
    legend.add("best on dev", **RING)
    legend.draw(figure)
    caption = (
        f"{question}: each head's test score. Report the ringed head, which was chosen on dev: "
        "the brightest of many owes some of its score to luck."
    )
    yield Plot("heads", caption + left_out(len(maps), MAX_MAPS), figure)


def mix_weights(study: Study, question: str, means: pd.DataFrame) -> Iterator[Plot]:
    mixes = means[means["layer"] == MIX].sort_values(["is_random", "dev_loss"], kind="stable")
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
    axes.set(xlabel="layer", ylabel="weight", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(7, integer=True))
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
    legend = Legend()
    for axes, row in zip(all_axes, rows, strict=False):
        record = study.record(row)
        points = pd.DataFrame(record["curves"]["neurons"])
        for index, (key, label) in enumerate({"score": "best", "random": "random"}.items()):
            axes.plot(points["units"], points[key], **line_style(index))
            legend.add(f"{label} units", **line_style(index))
        band = {"color": line_style(0)["color"], "alpha": 0.2, "linewidth": 0}
        axes.fill_between(points["units"], points["low"], points["high"], **band)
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
