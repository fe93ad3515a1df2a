"""What a report's figures share: their sizes in a paper, panels and legends."""

import math
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from lightprobe.results.style import COLOURS

COLUMN, PAGE = 3.15, 6.3
"""The widths of one and of two columns of an ACL paper, in inches."""
MAX_LINES = len(COLOURS)
CHARACTERS_PER_INCH = 17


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

    def __init__(self) -> None:
        self.entries: dict[str, Line2D] = {}

    def add(self, label: str, **style: Any) -> None:
        self.entries.setdefault(label, Line2D([], [], **style))

    def draw(self, figure: Figure) -> None:
        widest = max(map(len, self.entries)) + 8
        columns = max(int(figure.get_figwidth() * CHARACTERS_PER_INCH // widest), 1)
        figure.set_figheight(figure.get_figheight() + 0.15 * math.ceil(len(self.entries) / columns))
        handles, labels = list(self.entries.values()), list(self.entries)
        figure.legend(handles, labels, loc="outside lower center", ncols=columns)


def short(name: str, most: int = 28) -> str:
    """Names that differ do so most often at one of their ends."""
    name = " ".join(name.split())
    return name if len(name) <= most else f"{name[: (most - 1) // 2]}…{name[-(most // 2) :]}"


def left_out(count: int, most: int) -> str:
    return f" Only the first {most} of {count} models are drawn." if count > most else ""
