"""A study's interventions as rows, sentences and a table."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lightprobe.store.choice import STANDING, best_first
from lightprobe.store.study import Study
from lightprobe.views.drawing import (
    COLUMN,
    GREY,
    MAX_LINES,
    PAGE,
    SCORE_AND_ENDS,
    Legend,
    Plot,
    layer_axis,
    left_out,
    line_style,
    line_with_band,
    panels,
    short,
)
from lightprobe.views.report.layers import along_layers, has_heads
from lightprobe.views.terminal import number
from lightprobe.views.text import describe_layers, interventions_in

PLACE = ["question", "model", "setting", "layer"]


def effects_of(study: Study, name: str) -> pd.DataFrame:
    """A row for each place with this intervention: means over seeds, and the first's `cell`."""
    kind, rows = interventions_in(*study.cells)[name], []
    for row in study.probes[study.probes["control"] == ""].to_dict("records"):
        if own := study.cells[row["cell"]].get("interventions", {}).get(name):
            found = {key: row[key] for key in (*PLACE, "cell", "score", "low", "high", *STANDING)}
            for column, key in (("effect", kind.effect), ("control", kind.control)):
                low, high = own["intervals"][key]
                found |= {column: own[key], f"{column}_low": low, f"{column}_high": high}
            rows.append(found | {"chance": own["chance_bits"], "verdict": own["verdict"]})
    groups = pd.DataFrame(rows).groupby(PLACE)
    verdicts = groups["verdict"].agg(lambda own: " or ".join(dict.fromkeys(own)))
    means = groups.mean(numeric_only=True).assign(cell=groups["cell"].first(), verdict=verdicts)
    return means.reset_index()


def effects_by_layer(study: Study, name: str) -> pd.DataFrame:
    """The same, with only each layer's best head."""
    questions = effects_of(study, name).assign(is_random=False).groupby("question")
    return pd.concat([along_layers(study, own) for _, own in questions], ignore_index=True)


def best_read(effects: pd.DataFrame) -> pd.DataFrame:
    """Of each model and setting, the row of the best probe. The best of those come first."""
    return best_first(effects.assign(is_random=False)).drop_duplicates(PLACE[:3])


def layer_of(study: Study, row: Any) -> str:
    head = study.cells[row.cell]["config"]["backbone"].get("head")
    return f"layer {row.layer}" + f", head {head}" * (
        head is not None and "head=" not in row.setting
    )


def effect_findings(study: Study, most: int) -> Iterator[tuple[str, str]]:
    """Each question with a finding, for its `most` best models and settings."""
    for name, kind in interventions_in(*study.cells).items():
        effects = effects_by_layer(study, name)
        ranked = best_read(effects)
        for row in ranked.groupby("question").head(most).sort_index().itertuples():
            place = ", ".join(filter(None, [row.model, row.setting, layer_of(study, row)]))
            text = f"{place}: {kind.finding(study.cells[row.cell]['interventions'][name])}"
            layers = effects[
                (effects[PLACE[:3]] == [row.question, row.model, row.setting]).all(axis=1)
            ]
            if len(layers) > 1:
                text += f" {describe_layers(name, [study.cells[n] for n in layers['cell']])}"
            text += " These are from the first seed." * (study.frame["seed"].nunique() > 1)
            yield row.question, text


def effect_tables(study: Study) -> Iterator[tuple[str, str, list[dict[str, Any]]]]:
    """The name, caption and rows of a table for each intervention."""
    for name, kind in interventions_in(*study.cells).items():
        rows = [
            {key.capitalize(): row[key] for key in PLACE[1:]}
            | {"Task": row["question"], "Probe's score": row["score"]}
            | {
                column.capitalize(): "{} ({} to {})".format(
                    *(number(row[column + end]) for end in ("", "_low", "_high"))
                )
                for column in ("effect", "control")
            }
            | {"Chance": row["chance"], "Verdict": row["verdict"]}
            for row in effects_of(study, name).to_dict("records")
        ]
        caption = f"{kind.doing.capitalize()}: the {kind.unit}, with 95% intervals, beside its "
        caption += f"control ({kind.control_label}). A clear effect is over twice chance."
        yield name, caption, rows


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
