"""The picture of one run: its DIBS and MDL curves."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from lightprobe.core.storage import atomic_write
from lightprobe.results.style import COLOURS, GREY, LOSS_UNITS, MARKERS, house_style, log_axis

PANELS = {
    "dibs": ("DIBS: loss during one fit", "training steps", "step"),
    "curve": ("MDL: loss of a fit to each portion", "training examples", "examples"),
    "online": ("MDL: online code", "training examples sent", "examples"),
}


def draw_curves(results: dict[str, Any], path: Path) -> None:
    """Draws nothing if the run has none of the three curves."""
    if shown := [name for name in PANELS if name in results["curves"]]:
        with house_style(font_size=10), atomic_write(path) as partial:
            _figure(results, shown).savefig(partial, format="png", dpi=130)


def _figure(results: dict[str, Any], shown: list[str]) -> Figure:
    config = results["config"]
    lines = {"probe": results["curves"]} | {
        f"control: {name}": control["curves"] for name, control in results["controls"].items()
    }
    figure = Figure(figsize=(max(4.2 * len(shown), 5.5), 3.9), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
        title, x_label, x_key = PANELS[name]
        y_key = "total_bits" if name == "online" else "test_loss"
        for (label, curves), colour, marker in zip(lines.items(), COLOURS, MARKERS, strict=False):
            x, y = ([point[key] for point in curves[name]] for key in (x_key, y_key))
            axes.plot(x, y, color=colour, marker=marker, markersize=4, label=label)
            # A hollow point repeats the last loss before an early stop.
            late = [n for n, point in enumerate(curves[name]) if not point.get("reached", True)]
            axes.plot([x[n] for n in late], [y[n] for n in late], marker, c=colour, mfc="w", ms=4)
            if name == "dibs" and "steps" in curves:
                x, y = ([point[key] for point in curves["steps"]] for key in (x_key, y_key))
                axes.plot(x, y, color=colour, linewidth=0.6, alpha=0.6)
        _draw_trivial(axes, results, name)
        unit = LOSS_UNITS.get(results["headline"], "bits")
        y_label = "bits so far" if name == "online" else f"test loss ({unit})"
        axes.set(title=title, xlabel=x_label, ylabel=y_label)
        log_axis(axes, "x")
        if name == "online" or axes.get_ylim()[1] > 20 * max(axes.dataLim.y0, 0) > 0:
            log_axis(axes, "y")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    backbone = Path(str(config["backbone"]["name"])).name[-50:]
    heading = f"{config['task']} from {backbone}, layer {results['provenance']['layer']}"
    figure.suptitle(heading)
    return figure


def _draw_trivial(axes: Any, results: dict[str, Any], name: str) -> None:
    style = GREY | {"label": "trivial guess"}
    points, baselines = results["curves"][name], results["baselines"]
    if name == "online":
        sizes = [point["examples"] for point in points]
        axes.plot(sizes, [point["uniform_bits"] for point in points], **style)
    elif total := baselines.get("trivial_dibs" if name == "dibs" else "trivial_curve_sum"):
        axes.axhline(total / len(points), **style)
