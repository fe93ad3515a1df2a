"""Figures and a table of the predictions of each question's best model.

Each goes by what the predictions hold, so that a plugin's task gets those that suit it.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import dropwhile, islice
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import stats
from sklearn import metrics

from datamodules.treebanks.annotations import UNLABELLED
from lightprobe.metrics import rounded
from lightprobe.store.study import Study
from lightprobe.views.drawing import (
    COLOURS,
    COLUMN,
    GREY,
    MAX_LINES,
    Plot,
    legend_below,
    line_style,
    panels,
    short,
)
from lightprobe.views.report.question import Line, Question, questions_of
from lightprobe.views.report.spelling_paper import predicts_lengths
from lightprobe.views.report.table_formats import MAX_TABLES_OF_A_KIND, ReportTable, table_from

MAX_TEXT = 160
CONTEXT_WORDS = 6
COMMON = 5
"""A line that so many texts have does not tell them apart."""
MAX_ERRORS = 10
MAX_CLASSES = 18
FEW_CLASSES = 6
MAX_QUANTITIES = 6
MAX_BINS = 10
MIN_IN_BIN = 15
SQUARE = {"xlim": (-0.02, 1.02), "ylim": (-0.02, 1.02), "aspect": "equal"}
ROC_DASHES = ("-", "--", "-.", (0, (1, 1)), (0, (5, 1, 1, 1, 1, 1)), (0, (2, 2)), (0, (6, 3)))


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


def answers_of(lines: Sequence[Line]) -> Iterator[Answer]:
    """One for each row or labelled word. Lines that hold no probability of a class give none."""
    counts = Counter(part for line in lines for part in set(line.get("text", "").split("\n")))
    for line in lines:
        probability = line.get("probability")
        if isinstance(probability, float) and "text" in line:
            text = _marked(line["text"], counts, *line["span"])
            yield Answer(text, line["gold"], line["predicted"], probability)
        elif isinstance(probability, list) and "words" in line:
            for n, answer in enumerate(
                zip(line["gold"], line["predicted"], probability, strict=True)
            ):
                if answer[0] != UNLABELLED:
                    yield Answer(_in_context(line["words"], n), *answer)


def _in_context(words: Sequence[str], n: int) -> str:
    before, after = words[max(n - CONTEXT_WORDS, 0) : n], words[n + 1 : n + 1 + CONTEXT_WORDS]
    return " ".join([*before, f"[{words[n]}]", *after])


def _marked(text: str, counts: Counter[str], start: int, end: int) -> str:
    """`counts` say how many texts have each line. A long text loses a common system prompt."""
    if (start, end) != (0, len(text)):
        first = max(start - MAX_TEXT // 3, 0)
        text = f"{'…' if first else ''}{text[first:start]}[{text[start:end]}]{text[end:]}"
    elif len(text) > MAX_TEXT:
        rest = "\n".join(dropwhile(lambda part: counts[part] >= COMMON, text.split("\n")))
        text = text if rest in ("", text) else f"…{rest}"
    return text if len(text) <= MAX_TEXT else f"{text[: MAX_TEXT - 1]}…"


def confident_errors(study: Study) -> Iterator[ReportTable]:
    for count, question in enumerate(islice(questions_of(study), MAX_TABLES_OF_A_KIND), start=1):
        wrong = [answer for answer in answers_of(question.predictions) if not answer.is_right]
        wrong.sort(key=lambda answer: -answer.probability)
        columns = [name.capitalize() for name in Answer._fields]
        rows = [dict(zip(columns, answer, strict=True)) for answer in wrong[:MAX_ERRORS]]
        caption = f"{question.best_title}: the most confident errors."
        yield from table_from(f"errors-{count}", caption, rows)


def roc(question: Question) -> Iterator[Plot]:
    if not question.predicts("text", "probabilities"):
        return
    lines, has_folds = question.predictions, question.predicts("fold")
    classes = list(lines[0]["probabilities"])
    if len(classes) == 2:
        curves = {name: roc_curve(test, classes[1]) for name, test in _tests(question).items()}
        what = f"for the class {short(classes[1])}"
    else:
        commonest = Counter(line["gold"] for line in lines if line["gold"] in classes)
        curves = {name: roc_curve(lines, name) for name, _ in commonest.most_common(MAX_LINES)}
        what = f"for each of the {len(curves)} commonest classes against the rest"
    figure, [axes] = panels(1, height=2.6)
    for index, (name, curve) in enumerate(curves.items()):
        if curve:
            area = rounded(np.trapezoid(curve[1], curve[0]), question.best.low, question.best.high)
            label = short(name) if has_folds else f"{short(name)} ({area})"
            axes.plot(*curve, label=label, c=COLOURS[index], ls=ROC_DASHES[index])
    axes.plot([0, 1], [0, 1], label="chance", **GREY)
    axes.set(xlabel="false-positive rate", ylabel="recall", **SQUARE)
    legend_below(figure)
    what += ", over all folds together, unlike the AUROC" if has_folds else ", with the area"
    caption = f"{question.best_title}: ROC {what}. A curve under the diagonal is reversed."
    yield Plot("roc", caption, figure)


def roc_curve(lines: Sequence[Line], positive: str) -> tuple[np.ndarray, np.ndarray] | None:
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


def calibration(question: Question) -> Iterator[Plot]:
    answered = {name: list(answers_of(lines)) for name, lines in _tests(question).items()}
    if not (tests := {name: answers for name, answers in answered.items() if answers}):
        return
    classes = question.best_result.classes
    figure, [axes] = panels(1, height=2.6)
    for index, (name, answers) in enumerate(tests.items()):
        points = np.array([_claim(answer, classes) for answer in answers])
        count = np.clip(len(points) // MIN_IN_BIN, min(3, len(points)), MAX_BINS)
        bins = np.array_split(points[points[:, 0].argsort()], count)
        axes.plot(
            *np.array([part.mean(0) for part in bins]).T, label=short(name), **line_style(index)
        )
    axes.plot([0, 1], [0, 1], label="calibrated", **GREY)
    which = short(classes[1]) if len(classes) == 2 else "the predicted class"
    axes.set(xlabel=f"probability of {which}", ylabel="share that has that class", **SQUARE)
    legend_below(figure)
    caption = f"{question.best_title}: calibration, in bins of equally many answers."
    yield Plot("calibration", caption, figure)


def _claim(answer: Answer, classes: Sequence[str]) -> tuple[float, bool]:
    """The probability of a class, and whether it was the gold one. Of two classes, the second."""
    name = classes[1] if len(classes) == 2 else answer.predicted
    probability = answer.probability if answer.predicted == name else 1 - answer.probability
    return probability, answer.gold == name


def _tests(question: Question) -> dict[str, list[Line]]:
    """The test split's lines and each transfer test's, by name."""
    study, tests = question.study, {"own test": question.predictions}
    for line in study.predictions(question.best.cell, transfer=True):
        test = line["test"]
        if test in study.transfers and not question.best_result.is_training_file(test):
            tests.setdefault(study.transfers[test], []).append(line)
    return dict(list(tests.items())[:MAX_LINES])


def confusion(question: Question) -> Iterator[Plot]:
    result = question.best_result
    if (
        "accuracy" not in result.metrics
        or result.heads
        or not question.predicts("gold", "predicted")
    ):
        return
    if not isinstance(question.predictions[0]["gold"], str | list):  # It is a number.
        return
    pairs: Counter[tuple[str, str]] = Counter()
    for gold, predicted in ((line["gold"], line["predicted"]) for line in question.predictions):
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
    axes.set_xticks(range(len(names)), labels, rotation=90 if len(names) > 4 else 0, size=size + 1)
    axes.set_yticks(range(len(names)), labels, size=size + 1)
    axes.set(xlabel="predicted (% of the row)", ylabel="gold")
    axes.grid(False)
    caption = f"{question.best_title}: the % of each gold class that got each answer"
    caption += ", from 2% up." if len(names) > FEW_CLASSES else "."
    if len(totals) > MAX_CLASSES:
        caption += f" These are the {MAX_CLASSES} commonest classes."
    yield Plot("confusion", caption, figure)


def quantities(question: Question) -> Iterator[Plot]:
    lines = question.predictions
    if "r2" not in question.best_result.metrics or not question.predicts("gold", "predicted"):
        return
    if predicts_lengths(question):  # They have a figure that suits whole numbers.
        return
    gold, predicted = (pd.DataFrame([line[key] for line in lines]) for key in ("gold", "predicted"))
    names = gold.columns[:MAX_QUANTITIES]
    figure, all_axes = panels(len(names), height=2.4)
    for axes, name in zip(all_axes, names, strict=True):
        axes.plot(gold[name], predicted[name], ".", c=COLOURS[0], ms=2, alpha=0.5, rasterized=True)
        axes.axline((gold[name].mean(),) * 2, slope=1, color=COLOURS[1], linewidth=0.8)
        axes.set(title=short(name or ""), xlabel="true", ylabel="predicted")
    caption = (
        f"{question.best_title}: predicted against true values. A perfect answer lies on the line."
    )
    yield Plot("quantities", caption, figure)
