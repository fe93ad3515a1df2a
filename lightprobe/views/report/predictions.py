"""A classifier's stored predictions, as one answer for each row or word."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy import stats
from sklearn import metrics

from datamodules.treebanks.annotations import UNLABELLED
from lightprobe.store.study import Study
from lightprobe.views.drawing import (
    COLOURS,
    COLUMN,
    GREY,
    MAX_LINES,
    Legend,
    Plot,
    line_style,
    panels,
    short,
)
from lightprobe.views.report.trees import undirected_trees

MAX_TEXT = 160
CONTEXT_WORDS = 6


class Answer(NamedTuple):
    text: str
    """A marked part or a tagged word stands in square brackets."""
    gold: str
    predicted: str
    probability: float
    """Of the predicted class."""

    @property
    def is_right(self) -> bool:
        return self.gold == self.predicted


def answers_of(lines: Iterable[Mapping[str, Any]]) -> Iterator[Answer]:
    """None for records that hold no probability of a class."""
    for line in lines:
        sure = line.get("probability")
        if isinstance(sure, float) and "text" in line:
            yield Answer(
                _marked(line["text"], *line["span"]), line["gold"], line["predicted"], sure
            )
        elif isinstance(sure, list) and "words" in line:
            words = line["words"]
            for n, own in enumerate(zip(line["gold"], line["predicted"], sure, strict=True)):
                if own[0] != UNLABELLED:
                    before, after = (
                        words[max(n - CONTEXT_WORDS, 0) : n],
                        words[n + 1 :][:CONTEXT_WORDS],
                    )
                    yield Answer(" ".join([*before, f"[{words[n]}]", *after]), *own)


def _marked(text: str, start: int, end: int) -> str:
    if (start, end) != (0, len(text)):
        first = max(start - MAX_TEXT // 3, 0)
        text = f"{'…' * (first > 0)}{text[first:start]}[{text[start:end]}]{text[end:]}"
    return text if len(text) <= MAX_TEXT else f"{text[: MAX_TEXT - 1]}…"


BINS = 10
MIN_IN_BIN = 15
SQUARE = {"xlim": (-0.02, 1.02), "ylim": (-0.02, 1.02), "aspect": "equal"}
DASHES = ("-", "--", "-.", (0, (1, 1)), (0, (5, 1, 1, 1, 1, 1)), (0, (2, 2)), (0, (6, 3)))

Lines = list[dict[str, Any]]


def roc(study: Study, question: str, means: pd.DataFrame) -> Iterator[Plot]:
    row, subject = study.best_of(question)
    lines = study.predictions(row.cell)
    if not lines or not {"text", "probabilities"} <= lines[0].keys():
        return
    classes, has_folds = list(lines[0]["probabilities"]), "fold" in lines[0]
    if len(classes) == 2:
        tests = _tests(study, row.cell, lines)
        curves = {name: roc_curve(own, classes[1]) for name, own in tests.items()}
        what = f"for the class {short(classes[1])}"
    else:
        commonest = Counter(line["gold"] for line in lines if line["gold"] in classes)
        curves = {name: roc_curve(lines, name) for name, _ in commonest.most_common(MAX_LINES)}
        what = f"for each of the {len(curves)} commonest classes against the rest"
    figure, [axes] = panels(1, height=2.6)
    legend = Legend()
    for index, (name, curve) in enumerate(curves.items()):
        if curve:
            style: dict[str, Any] = {"color": COLOURS[index], "linestyle": DASHES[index]}
            axes.plot(*curve, **style)
            area = f" ({np.trapezoid(curve[1], curve[0]):.3f})" * (not has_folds)
            legend.add(short(name) + area, **style)
    axes.plot([0, 1], [0, 1], **GREY)
    legend.add("chance", **GREY)
    axes.set(xlabel="false-positive rate", ylabel="recall", **SQUARE)
    legend.draw(figure)
    what += ", over all folds together, unlike the AUROC" if has_folds else ", with the area"
    caption = f"{subject}: ROC {what}. A curve under the diagonal is reversed."
    yield Plot("roc", caption, figure)


def roc_curve(lines: Lines, positive: str) -> tuple[np.ndarray, np.ndarray] | None:
    """False-positive rates and recalls, if the lines have both positives and negatives."""
    truths = np.array([line["gold"] == positive for line in lines])
    if truths.all() or not truths.any():
        return None
    shares = pd.DataFrame(line["probabilities"] for line in lines)
    # The others' sum keeps its digits where the class's own share has been rounded to 1.
    with np.errstate(divide="ignore"):
        odds = shares[positive].to_numpy() / shares.drop(columns=positive).sum(axis=1).to_numpy()
    rates, recalls, _ = metrics.roc_curve(truths, stats.rankdata(odds))  # Odds may be infinite.
    return rates, recalls


def calibration(study: Study, question: str, means: pd.DataFrame) -> Iterator[Plot]:
    row, subject = study.best_of(question)
    tests = _tests(study, row.cell, study.predictions(row.cell))
    answers = {name: own for name, lines in tests.items() if (own := list(answers_of(lines)))}
    if not answers:
        return
    classes = study.cells[row.cell]["classes"]
    figure, [axes] = panels(1, height=2.6)
    legend = Legend()
    for index, (name, own) in enumerate(answers.items()):
        points = np.array([(answer.probability, answer.is_right) for answer in own])
        if len(classes) == 2:
            said, gold = classes[1] == np.array([(x.predicted, x.gold) for x in own]).T
            points = np.stack([np.where(said, points[:, 0], 1 - points[:, 0]), gold], 1)
        bins = np.array_split(
            points[points[:, 0].argsort()], np.clip(len(own) // MIN_IN_BIN, min(3, len(own)), BINS)
        )
        axes.plot(*np.array([part.mean(0) for part in bins]).T, **line_style(index))
        legend.add(short(name), **line_style(index))
    axes.plot([0, 1], [0, 1], **GREY)
    legend.add("calibrated", **GREY)
    which = short(classes[1]) if len(classes) == 2 else "the predicted class"
    axes.set(xlabel=f"probability of {which}", ylabel="share that has that class", **SQUARE)
    legend.draw(figure)
    caption = f"{subject}: calibration, in bins of equally many answers."
    yield Plot("calibration", caption, figure)


def _tests(study: Study, cell: int, lines: Lines) -> dict[str, Lines]:
    """The test split's lines and each transfer test's, by name."""
    tests = {"own test": lines}
    for line in study.predictions(cell, transfer=True):
        if line["test"] in study.transfers and not study.is_own_test(cell, line["test"]):
            tests.setdefault(study.transfers[line["test"]], []).append(line)
    return dict(list(tests.items())[:MAX_LINES])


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
