"""Figures drawn from the scores and curves of many cells."""

from collections.abc import Iterator
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from lightprobe.metrics import HEADLINE, RATE
from lightprobe.report.agreement import agreements, dibs_of
from lightprobe.report.plot import MAX_LINES, Legend, Plot, left_out, panels, short
from lightprobe.report.study import Study, value_name
from lightprobe.report.where_plots import CURVES, along_layers, has_heads
from lightprobe.results.definitions import Definitions
from lightprobe.results.places import describe_place, is_blend
from lightprobe.results.store import natural_order
from lightprobe.results.style import DASHES, GREY, MARKERS, line_style, log_axis

MAX_PANELS = 12
CAPACITY = ("bottleneck", "hidden", "layers", "weight_decay", "dropout", "kind")


def by_layer(study: Study, question: str, means: pd.DataFrame) -> Iterator[Plot]:
    blends, means = means[means["layer"].map(is_blend)], along_layers(study, means)
    layers = means.groupby("model")["layer"].nunique()
    models = list(layers.index[layers > 1])
    if not models:
        return
    settings = list(means.groupby("setting")["dev_loss"].min().sort_values().index)
    figure, all_axes = panels(len(models[:MAX_PANELS]), sharey=True)
    legend = Legend()
    for axes, model in zip(all_axes, models, strict=False):
        own = means[means["model"] == model]
        # Where settings are few each gets a colour. Where they are many, only the best is legible.
        chosen = own.sort_values(["is_random", "dev_loss"], kind="stable").head(1)
        shown = sorted(settings, key=natural_order) if len(settings) <= 3 else [*chosen["setting"]]
        for (setting, init), line in own[own["setting"].isin(shown)].groupby(["setting", "init"]):
            index = shown.index(setting) if len(shown) > 1 else list(DASHES).index(init)
            style = line_style(index, init)
            axes.plot(line["layer"], line["score"], **style)
            band = {"color": style["color"], "alpha": 0.2, "linewidth": 0}
            axes.fill_between(line["layer"], line["low"], line["high"], **band)
            legend.add(f"{short(setting)}, {init}" if len(shown) > 1 else init, **style)
        if name := own["baseline_name"].iloc[0]:
            axes.axhline(own["baseline"].mean(), **GREY)
            legend.add(f"{name} baseline", **GREY)
        if own["text_only"].notna().any():
            style = GREY | {"color": "k", "linestyle": "--", "linewidth": 0.8}
            axes.axhline(own["text_only"].mean(), **style)
            legend.add("text only", **style)
        trained = blends.query("model == @model and not is_random")
        for blend in trained.nsmallest(1, "dev_loss").itertuples():
            axes.axhline(blend.score, color="k", linewidth=0.8)
            legend.add(f"{blend.layer} of layers", color="k", linewidth=0.8)
        ring: dict[str, Any] = {"marker": "o", "ms": 7, "mfc": "none", "color": "k", "ls": "none"}
        axes.plot(chosen["layer"], chosen["score"], **ring)
        legend.add("best on dev", **ring)
        axes.set(title=short(model), xlabel="layer")
        axes.xaxis.set_major_locator(MaxNLocator(7, integer=True))
    all_axes[0].set_ylabel(means["headline"].iloc[0])
    legend.draw(figure)
    caption = f"{question} by layer. Bands are 95% intervals, averaged over any seeds."
    caption += " Each model is at its best setting on dev." * (len(settings) > 3)
    caption += " Of a layer's heads, the best on dev is drawn." * has_heads(study)
    yield Plot("layers", caption + left_out(len(models), MAX_PANELS), figure)


def curves(study: Study, question: str, means: pd.DataFrame) -> Iterator[Plot]:
    """Figure 1 of the DIBS report."""
    chosen = study.chosen[study.chosen["question"] == question]
    rows = list(chosen.itertuples())
    defined = Definitions.stored_in(*(study.cells[row.cell] for row in rows))
    shown = [own for own in defined.curves.values() if not (own.detail_of or own.name in CURVES)]
    if not shown:
        return
    models = list(dict.fromkeys(chosen["model"]))
    figure, all_axes = panels(len(shown))
    loss = f"test loss ({study.cells[rows[0].cell]['definitions']['loss_unit']})"
    rates = {row.cell: f"{row.rate:g}" for row in rows}
    distinct, legend = sorted(set(rates.values()), key=float), Legend()
    for axes, curve in zip(all_axes, shown, strict=True):
        for row in rows:
            points, index = study.record(row)["curves"].get(curve.name), models.index(row.model)
            if points and index < MAX_LINES:
                style = line_style(index, row.init)
                axes.plot(*curve.line(points), **style)
                label = f"{short(row.model)}, {describe_place(study.cells[row.cell])}"
                label += f", rate {rates[row.cell]}" * (len(distinct) > 1)
                legend.add(label, **line_style(index))
        x_label = curve.x_label.replace(RATE, " or ".join(distinct))
        y_label = (curve.y_label or loss).replace(HEADLINE, rows[0].headline)
        axes.set(title=curve.title.partition(":")[0], xlabel=x_label, ylabel=y_label)
        if not curve.is_logarithmic:
            continue
        log_axis(axes, "x")
        if axes.dataLim.y1 > 20 * axes.dataLim.y0 > 0:
            log_axis(axes, "y")
    for init in sorted(set(chosen["init"]) - {"pretrained"}):
        legend.add(f"hollow: {init}", **line_style(0, init) | {"color": "0.3"})
    legend.draw(figure)
    caption = f"{question}. {'. '.join(curve.title for curve in shown)}"
    caption += ". Each model is at its best layer on dev, with its first seed."
    yield Plot("curves", caption + left_out(len(models), MAX_LINES), figure)


def dibs_against_mdl(study: Study, question: str, means: pd.DataFrame) -> Iterator[Plot]:
    if not (ranked := agreements(means)):
        return
    figure, [axes] = panels(1)
    size, unit = (1000, "kilobits") if means["online_bits"].max() > 5000 else (1, "bits")
    legend, many = Legend(), means["model"].nunique() > MAX_LINES
    score, rates = study.defined.metric(dibs_of(means)), sorted(means["rate"].unique())
    shapes = dict(zip(rates, cycle(MARKERS))) if len(rates) > 1 else {}
    for index, (model, own) in enumerate(
        [("pretrained", means)] if many else means.groupby("model")
    ):
        style = line_style(index) | {"linestyle": "none", "alpha": 0.85}
        for (is_random, rate), part in own.groupby(["is_random", "rate"]):
            look = style | ({"markerfacecolor": "none"} if is_random else {})
            look["marker"] = shapes.get(rate, style["marker"])
            axes.plot(part["online_bits"] / size, part[score.name], **look)
        legend.add(short(model), **style | ({"marker": "", "linestyle": "-"} if shapes else {}))
    for rate, shape in shapes.items():
        legend.add(f"rate {rate:g}", color="0.3", marker=shape, linestyle="none")
    if means["is_random"].any():
        legend.add("hollow: random", color="0.3", marker="o", fillstyle="none", linestyle="none")
    axes.set(
        xlabel=f"online code ({unit})", ylabel=score.title + f", rate {rates[0]:g}" * (not shapes)
    )
    if means[score.name].max() > 20 * means[score.name].min() > 0:
        log_axis(axes, "y")
    legend.draw(figure)
    caption = (
        f"{question}: {score.title} against the online code, a point for each model, layer and "
    )
    rhos = ", ".join(f"{own.rho:.2f}" + f" at {key}" * bool(key) for key, own in ranked.items())
    yield Plot("dibs-against-mdl", caption + f"setting. Spearman's rho: {rhos}.", figure)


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
