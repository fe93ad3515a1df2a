"""The tables and figures of Hiraoka and Okazaki (2024), for a study that has their tasks."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
from matplotlib.ticker import MaxNLocator

from lightprobe.store.study import Study
from lightprobe.views.drawing import (
    COLOURS,
    GREY,
    MAX_LINES,
    Plot,
    left_out,
    legend_below,
    line_style,
    panels,
    short,
)
from lightprobe.views.report.question import Question
from lightprobe.views.report.table_formats import ReportTable, table_from

SURFACE_COLUMNS = {
    "Length MSE": ("length", "mse"),
    "Length F1": ("length", "f1_weighted"),
    "Substring F1": ("substring", "f1_weighted"),
    "Positive F1": ("substring", "f1_positive"),
    "Forward": ("character", "accuracy_forward"),
    "Backward": ("character", "accuracy_backward"),
}
MAX_LENGTH = 20


def surface(study: Study) -> Iterator[ReportTable]:
    """Table 2, with a row of baselines under each model."""
    found: dict[tuple[str, str, str], tuple[dict[str, Any], dict[str, Any]]] = {}
    for row in study.leading.itertuples():
        result = study.cells[row.cell]
        level = result.config.data.level
        data = [part for part in row.question.split(", ")[1:] if not part.startswith("data.level")]
        for title, (task, metric) in SURFACE_COLUMNS.items():
            if task == row.task and metric in result.metrics:
                scores, baselines = found.setdefault((level, row.label, ", ".join(data)), ({}, {}))
                scores[title] = _percent(metric, getattr(row, metric))
                best = result.best_baseline(study.defined.metric(metric))
                baselines[title] = _percent(metric, best[1] if best else None)
    rows = [
        {"Level": level, "Model": name, "Data": data} | dict.fromkeys(SURFACE_COLUMNS) | values
        for (level, model, data), parts in sorted(found.items())
        for name, values in zip((model, "trivial guess"), parts, strict=True)
    ]
    caption = "What vectors know of spelling. F1 is weighted, except that of the positive class. "
    return table_from("spelling", caption + "Forward and backward are accuracies, in %.", rows)


def prompts(study: Study) -> Iterator[ReportTable]:
    """Table 3."""
    rows = [
        {"Model": row.label, "Setting": row.question.partition(", ")[2]}
        | {"F1": _percent("f1", row.score), "Constant guess": _percent("f1", row.baseline)}
        for row in study.leading[study.leading["task"] == "length_prompt"].itertuples()
    ]
    return table_from("prompts", "A word's length by prompting: weighted F1, in %.", rows)


def _percent(metric: str, value: float | None) -> str:
    return "" if value is None else f"{value * (1 if metric == 'mse' else 100):.2f}"


def predicts_lengths(question: Question) -> bool:
    if not question.predicts("surface", "gold", "predicted"):
        return False
    return bool(question.predictions[0]["gold"] == len(question.predictions[0]["surface"]))


def lengths(question: Question) -> Iterator[Plot]:
    """Figure 3."""
    if not predicts_lengths(question):
        return
    every = pd.DataFrame(question.predictions).groupby("gold")["predicted"].apply(list)
    groups = every.head(MAX_LENGTH)
    figure, [axes] = panels(1)
    axes.boxplot(
        list(groups),
        positions=groups.index,
        manage_ticks=False,
        widths=0.6,
        flierprops={"marker": ".", "markersize": 1.5, "rasterized": True},
        medianprops={"color": COLOURS[0]},
    )
    axes.axline((1, 1), slope=1, color=COLOURS[1], linewidth=0.8, zorder=1)
    axes.set(xlabel="true length", ylabel="predicted length")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(8, integer=True))
    caption = (
        f"{question.best_title}: predicted against true length. A perfect answer lies on the line."
    )
    if len(every) > MAX_LENGTH:
        caption += f" Lengths past {groups.index[-1]} are left out."
    yield Plot("lengths", caption, figure)


def positions(question: Question) -> Iterator[Plot]:
    """Figure 4."""
    if question.best.task != "character":
        return
    rows = list(question.leading.itertuples())
    figure, all_axes = panels(2, sharey=True)
    for axes, (sign, title) in zip(all_axes, {1: "forward", -1: "backward"}.items(), strict=True):
        for index, row in enumerate(rows[:MAX_LINES]):
            outputs, style = question.study.cells[row.cell].heads, line_style(index)
            outputs = {name: scores for name, scores in outputs.items() if sign * int(name) > 0}
            places = [int(name) for name in outputs]
            accuracy = [scores.metrics["accuracy"] for scores in outputs.values()]
            majority = [scores.baselines["majority"] for scores in outputs.values()]
            axes.plot(places, accuracy, label=short(row.label), **style)
            axes.plot(places, majority, **GREY | {"color": style["color"]})
        axes.set(title=title, xlabel="position")
        axes.xaxis.set_major_locator(MaxNLocator(10, integer=True))
    all_axes[0].set(ylabel="accuracy", ylim=(0, 1.02))
    legend_below(figure, {"majority baseline": GREY})
    caption = f"{question.name}: accuracy by the character's position, from the start and from the "
    yield Plot("positions", caption + "end." + left_out(len(rows), MAX_LINES), figure)
