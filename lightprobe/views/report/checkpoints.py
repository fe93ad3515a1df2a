"""When in training a label appears: the checkpoints of each run, in order."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from lightprobe.metrics import places_for, rounded, written
from lightprobe.store.result import describe_place, is_mix
from lightprobe.store.study import Study
from lightprobe.views.drawing import (
    MAX_LINES,
    MAX_PANELS,
    SCORE_AND_INTERVAL,
    Plot,
    baseline_line,
    left_out,
    legend_below,
    line_style,
    line_with_band,
    panels,
    short,
)
from lightprobe.views.report.question import Question
from lightprobe.views.report.table_formats import ReportTable, table_from
from lightprobe.views.text import rounded_interval, with_deviation

MAX_TICKS = 10
SHARES_OF_GAIN = {"half": 0.5, "nine tenths": 0.9}


def by_step(study: Study) -> Iterator[Plot]:
    """One figure for the study, so that tasks can be set side by side."""
    if study.courses.empty:
        return
    groups, runs = [*study.courses.groupby("question")], sorted(set(study.courses["run"]))
    figure, all_axes = panels(len(groups[:MAX_PANELS]), sharex=True)
    for axes, (question, rows) in zip(all_axes, groups, strict=False):
        for (run, init), line in rows[rows["run"].isin(runs[:MAX_LINES])].groupby(["run", "init"]):
            label = short(run) if init == "pretrained" else f"{short(run)}, {init}"
            style = line_style(runs.index(run), init)
            line_with_band(axes, line["step"], line[SCORE_AND_INTERVAL], style, label)
        baseline_line(axes, rows, "trivial baseline" if len(groups) > 1 else "")
        metric = written(rows["headline"].iloc[0])
        axes.set(title=short(question), xlabel="training step", ylabel=metric)
        _step_axis(axes, np.unique(study.courses["step"]))
    legend_below(figure)
    caption = "Score against training step. Bands are 95% intervals, averaged over any seeds."
    if len(study.courses) < study.all_means["step"].count():
        caption += " Each checkpoint is at its chosen layer and setting."
    caption += left_out(len(groups), MAX_PANELS, "tasks") + left_out(len(runs), MAX_LINES)
    yield Plot("steps", caption, figure)


def _step_axis(axes: Axes, steps: np.ndarray) -> None:
    """Logarithmic where the checkpoints crowd at the start. Step 0 then lies left of the rest."""
    least = steps[steps > 0].min()
    if np.median(steps) < steps[-1] / 5:
        axes.set_xscale("symlog", linthresh=least, linscale=0.5)
        powers = 10.0 ** np.arange(np.ceil(np.log10(least)), np.log10(steps[-1]) + 1e-9)
        ticks = [*steps[steps == 0], *(powers if len(powers) > 1 else [least, steps[-1]])]
        axes.set_xticks(ticks)
    else:
        axes.locator_params("x", nbins=5, integer=True)
    axes.xaxis.set_major_formatter(
        lambda step, _: f"{step / 1000:,g}k" if step >= 1000 else f"{step:.0f}"
    )


def layers_by_step(question: Question) -> Iterator[Plot]:
    keys = ["question", "model", "init", "setting"]
    rows = question.study.all_means.merge(_without_twins(question.courses)[keys])
    rows = rows[~rows["layer"].map(is_mix).astype(bool)]
    runs = [(run, grid) for run, grid in rows.groupby("run") if grid["layer"].nunique() > 1]
    if not runs:
        return
    figure, all_axes = panels(len(runs[:MAX_PANELS]), height=2)
    shades = {"cmap": "viridis", "vmin": rows["score"].min(), "vmax": rows["score"].max()}
    for axes, (run, grid) in zip(all_axes, runs, strict=False):
        scores = grid.pivot(index="layer", columns="step", values="score")
        image = axes.imshow(scores, origin="lower", aspect="auto", **shades)
        for axis, values in ((axes.xaxis, scores.columns), (axes.yaxis, scores.index)):
            places = range(len(values))[:: -len(values) // MAX_TICKS]
            axis.set_ticks(places, [f"{values[place]:,.0f}" for place in places])
        axes.tick_params("x", labelrotation=90)
        axes.set(title=short(run), xlabel="training step", ylabel="layer")
        axes.grid(False)
    figure.colorbar(image, ax=all_axes, label=written(question.headline))
    caption = f"{question.name} by layer and checkpoint."
    if rows["setting"].nunique() > 1:
        caption += " Each checkpoint is at its own best setting, site or head."
    yield Plot("layers-by-step", caption + left_out(len(runs), MAX_PANELS), figure)


def step_table(study: Study) -> Iterator[ReportTable]:
    rows = [
        {
            "Task": row.question,
            "Run": f"{row.run} ({row.init})" if row.is_random else row.run,
            "Step": int(row.step),
            "Layer": describe_place(study.cells[row.cell]).removeprefix("layer "),
            "Metric": written(row.headline),
            "Score": with_deviation(row.score, row.score_seed_sd, places_for(row.low, row.high)),
            "95% interval": rounded_interval(row.low, row.high),
        }
        for row in study.courses.sort_values(["question", "run", "init", "step"]).itertuples()
    ]
    return table_from("steps", "Each checkpoint at its chosen layer and setting.", rows)


def describe_courses(question: Question) -> Iterator[str]:
    """A sentence or two for each run. A level counts as reached once the score stays there."""
    for run, course in _without_twins(question.courses).groupby("run"):
        if len(course) < 2:
            continue
        first, *_, last = course.itertuples()
        text = f"Over {len(course)} checkpoints of {run}, {written(last.headline)} goes from "
        text += " to ".join(
            f"{rounded(row.score, row.low, row.high)} at step {row.step:,.0f}"
            for row in (first, last)
        )
        text += "."
        if first.high < last.low or last.high < first.low:
            gained = (course["score"] - first.score) / (last.score - first.score)
            parts = (
                f"{name} by {_since(course, gained >= share)}"
                for name, share in SHARES_OF_GAIN.items()
            )
            text += f" Of that change it has made {' and '.join(parts)}."
        else:
            text += " Their intervals overlap."
        sign = question.study.defined.metric(last.headline).sign
        worse_end = course["low" if sign > 0 else "high"]
        above = sign * worse_end > sign * course["baseline"].astype(float)
        if above.iloc[-1]:
            text += f" It clearly beats the {last.baseline_name} baseline from "
            text += f"{_since(course, above)} on."
        yield text


def _since(course: pd.DataFrame, holds: pd.Series) -> str:
    """The first step from which it holds at every checkpoint."""
    return f"step {course['step'][holds[::-1].cummin()[::-1]].iloc[0]:,.0f}"


def _without_twins(rows: pd.DataFrame) -> pd.DataFrame:
    models = rows.sort_values("is_random", kind="stable").drop_duplicates(["question", "model"])
    return models.sort_values("step")
