"""What a report's figures share: their sizes in a paper, panels and legends."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from lightprobe.views.style import COLOURS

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
