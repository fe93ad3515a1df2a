"""The curves that scores record, such as those of DIBS and MDL.

A cell's picture sets its probe beside its controls. A report's figure sets models side by side.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lightprobe.config.schema import MIX
from lightprobe.metrics import HEADLINE, RATE, Curve, written
from lightprobe.store.definitions import Definitions
from lightprobe.store.result import Result, describe_place
from lightprobe.views.drawing import (
    COLOURS,
    GREY,
    MARKERS,
    MAX_LINES,
    Plot,
    Style,
    house_style,
    left_out,
    legend_below,
    legend_entries,
    line_style,
    log_axis,
    log_y_if_wide,
    panels,
    short,
)
from lightprobe.views.report.question import Question
from lightprobe.views.text import joined
from lightprobe_core.storage import atomic_write

DRAWN_APART = (MIX, "neurons")
"""The report has a figure for each of these in `report/layers.py`."""


def draw_curves(result: Result, path: Path) -> None:
    """Draws nothing if no score of the cell has a curve."""
    if Definitions.stored_in(result).curves:
        with house_style(font_size=10), atomic_write(path) as partial:
            cell_figure(result).savefig(partial, format="png", dpi=130)


def cell_figure(result: Result) -> Figure:
    defined = Definitions.stored_in(result).curves.values()
    shown = [curve for curve in defined if not curve.detail_of]
    lines = {"probe": result.curves}
    lines |= {f"control: {name}": control.curves for name, control in result.controls.items()}
    figure = Figure(figsize=(max(4.2 * len(shown), 5.5), 3.9), layout="constrained")
    for axes, curve in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
        for (label, curves), colour, marker in zip(lines.items(), COLOURS, MARKERS, strict=False):
            points = curves.get(curve.name, [])
            axes.plot(*curve.line(points), color=colour, marker=marker, markersize=4, label=label)
            # A hollow point repeats the last loss before an early stop.
            late = [point for point in points if not point.get("reached", True)]
            axes.plot(*curve.line(late), marker, c=colour, mfc="w", ms=4)
            for detail in (other for other in defined if other.detail_of == curve.name):
                axes.plot(*detail.line(curves[detail.name]), color=colour, linewidth=0.6, alpha=0.6)
        _draw_trivial(axes, curve, result)
        _label_axes(axes, curve, curve.title, [result])
    entries = legend_entries(figure)
    figure.legend([*entries.values()], [*entries], loc="outside lower center", ncols=3)
    backbone = Path(str(result.config.backbone.name)).name[-50:]
    figure.suptitle(f"{result.config.task} from {backbone}, {describe_place(result)}")
    return figure


def _draw_trivial(axes: Axes, curve: Curve, result: Result) -> None:
    style: Style = GREY | {"label": curve.trivial_label}
    points = result.curves[curve.name]
    if curve.trivial_label != Curve.trivial_label:  # The panels share one legend.
        style["linestyle"] = "--"
    if curve.trivial in points[0]:
        axes.plot(*replace(curve, y=curve.trivial).line(points), **style)
    elif total := result.baselines.get(curve.trivial):
        axes.axhline(total / len(points), **style)


def curves_of_models(question: Question) -> Iterator[Plot]:
    """Figure 1 of the DIBS report."""
    study, rows = question.study, list(question.chosen.itertuples())
    results = [study.cells[row.cell] for row in rows]
    defined = Definitions.stored_in(*results).curves.values()
    shown = [curve for curve in defined if not (curve.detail_of or curve.name in DRAWN_APART)]
    if not shown:
        return
    models, has_rates = list(question.chosen["model"].unique()), len(_rates(results)) > 1
    figure, all_axes = panels(len(shown))
    legend = {}
    for axes, curve in zip(all_axes, shown, strict=True):
        for row, result in zip(rows, results, strict=True):
            points, index = study.record(row).curves.get(curve.name), models.index(row.model)
            if points and index < MAX_LINES:
                axes.plot(*curve.line(points), **line_style(index, row.init))
                rate = f"rate {row.rate:g}" if has_rates else ""
                legend[joined(short(row.model), describe_place(result), rate)] = line_style(index)
        _label_axes(axes, curve, curve.title.partition(":")[0], results)
    for init in sorted(set(question.chosen["init"]) - {"pretrained"}):
        legend[f"hollow: {init}"] = line_style(0, init) | {"color": "0.3"}
    legend_below(figure, legend)
    caption = f"{question.name}. {'. '.join(curve.title for curve in shown)}"
    caption += ". Each model is at its chosen layer, with its first seed."
    yield Plot("curves", caption + left_out(len(models), MAX_LINES), figure)


def _label_axes(axes: Axes, curve: Curve, title: str, results: Sequence[Result]) -> None:
    y_label = curve.y_label or f"test loss ({results[0].definitions.loss_unit})"
    axes.set(
        title=title,
        xlabel=curve.x_label.replace(RATE, " or ".join(_rates(results))),
        ylabel=y_label.replace(HEADLINE, written(results[0].headline)),
    )
    if curve.is_logarithmic:
        log_axis(axes, "x")
        log_y_if_wide(axes)
    else:
        axes.locator_params("x", integer=True)


def _rates(results: Sequence[Result]) -> list[str]:
    return [f"{rate:g}" for rate in sorted({result.config.trainer.lr for result in results})]
