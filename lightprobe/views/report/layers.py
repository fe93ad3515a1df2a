"""Figures of where a label lies: in which layers and heads, how few units, how small a probe."""

from collections.abc import Iterator
from itertools import cycle

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from lightprobe.config.schema import MIX
from lightprobe.metrics import written
from lightprobe.store.choice import best_first
from lightprobe.store.files import natural_order
from lightprobe.store.result import COLUMN, describe_place, is_mix
from lightprobe.store.study import value_name
from lightprobe.views.drawing import (
    COLOURS,
    GREY,
    INIT_DASHES,
    MAX_LINES,
    MAX_PANELS,
    SCORE_AND_INTERVAL,
    Plot,
    Style,
    baseline_line,
    layer_axis,
    left_out,
    legend_below,
    line_style,
    line_with_band,
    log_axis,
    panels,
    short,
)
from lightprobe.views.report.question import (
    Question,
    along_layers,
    has_heads,
    with_heads,
    without_head,
)

MAX_MAPS = 6
FEW_SETTINGS = 3
CHOSEN: Style = {"marker": "o", "ms": 7, "mfc": "none", "color": "k", "ls": "none"}
TIED: Style = CHOSEN | {"marker": "s", "ms": 4.5, "mew": 0.6}
BASELINE_DASHES = ("-.", (0, (1, 3)), (0, (8, 3)), (0, (5, 2, 1, 2, 1, 2)))
LEVEL: Style = {"color": "k", "linewidth": 0.8}
CAPACITY = ("bottleneck", "hidden", "layers", "weight_decay", "dropout", "kind")
SELECTIVITY_LINES = {
    "accuracy": "accuracy",
    "control.word_type.accuracy": "control accuracy",
    "selectivity": "selectivity",
}
MAX_TICKS = 7


def by_layer(question: Question) -> Iterator[Plot]:
    study = question.study
    means = along_layers(study, question.means)
    layers = means.groupby("model")["layer"].nunique()
    if not (models := list(layers.index[layers > 1])):
        return
    settings = sorted(means["setting"].unique(), key=natural_order)
    # Colour can tell models apart only if it is not needed for a few settings.
    is_shared = 1 < len(models) <= MAX_LINES and not 1 < len(settings) <= FEW_SETTINGS
    if is_shared:
        figure, all_axes = panels(1, height=2)
    else:
        figure, all_axes = panels(len(models[:MAX_PANELS]), sharey=True)
    for index, model in enumerate(models[:MAX_PANELS]):
        axes, colour = (all_axes[0], index) if is_shared else (all_axes[index], None)
        _draw_model(axes, question, means[means["model"] == model], settings, colour)
    all_axes[0].set_ylabel(written(question.headline))
    legend_below(figure, first={short(label, 40) for label in means["label"]})
    caption = f"{question.name} by layer. Bands are 95% intervals, averaged over any seeds."
    if any(study.choices[question.name, model].is_led_by_nested for model in models):
        caption += " Each point is one layer's own score. The findings give the nested score."
    if len(settings) > FEW_SETTINGS:
        caption += " Each model is at its best setting."
    if has_heads(study):
        caption += " Of a layer's heads, the best is drawn."
    yield Plot("layers", caption + left_out(len(models), MAX_PANELS), figure)


def _draw_model(
    axes: Axes, question: Question, rows: pd.DataFrame, settings: list[str], colour: int | None
) -> None:
    """Where settings are few each gets a colour. Where they are many, only the best is legible.

    In a panel that models share, each has its `colour`.
    """
    study, model, chosen = question.study, rows["model"].iloc[0], best_first(rows).head(1)
    shown = settings if len(settings) <= FEW_SETTINGS else [*chosen["setting"]]
    drawn = rows[rows["setting"].isin(shown)]
    for (setting, init), line in drawn.groupby(["setting", "init"]):
        index = shown.index(setting) if len(shown) > 1 else list(INIT_DASHES).index(init)
        label = f"{short(setting)}, {init}" if len(shown) > 1 else init
        if colour is not None:
            index, label = colour, short(line["label"].iloc[0], 40)
        line_with_band(
            axes, line["layer"], line[SCORE_AND_INTERVAL], line_style(index, init), label
        )
    baseline_line(axes, rows)
    if rows["text_only"].notna().any():
        axes.axhline(rows["text_only"].mean(), label="text only", linestyle="--", **LEVEL)
    cell = study.cells[chosen["cell"].iloc[0]]
    whose = "" if colour is None else f"{short(model)}: "
    level = LEVEL if colour is None else LEVEL | {"color": COLOURS[colour]}
    for name, dashes in zip(cell.other_baselines, cycle(BASELINE_DASHES)):
        if name in cell.baselines:
            label = whose + short(name.removeprefix(COLUMN))
            axes.axhline(cell.baselines[name], label=label, linestyle=dashes, **level)
    trained = question.means.query("model == @model and not is_random")
    for mix in best_first(trained[trained["layer"].map(is_mix).astype(bool)]).head(1).itertuples():
        axes.axhline(mix.score, label=f"{whose}{mix.layer} of layers", **level)
    axes.plot(chosen["layer"], chosen["score"], label="chosen", **CHOSEN)
    tied = {candidate[0].results.id for candidate in study.choices[question.name, model].tied}
    is_tied = drawn["cell"].map(study.frame["cell"]).isin(tied) & drawn["control"].eq("")
    if len(others := drawn[is_tied].drop(chosen.index, errors="ignore")):
        axes.plot(others["layer"], others["score"], label="tied with it", **TIED)
    axes.set_title(short(model if colour is None else question.name, 44))
    layer_axis(axes)


def head_map(question: Question) -> Iterator[Plot]:
    means = with_heads(question.study, question.means).dropna(subset="head")
    maps = []
    for _, of_model in means.assign(setting=without_head(means["setting"])).groupby("model"):
        if of_model["head"].nunique() > 1:
            best = best_first(of_model).iloc[0]
            by_init = of_model[of_model["setting"] == best["setting"]].groupby("label")
            maps += [(rows, best) for _, rows in by_init]
    if not (drawn := maps[:MAX_MAPS]):
        return
    scores = pd.concat([rows["score"] for rows, _ in drawn])
    height = min(max(0.14 * max(rows["layer"].nunique() for rows, _ in drawn), 1.5), 4) + 0.3
    figure, all_axes = panels(len(drawn), height)
    is_reversed = question.study.defined.metric(question.headline).lower_is_better
    ring: Style = CHOSEN | {"color": COLOURS[1]}
    for axes, (rows, best) in zip(all_axes, drawn, strict=True):
        grid = rows.astype({"layer": int, "head": int}).pivot_table("score", "layer", "head")
        layers, heads = (range(min(axis), max(axis) + 1) for axis in grid.axes)
        image = axes.imshow(
            grid.reindex(index=layers, columns=heads),
            "viridis_r" if is_reversed else "viridis",
            vmin=scores.min(),
            vmax=scores.max(),
            aspect="auto",
            origin="lower",
            extent=(heads.start - 0.5, heads.stop - 0.5, layers.start - 0.5, layers.stop - 0.5),
        )
        axes.plot(best["head"], best["layer"], mew=1.5, **ring)
        axes.set(title=short(rows["label"].iloc[0]), xlabel="head", ylabel="layer")
        axes.grid(visible=False)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(12, integer=True, min_n_ticks=1))
    figure.colorbar(image, ax=all_axes, label=written(question.headline))
    legend_below(figure, {"chosen": ring})
    caption = (
        f"{question.name}: each head's test score. The ringed head was chosen. Report the "
        "findings' score for it: the brightest of many owes some of its score to luck."
    )
    yield Plot("heads", caption + left_out(len(maps), MAX_MAPS), figure)


def mix_weights(question: Question) -> Iterator[Plot]:
    mixes = best_first(question.means[question.means["layer"] == MIX])
    best = mixes.drop_duplicates("model")[["model", "setting"]].head(MAX_LINES)
    if not (models := sorted(best["model"])):
        return
    figure, [axes] = panels(1)
    for row in mixes.merge(best).itertuples():
        probe, style = question.study.record(row), line_style(models.index(row.model), row.init)
        points, centre = pd.DataFrame(probe.curves[MIX]), probe.metrics["centre_of_gravity"]
        label = f"{short(row.label)}: centre {centre:.1f}"
        axes.plot(points["layer"], points["weight"], label=label, **style)
        axes.axvline(centre, color=style["color"], linestyle=style["linestyle"], linewidth=0.6)
    if len(models) == 1:
        axes.axhline(1 / len(points), label="equal weights", **GREY)
    axes.set(ylabel="weight", ylim=(0, None))
    layer_axis(axes)
    legend_below(figure)
    caption = (
        f"{question.name}: the learned weight of each layer, with the first seed. An upright line "
        "is the centre of gravity."
    )
    yield Plot("mix", caption + left_out(mixes["model"].nunique(), MAX_LINES), figure)


def few_units(question: Question) -> Iterator[Plot]:
    study = question.study
    rows = [row for row in question.leading.itertuples() if "neurons" in study.record(row).curves]
    if not rows:
        return
    figure, all_axes = panels(len(rows[:MAX_MAPS]), sharey=True)
    for axes, row in zip(all_axes, rows, strict=False):
        probe = study.record(row)
        points = pd.DataFrame(probe.curves["neurons"])
        line_with_band(
            axes, points["units"], points[SCORE_AND_INTERVAL], line_style(0), "best units"
        )
        axes.plot(points["units"], points["random"], label="random units", **line_style(1))
        axes.axhline(probe.metrics[row.headline], label="all units", **LEVEL)
        baseline_line(axes, question.leading.loc[[row.Index]])
        place = describe_place(study.cells[row.cell])
        axes.set(title=f"{short(row.label, 20)}, {place}", xlabel="units")
        log_axis(axes, "x")
        axes.set_xticks(points["units"])
    all_axes[0].set_ylabel(written(question.headline))
    legend_below(figure)
    caption = (
        f"{question.name}: the test score from a few units, ranked on training data, with the "
        "first seed. The band is the 95% interval."
    )
    yield Plot("neurons", caption + left_out(len(rows), MAX_MAPS), figure)


def selectivity(question: Question) -> Iterator[Plot]:
    """As in Hewitt and Liang (2019)."""
    study = question.study
    if "selectivity" not in question.means:
        return
    probes = study.probes.query("question == @question.name and not is_random and not is_earlier")
    cells = study.frame.loc[probes["cell"]].dropna(subset="selectivity")
    keys = [f"probe.{key}" for key in CAPACITY if cells[f"probe.{key}"].nunique(dropna=False) > 1]
    if not keys:
        return
    figure, all_axes = panels(len(keys), sharey=True)
    for axes, key in zip(all_axes, keys, strict=True):
        means = cells.groupby(key, dropna=False)[[*SELECTIVITY_LINES]].mean()
        for index, (column, label) in enumerate(SELECTIVITY_LINES.items()):
            axes.plot(means[column].to_numpy(), label=label, **line_style(index))
        ticks = np.unique(np.linspace(0, len(means) - 1, MAX_TICKS).round().astype(int))
        axes.set_xticks(ticks, [value_name(value) for value in means.index[ticks]])
        axes.set(xlabel=key)
    legend_below(figure)
    caption = f"{question.name}: selectivity against the probe's capacity. Each point is the mean "
    yield Plot("selectivity", caption + "of the cells with that value.", figure)
