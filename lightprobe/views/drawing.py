"""How every figure looks."""

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

# Okabe and Ito's palette, which survives the common kinds of colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = "os^DvPX"
DASHES = {"pretrained": "-", "random": "--", "random_above_embeddings": "-."}
GREY: dict[str, Any] = {"color": "0.4", "linestyle": ":", "linewidth": 1}
CJK_FONTS = ("Noto Sans CJK JP", "IPAexGothic", "IPAGothic", "Hiragino Sans", "Yu Gothic")
FONT_ADVICE = (
    "Some characters in the figures have no font here. For Japanese, Chinese or Korean, install "
    "Noto Sans CJK JP (fonts-noto-cjk on Debian), delete matplotlib's cache folder, and run "
    "lightprobe report again."
)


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


def line_style(index: int, init: str = "pretrained") -> dict[str, Any]:
    """Colour is never the only difference between two lines."""
    style = {"color": COLOURS[index], "marker": MARKERS[index], "linestyle": DASHES[init]}
    return style | ({} if init == "pretrained" else {"markerfacecolor": "white"})


def log_axis(axes: Any, name: str) -> None:
    """With plain numbers, and enough of them on a short range."""
    axes.set(**{f"{name}scale": "log"})
    axis = getattr(axes, f"{name}axis")
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axis.set_minor_formatter(NullFormatter())


COLUMN, PAGE = 3.15, 6.3
"""The widths of one and of two columns of an ACL paper, in inches."""
MAX_LINES = len(COLOURS)
CHARACTERS_PER_INCH = 17
SCORE_AND_ENDS = ["score", "low", "high"]


class Plot(NamedTuple):
    name: str
    caption: str
    figure: Figure


def panels(count: int, height: float = 1.7, **options: Any) -> tuple[Figure, list[Any]]:
    """One panel takes a column, and more take the page."""
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    size = (PAGE if count > 1 else COLUMN, height * rows + 0.4)
    figure = Figure(figsize=size, layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for spare in axes[count:]:
        spare.remove()
    return figure, axes[:count]


class Legend:
    """Below the panels, where it hides nothing. The figure grows to make room."""

    def __init__(self, styles: Mapping[str, Mapping[str, Any]] | None = None) -> None:
        self.entries = {label: Line2D([], [], **own) for label, own in (styles or {}).items()}

    def add(self, label: str, **style: Any) -> None:
        self.entries.setdefault(label, Line2D([], [], **style))

    def draw(self, figure: Figure) -> None:
        widest = max(map(len, self.entries)) + 8
        columns = max(int(figure.get_figwidth() * CHARACTERS_PER_INCH // widest), 1)
        figure.set_figheight(figure.get_figheight() + 0.15 * math.ceil(len(self.entries) / columns))
        handles, labels = list(self.entries.values()), list(self.entries)
        figure.legend(handles, labels, loc="outside lower center", ncols=columns)


def line_with_band(axes: Any, x: Any, values: Any, style: Mapping[str, Any]) -> None:
    """values: [points, 3], each a score and the two ends of its interval."""
    y, low, high = np.asarray(values, float).T
    axes.plot(x, y, **style)
    if len(x) == 1:
        axes.vlines(x, low, high, color=style["color"], linewidth=0.8)
    axes.fill_between(x, low, high, color=style["color"], alpha=0.2, linewidth=0)


def layer_axis(axes: Any) -> None:
    axes.set_xlabel("layer")
    axes.xaxis.set_major_locator(MaxNLocator(7, integer=True))


def short(name: str, most: int = 28) -> str:
    """Names that differ do so most often at one of their ends."""
    name = " ".join(name.split())
    return name if len(name) <= most else f"{name[: (most - 1) // 2]}…{name[-(most // 2) :]}"


def left_out(count: int, most: int) -> str:
    return f" Only the first {most} of {count} models are drawn." if count > most else ""
