"""Figures drawn from one cell's predictions: the chosen cell."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from datamodules.treebanks.annotations import UNLABELLED
from lightprobe.views.report.parse_plots import undirected_trees
from lightprobe.views.report.plot import COLUMN, Plot, panels, short
from lightprobe.views.report.study import Study
from lightprobe.views.style import COLOURS

MAX_CLASSES = 18
FEW_CLASSES = 6
MAX_LENGTH = 20
MAX_QUANTITIES = 6


def from_predictions(study: Study, question: str, means: pd.DataFrame) -> Iterator[Plot]:
    row, subject = study.best_of(question)
    if not (lines := study.predictions(row.cell)):
        return
    # By what the records hold, so that a plugin's task gets the plot that suits it, or none.
    first = lines[0]
    if not {"gold", "predicted"} <= first.keys():
        return
    if "surface" in first and first["gold"] == len(first["surface"]):
        yield _lengths(lines, subject)
    elif "predicted_with_punctuation" in first:
        yield undirected_trees(lines, subject)
    elif "r2" in study.cells[row.cell]["metrics"]:
        yield _quantities(lines, subject)
    elif "accuracy" in study.cells[row.cell]["metrics"] and not study.cells[row.cell]["heads"]:
        yield _confusion(lines, subject)


def _confusion(lines: list[dict[str, Any]], subject: str) -> Plot:
    pairs: Counter[tuple[str, str]] = Counter()
    for gold, predicted in ((line["gold"], line["predicted"]) for line in lines):
        if isinstance(gold, list):
            pairs.update(
                pair for pair in zip(gold, predicted, strict=True) if pair[0] != UNLABELLED
            )
        else:
            pairs[gold, predicted] += 1
    totals: Counter[str] = Counter()
    for (gold, _), count in pairs.items():
        totals[gold] += count
    names = sorted(name for name, _ in totals.most_common(MAX_CLASSES))
    shares = np.array([[pairs[gold, said] / totals[gold] for said in names] for gold in names])

    figure = Figure(figsize=(COLUMN, COLUMN), layout="constrained")
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    size = 5 if len(names) > 10 else 7
    for (y, x), share in np.ndenumerate(shares):
        if share >= 0.02 or len(names) <= FEW_CLASSES:
            colour = "white" if share > 0.6 else "black"
            axes.text(x, y, f"{share * 100:.0f}", ha="center", va="center", size=size, c=colour)
    labels = [short(name, 16) for name in names]
    axes.set_xticks(range(len(names)), labels, rotation=90 * (len(names) > 4), size=size + 1)
    axes.set_yticks(range(len(names)), labels, size=size + 1)
    axes.set(xlabel="predicted (% of the row)", ylabel="gold")
    axes.grid(False)
    caption = f"{subject}: the % of each gold class that got each answer"
    caption += ", from 2% up." if len(names) > FEW_CLASSES else "."
    caption += f" These are the {MAX_CLASSES} commonest classes." * (len(totals) > MAX_CLASSES)
    return Plot("confusion", caption, figure)


def _quantities(lines: list[dict[str, Any]], subject: str) -> Plot:
    gold, predicted = (pd.DataFrame([line[key] for line in lines]) for key in ("gold", "predicted"))
    names = gold.columns[:MAX_QUANTITIES]
    figure, all_axes = panels(len(names), height=2.4)
    for axes, name in zip(all_axes, names, strict=True):
        axes.plot(gold[name], predicted[name], ".", c=COLOURS[0], ms=2, alpha=0.5, rasterized=True)
        axes.axline((gold[name].mean(),) * 2, slope=1, color=COLOURS[1], linewidth=0.8)
        axes.set(title=short(name or ""), xlabel="true", ylabel="predicted")
    caption = f"{subject}: predicted against true values. A perfect answer lies on the line."
    return Plot("quantities", caption, figure)


def _lengths(lines: list[dict[str, Any]], subject: str) -> Plot:
    """Figure 3 of Hiraoka and Okazaki (2024)."""
    every = pd.DataFrame(lines).groupby("gold")["predicted"].apply(list)
    groups = every.head(MAX_LENGTH)
    figure, [axes] = panels(1)
    axes.boxplot(
        list(groups),
        positions=groups.index,
        manage_ticks=False,
        widths=0.6,
        flierprops={"marker": ".", "markersize": 1.5, "rasterized": True},
        medianprops={"color": COLOURS[0]},
    )
    axes.axline((1, 1), slope=1, color=COLOURS[1], linewidth=0.8, zorder=1)
    axes.set(xlabel="true length", ylabel="predicted length")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(8, integer=True))
    caption = f"{subject}: predicted against true length. A perfect answer lies on the line."
    caption += f" Lengths past {groups.index[-1]} are left out." * (len(every) > MAX_LENGTH)
    return Plot("lengths", caption, figure)
