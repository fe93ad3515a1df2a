"""Studies over attention heads, in which each layer is stood for by its best head."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from lightprobe.config.schema import MIX
from lightprobe.store.choice import best_first
from lightprobe.store.files import natural_order
from lightprobe.store.result import describe_place, is_blend
from lightprobe.store.study import Study, value_name
from lightprobe.views.drawing import (
    DASHES,
    GREY,
    MAX_LINES,
    SCORE_AND_ENDS,
    Legend,
    Plot,
    layer_axis,
    left_out,
    line_style,
    line_with_band,
    log_axis,
    panels,
    short,
)


def heads_of(study: Study, means: pd.DataFrame) -> pd.Series:
    """For each row, the head that it reads, or NaN."""
    return pd.to_numeric(means["cell"].map(study.frame["backbone.head"]))


def has_heads(study: Study) -> bool:
    return bool(study.frame["backbone.head"].nunique() > 1)


def without_head(settings: pd.Series) -> pd.Series:
    return settings.str.replace(r"(^|, )backbone\.head=\w+", "", regex=True).str.removeprefix(", ")


def along_layers(study: Study, means: pd.DataFrame) -> pd.DataFrame:
    """The rows that a line over the layers joins: no blend, and each layer's best `head`.

    Head 3 of one layer has nothing to do with head 3 of the next.
    """
    means = means.assign(head=heads_of(study, means))[~means["layer"].map(is_blend)].infer_objects()
    if means["head"].nunique() < 2:
        return means
    means = means.assign(setting=without_head(means["setting"]))
    ranked = best_first(means)
    place = ["model", "setting", "layer"]
    return means.merge(ranked.drop_duplicates(place)[[*place, "head"]]).sort_values("layer")


MAX_PANELS = 12
TIED = {"marker": "s", "ms": 4.5, "mew": 0.6}
CAPACITY = ("bottleneck", "hidden", "layers", "weight_decay", "dropout", "kind")


def by_layer(study: Study, question: str, means: pd.DataFrame) -> Iterator[Plot]:
    blends, means = means[means["layer"].map(is_blend)], along_layers(study, means)
    layers = means.groupby("model")["layer"].nunique()
    models = list(layers.index[layers > 1])
    if not models:
        return
    settings = list(means["setting"].unique())
    figure, all_axes = panels(len(models[:MAX_PANELS]), sharey=True)
    legend = Legend()
    for axes, model in zip(all_axes, models, strict=False):
        own = means[means["model"] == model]
        # Where settings are few each gets a colour. Where they are many, only the best is legible.
        chosen = best_first(own).head(1)
        shown = sorted(settings, key=natural_order) if len(settings) <= 3 else [*chosen["setting"]]
        for (setting, init), line in own[own["setting"].isin(shown)].groupby(["setting", "init"]):
            index = shown.index(setting) if len(shown) > 1 else list(DASHES).index(init)
            style = line_style(index, init)
            line_with_band(axes, line["layer"], line[SCORE_AND_ENDS], style)
            legend.add(f"{short(setting)}, {init}" if len(shown) > 1 else init, **style)
        if name := own["baseline_name"].iloc[0]:
            axes.axhline(own["baseline"].mean(), **GREY)
            legend.add(f"{name} baseline", **GREY)
        if own["text_only"].notna().any():
            style = GREY | {"color": "k", "linestyle": "--", "linewidth": 0.8}
            axes.axhline(own["text_only"].mean(), **style)
            legend.add("text only", **style)
        trained = blends.query("model == @model and not is_random")
        for blend in best_first(trained).head(1).itertuples():
            axes.axhline(blend.score, color="k", linewidth=0.8)
            legend.add(f"{blend.layer} of layers", color="k", linewidth=0.8)
        ring: dict[str, Any] = {"marker": "o", "ms": 7, "mfc": "none", "color": "k", "ls": "none"}
        axes.plot(chosen["layer"], chosen["score"], **ring)
        legend.add("chosen", **ring)
        choice = study.choices[question, model]
        tied = {candidate[0].results["id"] for candidate in choice.tied}
        is_tied = own["cell"].map(study.frame["cell"]).isin(tied) & own["control"].eq("")
        others = own[is_tied & own["setting"].isin(shown)].drop(chosen.index, errors="ignore")
        if len(others):
            axes.plot(others["layer"], others["score"], **ring | TIED)
            legend.add("tied with it", **ring | TIED)
        axes.set_title(short(model))
        layer_axis(axes)
    all_axes[0].set_ylabel(means["headline"].iloc[0])
    legend.draw(figure)
    caption = f"{question} by layer. Bands are 95% intervals, averaged over any seeds."
    if any(study.choices[question, model].is_led_by_nested for model in models):
        caption += " Each point is one layer's own score. The findings give the nested score."
    if len(settings) > 3:
        caption += " Each model is at its best setting."
    if has_heads(study):
        caption += " Of a layer's heads, the best is drawn."
    yield Plot("layers", caption + left_out(len(models), MAX_PANELS), figure)


def selectivity(study: Study, question: str, means: pd.DataFrame) -> Iterator[Plot]:
    if "selectivity" not in means:
        return
    probes = study.probes.query("question == @question and not is_random and not is_earlier")
    cells = study.frame.loc[probes["cell"]].dropna(subset="selectivity")
    keys = [f"probe.{key}" for key in CAPACITY if cells[f"probe.{key}"].nunique(dropna=False) > 1]
    if not keys:
        return
    figure, all_axes = panels(len(keys), sharey=True)
    legend = Legend()
    lines = {"accuracy": "accuracy", "control.word_type.accuracy": "control accuracy"}
    for axes, key in zip(all_axes, keys, strict=True):
        groups = cells.groupby(key, dropna=False)
        for index, (column, label) in enumerate((lines | {"selectivity": "selectivity"}).items()):
            values = groups[column].mean()
            axes.plot(values.to_numpy(), **line_style(index))
            legend.add(label, **line_style(index))
        _some_ticks(axes, [value_name(value) for value in values.index])
        axes.set(xlabel=key)
    legend.draw(figure)
    caption = f"{question}: selectivity against the probe's capacity. Each point is the mean of "
    yield Plot("selectivity", caption + "the cells with that value.", figure)


def by_position(study: Study, question: str, means: pd.DataFrame) -> Iterator[Plot]:
    """Figure 4 of Hiraoka and Okazaki (2024)."""
    rows = list(study.leading.query("question == @question and task == 'character'").itertuples())
    if not rows:
        return
    figure, all_axes = panels(2, sharey=True)
    legend = Legend()
    for axes, (sign, title) in zip(all_axes, {1: "forward", -1: "backward"}.items(), strict=True):
        for index, row in enumerate(rows[:MAX_LINES]):
            heads = {int(k): x for k, x in study.record(row)["heads"].items() if sign * int(k) > 0}
            style = line_style(index)
            axes.plot([*heads], [x["metrics"]["accuracy"] for x in heads.values()], **style)
            majority = [x["baselines"]["majority"] for x in heads.values()]
            axes.plot([*heads], majority, **GREY | {"color": style["color"]})
            legend.add(short(row.label), **style)
        axes.set(title=title, xlabel="position")
        axes.xaxis.set_major_locator(MaxNLocator(10, integer=True))
    all_axes[0].set(ylabel="accuracy", ylim=(0, 1.02))
    legend.add("majority baseline", **GREY)
    legend.draw(figure)
    caption = f"{question}: accuracy by the character's position, from the start and from the end."
    yield Plot("positions", caption + left_out(len(rows), MAX_LINES), figure)


def _some_ticks(axes: Any, labels: list[str], most: int = 7) -> None:
    places = np.unique(np.linspace(0, len(labels) - 1, most).round().astype(int))
    axes.set_xticks(places, [labels[place] for place in places])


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
