"""Figures drawn from the test scores of many cells."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from lightprobe.store.choice import best_first
from lightprobe.store.files import natural_order
from lightprobe.store.places import is_blend
from lightprobe.views.report.heads import along_layers, has_heads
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
from lightprobe.views.report.study import Study, value_name
from lightprobe.views.style import DASHES, GREY, line_style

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
