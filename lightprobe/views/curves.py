"""The picture of one run: the curves of its scores."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from lightprobe.metrics import HEADLINE, RATE, Curve
from lightprobe.store.definitions import Definitions
from lightprobe.store.result import describe_place
from lightprobe.views.drawing import COLOURS, GREY, MARKERS, house_style, log_axis
from lightprobe_core.storage import atomic_write


def draw_curves(results: dict[str, Any], path: Path) -> None:
    """Draws nothing if no score of the run has a curve."""
    if curves := list(Definitions.stored_in(results).curves.values()):
        with house_style(font_size=10), atomic_write(path) as partial:
            _figure(results, curves).savefig(partial, format="png", dpi=130)


def _figure(results: dict[str, Any], defined: list[Curve]) -> Figure:
    config, shown = results["config"], [curve for curve in defined if not curve.detail_of]
    lines = {"probe": results["curves"]} | {
        f"control: {name}": control["curves"] for name, control in results["controls"].items()
    }
    figure = Figure(figsize=(max(4.2 * len(shown), 5.5), 3.9), layout="constrained")
    for axes, curve in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
        for (label, curves), colour, marker in zip(lines.items(), COLOURS, MARKERS, strict=False):
            points = curves.get(curve.name, [])
            axes.plot(*curve.line(points), color=colour, marker=marker, markersize=4, label=label)
            # A hollow point repeats the last loss before an early stop.
            late = [point for point in points if not point.get("reached", True)]
            axes.plot(*curve.line(late), marker, c=colour, mfc="w", ms=4)
            for detail in (own for own in defined if own.detail_of == curve.name):
                axes.plot(*detail.line(curves[detail.name]), color=colour, linewidth=0.6, alpha=0.6)
        _draw_trivial(axes, results, curve)
        y_label = curve.y_label or f"test loss ({results['definitions']['loss_unit']})"
        y_label = y_label.replace(HEADLINE, results["headline"])
        x_label = curve.x_label.replace(RATE, f"{config['trainer']['lr']:g}")
        axes.set(title=curve.title, xlabel=x_label, ylabel=y_label)
        if curve.is_logarithmic:
            log_axis(axes, "x")
        else:
            axes.locator_params("x", integer=True)
        if curve.is_logarithmic and axes.get_ylim()[1] > 20 * max(axes.dataLim.y0, 0) > 0:
            log_axis(axes, "y")
    entries = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    named = [line for label, line in entries.items() if not str(label).startswith("_")]
    figure.legend(handles=named, loc="outside lower center", ncols=3)
    backbone = Path(str(config["backbone"]["name"])).name[-50:]
    figure.suptitle(f"{config['task']} from {backbone}, {describe_place(results)}")
    return figure


def _draw_trivial(axes: Any, results: dict[str, Any], curve: Curve) -> None:
    style, points = GREY | {"label": curve.trivial_label}, results["curves"][curve.name]
    if curve.trivial_label != Curve.trivial_label:  # The panels share one legend.
        style["linestyle"] = "--"
    if curve.trivial in points[0]:
        axes.plot(*replace(curve, y=curve.trivial).line(points), **style)
    elif total := results["baselines"].get(curve.trivial):
        axes.axhline(total / len(points), **style)
