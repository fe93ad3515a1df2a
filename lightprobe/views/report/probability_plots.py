"""ROC and calibration, from the predictions of the chosen cell."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from sklearn import metrics

from lightprobe.views.report.answers import answers_of
from lightprobe.views.report.plot import MAX_LINES, Legend, Plot, panels, short
from lightprobe.views.report.study import Study
from lightprobe.views.style import COLOURS, GREY, line_style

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
