"""Figures of interventions: what is read beside what is used, and each one's own curve."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lightprobe.views.effects import interventions_in
from lightprobe.views.report.effects import best_read, effects_by_layer, layer_of
from lightprobe.views.report.heads import has_heads
from lightprobe.views.report.plot import (
    COLUMN,
    MAX_LINES,
    PAGE,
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
from lightprobe.views.style import GREY, line_style

MAX_MODELS = 3
MAX_CLASSES = 20
CONTROL: dict[str, Any] = {"linestyle": "--", "markerfacecolor": "white"}
CHANCE: dict[str, Any] = {"linestyle": ":", "marker": ""}
CROSS: dict[str, Any] = {"marker": "x", "color": "k", "linestyle": "none", "ms": 6, "mew": 0.7}


def read_and_used(study: Study, question: str, means: pd.DataFrame) -> Iterator[Plot]:
    """A column for each model: its probes' scores above, and each intervention under them."""
    found = _effects(study, question)
    if not found or (joined := pd.concat(found.values()))["layer"].nunique() < 2:
        return
    models, settings = (list(dict.fromkeys(joined[key])) for key in ("model", "setting"))
    columns, kinds = min(len(models), MAX_MODELS), interventions_in(*study.cells)
    size = (PAGE if columns > 1 else COLUMN, 1.45 * (1 + len(found)) + 0.4)
    figure, legend = Figure(figsize=size, layout="constrained"), Legend()
    grid = figure.subplots(1 + len(found), columns, sharex="col", sharey="row", squeeze=False)
    for (top, *others), model in zip(grid.T, models, strict=False):
        for index, setting in enumerate(settings[:MAX_LINES]):
            style, chosen = line_style(index), "model == @model and setting == @setting"
            read = joined.query(chosen).drop_duplicates("layer").sort_values("layer")
            line_with_band(top, read["layer"], read[SCORE_AND_ENDS], style)
            for axes, effects in zip(others, found.values(), strict=True):
                own = effects.query(chosen)
                for key, look in (("effect", style), ("control", style | CONTROL)):
                    values = own[[key, f"{key}_low", f"{key}_high"]]
                    line_with_band(axes, own["layer"], values, look)
                axes.plot(own["layer"], own["chance"], **style | CHANCE)
                if len(unused := own[own["verdict"] != "used"]):
                    axes.plot(unused["layer"], unused["effect"], **CROSS)
            legend.add(short(setting) or "real labels", **style)
        own = study.all_means.query("question == @question and model == @model")
        if own["baseline_name"].iloc[0]:
            top.axhline(own["baseline"].mean(), **GREY)
            legend.add(f"{own['baseline_name'].iloc[0]} baseline", **GREY)
        top.set_title(short(model))
        layer_axis(others[-1])
    legend.add("control", **line_style(0) | CONTROL | {"color": "0.3"})
    legend.add("chance", **line_style(0) | CHANCE | {"color": "0.3"})
    if (joined["verdict"] != "used").any():
        legend.add("not shown to be used", **CROSS)
    grid[0, 0].set_ylabel(f"read:\n{means['headline'].iloc[0]}")
    for axes, name in zip(grid[1:, 0], found, strict=True):
        axes.set_ylabel(f"used, by {kinds[name].doing}:\n{kinds[name].unit}")
    figure.align_ylabels()
    legend.draw(figure)
    controls = " and ".join(kinds[name].control_label for name in found)
    caption = f"{question}: how well each layer's probe reads the label, and how much the model "
    caption += f"relies on it. The control is {controls}. A clear effect is over twice chance."
    caption += " Bands are 95% intervals."
    caption += " Each layer is at its best head." * has_heads(study)
    caption += f" Only {MAX_LINES} of {len(settings)} settings are drawn." * (
        len(settings) > MAX_LINES
    )
    yield Plot("read-and-used", caption + left_out(len(models), MAX_MODELS), figure)


def steering_curve(study: Study, question: str, means: pd.DataFrame) -> Iterator[Plot]:
    if (effects := _effects(study, question).get("steer")) is None:
        return
    figure, (shift, flips) = panels(2)
    legend, rows = Legend(), list(best_read(effects).itertuples())
    for index, row in enumerate(rows[:MAX_LINES]):
        points, style = (
            study.cells[row.cell]["interventions"]["steer"]["strengths"],
            line_style(index),
        )
        for axes, keys in ((shift, "effect_bits control_bits"), (flips, "flipped control_flipped")):
            for key, look in zip(keys.split(), (style, style | CONTROL), strict=True):
                own = [point for point in points if point[key] is not None]
                line_with_band(axes, [point["strength"] for point in own], _columns(own, key), look)
        legend.add(_label(study, row), **style)
    legend.add("a random direction", **line_style(0) | CONTROL | {"color": "0.3"})
    shift.set(xlabel="strength", ylabel="shift of the answer (bits)")
    flips.set(xlabel="strength", ylabel="share of answers flipped", ylim=(-0.04, 1.04))
    legend.draw(figure)
    caption = f"{question}: steering towards the other class, at the layer that is read best on "
    caption += "dev. Strength 1 moves one class's mean onto the other's, along the probe."
    yield Plot("steering", caption + left_out(len(rows), MAX_LINES), figure)


def damage_by_class(study: Study, question: str, means: pd.DataFrame) -> Iterator[Plot]:
    if (effects := _effects(study, question).get("erase")) is None:
        return
    worst = effects.loc[effects.groupby("model")["effect"].idxmax()].head(MAX_MODELS)
    found = [study.cells[cell]["interventions"]["erase"]["by_class"] for cell in worst["cell"]]
    if not all(found):
        return
    figure, all_axes = panels(len(found), 0.11 * min(max(map(len, found)), MAX_CLASSES) + 0.6)
    legend = Legend()
    for axes, row, by_class in zip(all_axes, worst.itertuples(), found, strict=True):
        names = sorted(by_class, key=lambda name: -by_class[name]["tokens"])[:MAX_CLASSES]
        names.sort(key=lambda name: by_class[name]["damage_bits"])
        for key, label, look in (
            ("damage_bits", "label erased", line_style(0)),
            ("control_damage_bits", "shuffled labels erased", line_style(1) | CONTROL),
        ):
            values, low, high = _columns([by_class[name] for name in names], key).T
            axes.hlines(range(len(names)), low, high, color=look["color"], linewidth=0.8)
            axes.plot(values, range(len(names)), **look | {"linestyle": "none"})
            legend.add(label, **look | {"linestyle": "none"})
        ticks = [f"{short(name, 14)} ({by_class[name]['tokens']:,})" for name in names]
        axes.set_yticks(range(len(names)), ticks)
        axes.axvline(0, **GREY)
        axes.set(title=_label(study, row), xlabel="added loss (bits per token)")
        axes.set_ylim(-0.7, len(names) - 0.3)
    legend.draw(figure)
    caption = f"{question}: the damage of erasing by the class of the word that is predicted, "
    caption += "with its count of tokens, at the layer where it is largest. Bars are 95% intervals."
    yield Plot("damage-by-class", caption, figure)


def _effects(study: Study, question: str) -> dict[str, pd.DataFrame]:
    found = {name: effects_by_layer(study, name) for name in interventions_in(*study.cells)}
    own = {name: rows[rows["question"] == question] for name, rows in found.items()}
    return {name: rows for name, rows in own.items() if len(rows)}


def _columns(points: Sequence[Mapping[str, Any]], key: str) -> np.ndarray:
    """[points, 3]: each value, and the two ends of its interval."""
    return np.array([[own[key], *own["intervals"][key]] for own in points]).reshape(-1, 3)


def _label(study: Study, row: Any) -> str:
    return ", ".join(filter(None, [short(row.model, 20), short(row.setting), layer_of(study, row)]))
