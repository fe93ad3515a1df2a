"""Whether the model uses a label: the figures, tables and findings of interventions."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lightprobe.metrics import rounded, written
from lightprobe.store.choice import STANDING, best_first
from lightprobe.store.result import Effect
from lightprobe.store.study import Study
from lightprobe.views.drawing import (
    COLUMN,
    GREY,
    MAX_LINES,
    PAGE,
    SCORE_AND_INTERVAL,
    Plot,
    Style,
    baseline_line,
    layer_axis,
    left_out,
    legend_below,
    line_style,
    line_with_band,
    panels,
    short,
)
from lightprobe.views.replies import edits_of, replies_by_prompt
from lightprobe.views.report.question import Question, along_layers, has_heads
from lightprobe.views.report.table_formats import ReportTable, table_from
from lightprobe.views.text import describe_verdicts, interventions_in, joined, with_interval

LINE = ["question", "model", "setting"]
"""What the layers of one line have in common."""
MAX_MODELS = 3
MAX_CLASSES = 20
CONTROL: Style = {"linestyle": "--", "markerfacecolor": "white"}
CHANCE: Style = {"linestyle": ":", "marker": ""}
CROSS: Style = {"marker": "x", "color": "k", "linestyle": "none", "ms": 6, "mew": 0.7}
ANY_LINE = line_style(0) | {"color": "0.3"}


def effects_of(study: Study, name: str) -> pd.DataFrame:
    """A row for each place with this intervention: means over seeds, and the first's `cell`."""
    intervention, rows = interventions_in(*study.cells)[name], []
    for probe in study.probes[study.probes["control"] == ""].to_dict("records"):
        if (effect := study.cells[probe["cell"]].interventions.get(name)) and effect.verdict:
            row = {
                key: probe[key] for key in (*LINE, "layer", "cell", *SCORE_AND_INTERVAL, *STANDING)
            }
            for column, key in (("effect", intervention.effect), ("control", intervention.control)):
                row |= zip(_with_ends(column), (effect[key], *effect.intervals[key]), strict=True)
            rows.append(row | {"chance": effect["chance_bits"], "verdict": effect.verdict})
    groups = pd.DataFrame(rows).groupby([*LINE, "layer"])
    verdicts = groups["verdict"].agg(lambda seeds: " or ".join(seeds.unique()))
    means = groups.mean(numeric_only=True).assign(cell=groups["cell"].first(), verdict=verdicts)
    return means.reset_index().assign(is_random=False)


def _effects_by_layer(question: Question) -> dict[str, pd.DataFrame]:
    """For each intervention that the question has, its rows, with only each layer's best head."""
    study, found = question.study, {}
    for name in interventions_in(*study.cells):
        effects = effects_of(study, name)
        if len(effects := effects[effects["question"] == question.name]):
            found[name] = along_layers(study, effects).reset_index(drop=True)
    return found


def _best_read(effects: pd.DataFrame) -> pd.DataFrame:
    """Of each model and setting, the row of the best probe. The best of those come first."""
    return best_first(effects).drop_duplicates(LINE)


def describe_effects(question: Question, most: int) -> Iterator[str]:
    """A finding for each of the `most` best models and settings."""
    study = question.study
    for name, effects in _effects_by_layer(question).items():
        intervention = interventions_in(*study.cells)[name]
        for row in _best_read(effects).head(most).sort_index().itertuples():
            text = f"{joined(row.model, row.setting, _layer_of(study, row))}: "
            text += intervention.finding(study.cells[row.cell].interventions[name])
            cells = effects.query("model == @row.model and setting == @row.setting")["cell"]
            if len(cells) > 1:
                text += f" {describe_verdicts(name, [study.cells[cell] for cell in cells])}"
            if study.frame["seed"].nunique() > 1:
                text += " These are from the first seed."
            yield text


def effect_tables(study: Study) -> Iterator[ReportTable]:
    for name, intervention in interventions_in(*study.cells).items():
        rows = [
            {
                "Model": row.model,
                "Setting": row.setting,
                "Layer": row.layer,
                "Task": row.question,
                "Probe's score": rounded(row.score, row.low, row.high),
                "Effect": with_interval(row.effect, row.effect_low, row.effect_high),
                "Control": with_interval(row.control, row.control_low, row.control_high),
                "Chance": rounded(row.chance, row.effect_low, row.effect_high),
                "Verdict": row.verdict,
            }
            for row in effects_of(study, name).itertuples()
        ]
        caption = (
            f"{intervention.doing.capitalize()}: the {intervention.unit}, with 95% intervals, "
            f"beside its control ({intervention.control_label}). A clear effect is over twice "
            "chance."
        )
        yield from table_from(name, caption, rows)


def reply_tables(study: Study) -> Iterator[ReportTable]:
    """For each cell that wrote replies, a row for each prompt and a column for each edit."""
    probes = study.probes[study.probes["control"] == ""].itertuples()
    rows = [row for row in probes if replies_by_prompt(study.cells[row.cell])]
    for count, row in enumerate(rows, start=1):
        result = study.cells[row.cell]
        edits = [f"{name} ({bits:.2f} bits)" for name, bits in edits_of(result)]
        body = [
            [group[0].prompt, *(reply.text for reply in group)]
            for group in replies_by_prompt(result)
        ]
        caption = (
            f"{row.question}: the replies of {_label(study, row)} under each edit. The bits are "
            "its cost: the mean KL divergence of a reply's first token from that with no edit."
        )
        name = f"replies-{count}" if count > 1 else "replies"
        yield ReportTable(name, caption, ["Prompt", *edits], body, is_prose=True)


def read_and_used(question: Question) -> Iterator[Plot]:
    """A column for each model: its probes' scores above, and each intervention under them."""
    study, found = question.study, _effects_by_layer(question)
    if not found or (every := pd.concat(found.values()))["layer"].nunique() < 2:
        return
    models, settings = every["model"].unique(), every["setting"].unique()
    columns, interventions = min(len(models), MAX_MODELS), interventions_in(*study.cells)
    size = (PAGE if columns > 1 else COLUMN, 1.45 * (1 + len(found)) + 0.4)
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.subplots(1 + len(found), columns, sharex="col", sharey="row", squeeze=False)
    for (top, *others), model in zip(grid.T, models, strict=False):
        for index, setting in enumerate(settings[:MAX_LINES]):
            style, line = line_style(index), "model == @model and setting == @setting"
            read = every.query(line).drop_duplicates("layer").sort_values("layer")
            label = short(setting) or "real labels"
            line_with_band(top, read["layer"], read[SCORE_AND_INTERVAL], style, label)
            for axes, effects in zip(others, found.values(), strict=True):
                _draw_effects(axes, effects.query(line), style)
        baseline_line(top, study.all_means.query("question == @question.name and model == @model"))
        top.set_title(short(model))
        layer_axis(others[-1])
    grid[0, 0].set_ylabel(f"read:\n{written(question.headline)}")
    for axes, name in zip(grid[1:, 0], found, strict=True):
        axes.set_ylabel(f"used, by {interventions[name].doing}:\n{interventions[name].unit}")
    figure.align_ylabels()
    legend = {"control": ANY_LINE | CONTROL, "chance": ANY_LINE | CHANCE}
    if (every["verdict"] != "used").any():
        legend["not shown to be used"] = CROSS
    legend_below(figure, legend)
    controls = " and ".join(interventions[name].control_label for name in found)
    caption = (
        f"{question.name}: how well each layer's probe reads the label, and how much the model "
        f"relies on it. The control is {controls}. A clear effect is over twice chance. Bands are "
        "95% intervals."
    )
    if has_heads(study):
        caption += " Each layer is at its best head."
    caption += left_out(len(settings), MAX_LINES, "settings") + left_out(len(models), MAX_MODELS)
    yield Plot("read-and-used", caption, figure)


def _draw_effects(axes: Axes, rows: pd.DataFrame, style: Style) -> None:
    line_with_band(axes, rows["layer"], rows[_with_ends("effect")], style)
    line_with_band(axes, rows["layer"], rows[_with_ends("control")], style | CONTROL)
    axes.plot(rows["layer"], rows["chance"], **style | CHANCE)
    unused = rows[rows["verdict"] != "used"]
    axes.plot(unused["layer"], unused["effect"], **CROSS)


def steering_curve(question: Question) -> Iterator[Plot]:
    if (effects := _effects_by_layer(question).get("steer")) is None:
        return
    figure, (shift, flips) = panels(2)
    study, rows = question.study, list(_best_read(effects).itertuples())
    for index, row in enumerate(rows[:MAX_LINES]):
        steps, style = study.cells[row.cell].interventions["steer"].strengths, line_style(index)
        for axes, key in ((shift, "effect_bits"), (flips, "flipped")):
            _draw_strengths(axes, steps, key, style, _label(study, row))
        for axes, key in ((shift, "control_bits"), (flips, "control_flipped")):
            _draw_strengths(axes, steps, key, style | CONTROL)
    shift.set(xlabel="strength", ylabel="shift of the answer (bits)")
    flips.set(xlabel="strength", ylabel="share of answers flipped", ylim=(-0.04, 1.04))
    legend_below(figure, {"a random direction": ANY_LINE | CONTROL})
    caption = (
        f"{question.name}: steering towards the other class, at the layer that is read best on "
        "dev. Strength 1 moves one class's mean onto the other's, along the probe."
    )
    yield Plot("steering", caption + left_out(len(rows), MAX_LINES), figure)


def _draw_strengths(
    axes: Axes, steps: Sequence[Effect], key: str, style: Style, label: str = ""
) -> None:
    steps = [step for step in steps if step[key] is not None]
    line_with_band(axes, [step["strength"] for step in steps], _values(steps, key), style, label)


def damage_by_class(question: Question) -> Iterator[Plot]:
    if (effects := _effects_by_layer(question).get("erase")) is None:
        return
    study = question.study
    worst = effects.loc[effects.groupby("model")["effect"].idxmax()].head(MAX_MODELS)
    found = [study.cells[cell].interventions["erase"].by_class for cell in worst["cell"]]
    if not all(found):
        return
    figure, all_axes = panels(len(found), 0.11 * min(max(map(len, found)), MAX_CLASSES) + 0.6)
    for axes, row, by_class in zip(all_axes, worst.itertuples(), found, strict=True):
        names = sorted(by_class, key=lambda name: -by_class[name]["tokens"])[:MAX_CLASSES]
        names.sort(key=lambda name: by_class[name]["damage_bits"])
        for key, label, style in (
            ("damage_bits", "label erased", line_style(0)),
            ("control_damage_bits", "shuffled labels erased", line_style(1) | CONTROL),
        ):
            values, low, high = _values([by_class[name] for name in names], key).T
            axes.hlines(range(len(names)), low, high, color=style["color"], linewidth=0.8)
            points: Style = style | {"linestyle": "none"}
            axes.plot(values, range(len(names)), label=label, **points)
        ticks = [f"{short(name, 14)} ({by_class[name]['tokens']:,})" for name in names]
        axes.set_yticks(range(len(names)), ticks)
        axes.axvline(0, **GREY)
        axes.set(title=_label(study, row), xlabel="added loss (bits per token)")
        axes.set_ylim(-0.7, len(names) - 0.3)
    legend_below(figure)
    caption = (
        f"{question.name}: the damage of erasing by the class of the word that is predicted, with "
        "its count of tokens, at the layer where it is largest. Bars are 95% intervals."
    )
    yield Plot("damage-by-class", caption, figure)


def _with_ends(column: str) -> list[str]:
    return [column, f"{column}_low", f"{column}_high"]


def _values(effects: Sequence[Effect], key: str) -> np.ndarray:
    """[effects, 3]: each value, and the two ends of its interval."""
    return np.array([[effect[key], *effect.intervals[key]] for effect in effects]).reshape(-1, 3)


def _label(study: Study, row: Any) -> str:
    return joined(short(row.model, 20), short(row.setting), _layer_of(study, row))


def _layer_of(study: Study, row: Any) -> str:
    head = study.cells[row.cell].config.backbone.head
    is_named = head is None or "head=" in row.setting
    return f"layer {row.layer}" if is_named else f"layer {row.layer}, head {head}"
