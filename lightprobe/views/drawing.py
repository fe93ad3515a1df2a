"""What all figures share: the style, their sizes in a paper, panels, lines and legends."""

import math
import warnings
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib
import numpy as np
import pandas as pd
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

Style = dict[str, Any]
"""Keywords of `Axes.plot`."""

COLUMN, PAGE = 3.15, 6.3
"""The widths of one and of two columns of an ACL paper, in inches."""
CHARACTERS_PER_INCH = 17
# Okabe and Ito's palette, which survives the common kinds of colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = "os^DvPX"
INIT_DASHES = {"pretrained": "-", "random": "--", "random_above_embeddings": "-."}
GREY: Style = {"color": "0.4", "linestyle": ":", "linewidth": 1}
MAX_LINES = len(COLOURS)
MAX_PANELS = 12
SCORE_AND_INTERVAL = ["score", "low", "high"]
CJK_FONTS = ("Noto Sans CJK JP", "IPAexGothic", "IPAGothic", "Hiragino Sans", "Yu Gothic")
FONT_ADVICE = (
    "Some characters in the figures have no font here. For Japanese, Chinese or Korean, install "
    "Noto Sans CJK JP (fonts-noto-cjk on Debian), delete matplotlib's cache folder, and run "
    "lightprobe report again."
)


class Plot(NamedTuple):
    name: str
    caption: str
    figure: Figure


@contextmanager
def house_style(font_size: float) -> Iterator[list[str]]:
    """Draw and save within this. On leaving, the list holds advice if a font was missing."""
    installed = set(font_manager.get_font_names())
    settings: dict[Any, Any] = {
        "font.family": ["DejaVu Sans", *(name for name in CJK_FONTS if name in installed)],
        "font.size": font_size,
        "figure.labelsize": "medium",
        "axes.titlesize": "medium",
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.grid": True,
        "axes.axisbelow": True,
        "axes.formatter.useoffset": False,
        "grid.alpha": 0.25,
        "legend.frameon": False,
        "lines.linewidth": 1.1,
        "lines.markersize": font_size * 0.4,
        "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
        "text.parse_math": False,  # A user's `$` is text.
        "text.usetex": False,
    }
    advice: list[str] = []
    with matplotlib.rc_context(settings), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        yield advice
    for warning in caught:
        if "missing from font" in str(warning.message):
            advice[:] = [FONT_ADVICE]
        else:
            warnings.warn(warning.message, stacklevel=1)


def panels(count: int, height: float = 1.7, **options: Any) -> tuple[Figure, list[Axes]]:
    """One panel takes a column, and more take the page."""
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    size = (PAGE if count > 1 else COLUMN, height * rows + 0.4)
    figure = Figure(figsize=size, layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for spare in axes[count:]:
        spare.remove()
    return figure, axes[:count]


def line_style(index: int, init: str = "pretrained") -> Style:
    """Colour is never the only difference between two lines."""
    style = {"color": COLOURS[index], "marker": MARKERS[index], "linestyle": INIT_DASHES[init]}
    return style if init == "pretrained" else style | {"markerfacecolor": "white"}


def line_with_band(axes: Axes, x: Any, values: Any, style: Style, label: str = "") -> None:
    """values: [points, 3], each a score and the two ends of its interval."""
    y, low, high = np.asarray(values, float).T
    axes.plot(x, y, label=label, **style)
    if len(x) == 1:
        axes.vlines(x, low, high, color=style["color"], linewidth=0.8)
    axes.fill_between(x, low, high, color=style["color"], alpha=0.2, linewidth=0)


def baseline_line(axes: Axes, rows: pd.DataFrame, label: str = "") -> None:
    """The trivial baseline of these rows of a study, if they have one."""
    if name := rows["baseline_name"].iloc[0]:
        axes.axhline(rows["baseline"].mean(), label=label or f"{name} baseline", **GREY)


def legend_entries(figure: Figure) -> dict[str, Line2D]:
    """A line for each label. Matplotlib's own search would skip a user's name that opens with _."""
    entries: dict[str, Line2D] = {}
    for line in (line for axes in figure.axes for line in axes.lines):
        if not (label := str(line.get_label())).startswith("_child"):  # It has no label.
            entries.setdefault(label, line)
    return entries


def legend_below(
    figure: Figure, more: Mapping[str, Style] | None = None, first: Container[str] = ()
) -> None:
    """Each label of the figure's lines once, and then `more`. The figure grows to make room."""
    entries = dict(sorted(legend_entries(figure).items(), key=lambda entry: entry[0] not in first))
    entries |= {label: Line2D([], [], **style) for label, style in (more or {}).items()}
    widest = max(map(len, entries)) + 8
    columns = max(int(figure.get_figwidth() * CHARACTERS_PER_INCH // widest), 1)
    figure.set_figheight(figure.get_figheight() + 0.15 * math.ceil(len(entries) / columns))
    figure.legend([*entries.values()], [*entries], loc="outside lower center", ncols=columns)


def layer_axis(axes: Axes) -> None:
    axes.set_xlabel("layer")
    axes.xaxis.set_major_locator(MaxNLocator(7, integer=True))


def log_axis(axes: Axes, name: str) -> None:
    """With plain numbers, and enough of them on a short range."""
    axes.set(**{f"{name}scale": "log"})
    axis = getattr(axes, f"{name}axis")
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axis.set_minor_formatter(NullFormatter())


def log_y_if_wide(axes: Axes) -> None:
    """A logarithmic y axis, where the largest value is over twenty times the smallest."""
    if axes.dataLim.y1 > 20 * axes.dataLim.y0 > 0:
        log_axis(axes, "y")


def short(name: str, most: int = 28) -> str:
    """Names that differ do so most often at one of their ends."""
    name = " ".join(name.split())
    return name if len(name) <= most else f"{name[: (most - 1) // 2]}…{name[-(most // 2) :]}"


def left_out(count: int, most: int, things: str = "models") -> str:
    """The end of a caption, which is empty if all are drawn."""
    return f" Only the first {most} of {count} {things} are drawn." if count > most else ""
