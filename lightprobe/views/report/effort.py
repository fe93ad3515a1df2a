"""Whether DIBS ranks probes as the online code does."""

from collections.abc import Iterator
from itertools import cycle
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from lightprobe.metrics import HEADLINE, RATE
from lightprobe.store.definitions import Definitions
from lightprobe.store.result import describe_place
from lightprobe.store.study import Study
from lightprobe.views.drawing import (
    MARKERS,
    MAX_LINES,
    Legend,
    Plot,
    left_out,
    line_style,
    log_axis,
    panels,
    short,
)
from lightprobe.views.report.layers import CURVES
from probes.metrics.intervals import RESAMPLES

MIN_PROBES = 5


class Agreement(NamedTuple):
    probes: int
    rho: float
    low: float
    high: float
    score: str
    """Which DIBS it is of."""


def dibs_of(means: pd.DataFrame) -> str:
    """`dibs_bits`, where every probe with a DIBS has it and the two differ, and else `dibs`."""
    both = means.reindex(columns=["dibs", "dibs_bits"]).dropna(subset="dibs")
    differs = both["dibs_bits"].notna().all() and both["dibs"].ne(both["dibs_bits"]).any()
    return "dibs_bits" if differs else "dibs"


def agreements(means: pd.DataFrame) -> dict[str, Agreement]:
    """For one question, by training settings: DIBS does not compare across those."""
    score = dibs_of(means)
    found = {str(training): agreement(own, score) for training, own in means.groupby("training")}
    return {training: own for training, own in found.items() if own}


def agreement(means: pd.DataFrame, score: str = "dibs") -> Agreement | None:
    """Spearman's rho over one question's probes, with a 95% interval from resampling them.

    Layers of one model are not independent, so the interval is if anything too narrow.
    """
    pairs = means.reindex(columns=[score, "online_bits"]).dropna().to_numpy()
    if len(pairs) < MIN_PROBES or not np.ptp(pairs, axis=0).all():
        return None
    draws = pairs[np.random.default_rng(0).integers(len(pairs), size=(RESAMPLES, len(pairs)))]
    draws = draws[np.ptp(draws, axis=1).all(-1)]
    ranks = stats.rankdata(draws, axis=1)
    low, high = np.percentile(stats.pearsonr(*ranks.T, axis=0).statistic, [2.5, 97.5])
    rho = float(stats.spearmanr(pairs).statistic)
    return Agreement(len(pairs), rho, float(low), float(high), score)


def curves(study: Study, question: str, means: pd.DataFrame) -> Iterator[Plot]:
    """Figure 1 of the DIBS report."""
    chosen = study.chosen[study.chosen["question"] == question]
    rows = list(chosen.itertuples())
    defined = Definitions.stored_in(*(study.cells[row.cell] for row in rows))
    shown = [own for own in defined.curves.values() if not (own.detail_of or own.name in CURVES)]
    if not shown:
        return
    models = list(dict.fromkeys(chosen["model"]))
    figure, all_axes = panels(len(shown))
    loss = f"test loss ({study.cells[rows[0].cell]['definitions']['loss_unit']})"
    rates = {row.cell: f"{row.rate:g}" for row in rows}
    distinct, legend = sorted(set(rates.values()), key=float), Legend()
    for axes, curve in zip(all_axes, shown, strict=True):
        for row in rows:
            points, index = study.record(row)["curves"].get(curve.name), models.index(row.model)
            if points and index < MAX_LINES:
                style = line_style(index, row.init)
                axes.plot(*curve.line(points), **style)
                label = f"{short(row.model)}, {describe_place(study.cells[row.cell])}"
                label += f", rate {rates[row.cell]}" * (len(distinct) > 1)
                legend.add(label, **line_style(index))
        x_label = curve.x_label.replace(RATE, " or ".join(distinct))
        y_label = (curve.y_label or loss).replace(HEADLINE, rows[0].headline)
        axes.set(title=curve.title.partition(":")[0], xlabel=x_label, ylabel=y_label)
        if not curve.is_logarithmic:
            continue
        log_axis(axes, "x")
        if axes.dataLim.y1 > 20 * axes.dataLim.y0 > 0:
            log_axis(axes, "y")
    for init in sorted(set(chosen["init"]) - {"pretrained"}):
        legend.add(f"hollow: {init}", **line_style(0, init) | {"color": "0.3"})
    legend.draw(figure)
    caption = f"{question}. {'. '.join(curve.title for curve in shown)}"
    caption += ". Each model is at its chosen layer, with its first seed."
    yield Plot("curves", caption + left_out(len(models), MAX_LINES), figure)


def dibs_against_mdl(study: Study, question: str, means: pd.DataFrame) -> Iterator[Plot]:
    if not (ranked := agreements(means)):
        return
    figure, [axes] = panels(1)
    size, unit = (1000, "kilobits") if means["online_bits"].max() > 5000 else (1, "bits")
    legend, many = Legend(), means["model"].nunique() > MAX_LINES
    score, rates = study.defined.metric(dibs_of(means)), sorted(means["rate"].unique())
    shapes = dict(zip(rates, cycle(MARKERS))) if len(rates) > 1 else {}
    for index, (model, own) in enumerate(
        [("pretrained", means)] if many else means.groupby("model")
    ):
        style = line_style(index) | {"linestyle": "none", "alpha": 0.85}
        for (is_random, rate), part in own.groupby(["is_random", "rate"]):
            look = style | ({"markerfacecolor": "none"} if is_random else {})
            look["marker"] = shapes.get(rate, style["marker"])
            axes.plot(part["online_bits"] / size, part[score.name], **look)
        legend.add(short(model), **style | ({"marker": "", "linestyle": "-"} if shapes else {}))
    for rate, shape in shapes.items():
        legend.add(f"rate {rate:g}", color="0.3", marker=shape, linestyle="none")
    if means["is_random"].any():
        legend.add("hollow: random", color="0.3", marker="o", fillstyle="none", linestyle="none")
    axes.set(
        xlabel=f"online code ({unit})", ylabel=score.title + f", rate {rates[0]:g}" * (not shapes)
    )
    if means[score.name].max() > 20 * means[score.name].min() > 0:
        log_axis(axes, "y")
    legend.draw(figure)
    caption = (
        f"{question}: {score.title} against the online code, a point for each model, layer and "
    )
    rhos = ", ".join(f"{own.rho:.2f}" + f" at {key}" * bool(key) for key, own in ranked.items())
    yield Plot("dibs-against-mdl", caption + f"setting. Spearman's rho: {rhos}.", figure)
