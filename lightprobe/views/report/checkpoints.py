"""When in training a property appears: the checkpoints of each run, in order."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from lightprobe.store.result import describe_place, is_blend
from lightprobe.store.study import Study
from lightprobe.views.drawing import (
    GREY,
    MAX_LINES,
    SCORE_AND_ENDS,
    Legend,
    Plot,
    left_out,
    line_style,
    line_with_band,
    panels,
    short,
)
from lightprobe.views.report.table import Table
from lightprobe.views.terminal import number, with_deviation

MAX_PANELS = 12
MAX_TICKS = 10
SHARES_OF_GAIN = {"half": 0.5, "nine tenths": 0.9}


def by_step(study: Study) -> Iterator[Plot]:
    """One figure for the study, so that tasks can be set side by side."""
    if study.courses.empty:
        return
    groups, runs = [*study.courses.groupby("question")], sorted(set(study.courses["run"]))
    figure, all_axes = panels(len(groups[:MAX_PANELS]), sharex=True)
    legend = Legend()
    for axes, (question, own) in zip(all_axes, groups, strict=False):
        drawn = own[own["run"].isin(runs[:MAX_LINES])]
        for (run, init), line in drawn.groupby(["run", "init"]):
            style = line_style(runs.index(run), init)
            line_with_band(axes, line["step"], line[SCORE_AND_ENDS], style)
            legend.add(short(run) + f", {init}" * (init != "pretrained"), **style)
        if name := own["baseline_name"].iloc[0]:
            axes.axhline(own["baseline"].mean(), **GREY)
            legend.add("trivial baseline" if len(groups) > 1 else f"{name} baseline", **GREY)
        axes.set(title=short(question), xlabel="training step", ylabel=own["headline"].iloc[0])
        _step_axis(axes, np.unique(study.courses["step"]))
    legend.draw(figure)
    caption = "Score against training step. Bands are 95% intervals, averaged over any seeds."
    caption += " Each checkpoint is at its chosen layer and setting." * _has_choice(study)
    caption += f" Only {MAX_PANELS} of {len(groups)} tasks are drawn." * (len(groups) > MAX_PANELS)
    yield Plot("steps", caption + left_out(len(runs), MAX_LINES), figure)


def layers_by_step(study: Study, question: str, means: pd.DataFrame) -> Iterator[Plot]:
    chosen = study.courses[study.courses["question"] == question]
    keys = ["question", "model", "init", "setting"]
    rows = study.all_means.merge(_without_twins(chosen)[keys])
    rows = rows[~rows["layer"].map(is_blend).astype(bool)]
    runs = [(run, own) for run, own in rows.groupby("run") if own["layer"].nunique() > 1]
    if not runs:
        return
    figure, all_axes = panels(len(runs[:MAX_PANELS]), height=2)
    shades = {"cmap": "viridis", "vmin": rows["score"].min(), "vmax": rows["score"].max()}
    for axes, (run, own) in zip(all_axes, runs, strict=False):
        scores = own.pivot(index="layer", columns="step", values="score")
        image = axes.imshow(scores, origin="lower", aspect="auto", **shades)
        for axis, values in ((axes.xaxis, scores.columns), (axes.yaxis, scores.index)):
            places = range(len(values))[:: -len(values) // MAX_TICKS]
            axis.set_ticks(places, [f"{values[place]:,.0f}" for place in places])
        axes.tick_params("x", labelrotation=90)
        axes.set(title=short(run), xlabel="training step", ylabel="layer")
        axes.grid(False)
    figure.colorbar(image, ax=all_axes, label=rows["headline"].iloc[0])
    caption = f"{question} by layer and checkpoint."
    if rows["setting"].nunique() > 1:
        caption += " Each checkpoint is at its own best setting, site or head."
    yield Plot("layers-by-step", caption + left_out(len(runs), MAX_PANELS), figure)


def step_table(study: Study) -> Iterator[Table]:
    rows = [
        [
            *(row.question, row.run + f" ({row.init})" * row.is_random, f"{row.step:,.0f}"),
            *(
                describe_place(study.cells[row.cell]).removeprefix("layer "),
                row.headline,
                with_deviation(row.score, row.score_seed_sd),
            ),
            f"{number(row.low)} to {number(row.high)}",
        ]
        for row in study.courses.sort_values(["question", "run", "init", "step"]).itertuples()
    ]
    if rows:
        columns = ["Task", "Run", "Step", "Layer", "Metric", "Score", "95% interval"]
        yield Table("steps", "Each checkpoint at its chosen layer and setting.", columns, rows)


def describe_courses(study: Study, question: str) -> Iterator[str]:
    """A sentence or two for each run. A level counts as reached once the score stays there."""
    chosen = _without_twins(study.courses[study.courses["question"] == question])
    for run, own in chosen.groupby("run"):
        if len(own) < 2:
            continue
        first, *_, last = own.itertuples()
        text = f"Over {len(own)} checkpoints of {run}, {last.headline} goes from "
        text += f"{number(first.score)} at step {first.step:,.0f} to {number(last.score)} at step "
        text += f"{last.step:,.0f}."
        if first.high < last.low or last.high < first.low:
            gained = (own["score"] - first.score) / (last.score - first.score)
            parts = (f"{name} by {_since(own, gained >= x)}" for name, x in SHARES_OF_GAIN.items())
            text += f" Of that change it has made {' and '.join(parts)}."
        else:
            text += " Their intervals overlap."
        sign = study.defined.metric(last.headline).sign
        above = sign * own["low" if sign > 0 else "high"] > sign * own["baseline"].astype(float)
        if above.iloc[-1]:
            text += f" It clearly beats the {last.baseline_name} baseline from "
            text += f"{_since(own, above)} on."
        yield text


def _since(course: pd.DataFrame, holds: pd.Series) -> str:
    """The first step from which it holds at every checkpoint."""
    return f"step {course['step'][holds[::-1].cummin()[::-1]].iloc[0]:,.0f}"


def _without_twins(rows: pd.DataFrame) -> pd.DataFrame:
    own = rows.sort_values("is_random", kind="stable").drop_duplicates(["question", "model"])
    return own.sort_values("step")


def _has_choice(study: Study) -> bool:
    return len(study.courses) < int(study.all_means["step"].notna().sum())


def _step_axis(axes: Any, steps: np.ndarray) -> None:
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
