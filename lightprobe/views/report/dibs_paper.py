"""The tables and figures of the DIBS report, and whether DIBS ranks probes as MDL does."""

from collections.abc import Iterator, Sequence
from itertools import compress, cycle
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from lightprobe.metrics import Metric
from lightprobe.store.study import Study
from lightprobe.views.drawing import (
    MARKERS,
    MAX_LINES,
    Plot,
    Style,
    legend_below,
    line_style,
    log_y_if_wide,
    panels,
    short,
)
from lightprobe.views.report.question import Question, questions_of
from lightprobe.views.report.table_formats import MAX_TABLES_OF_A_KIND, ReportTable, table_from
from lightprobe.views.text import joined, with_deviation
from probes.metrics.intervals import RESAMPLES

FAMILIES = {"hf": "Transformer", "lstm": "LSTM", "static": "Static vectors"}
QUARTILES = ["0-25", "26-50", "51-75", "76-100"]
MAX_EXAMPLES = 3
MIN_PROBES = 5


def families(study: Study) -> Iterator[ReportTable]:
    """Table 1."""
    titles, rows = {"score": "Score"} | {metric.name: metric.title for metric in study.shown}, []
    scored = study.chosen[study.chosen["dev_loss"].notna() | (study.chosen["control"] != "")]
    for (question, kind, init), models in scored.groupby(["question", "kind", "init"]):
        family = joined(FAMILIES.get(kind, kind), "" if init == "pretrained" else init)
        row = {"Task": question, "Family": family, "Models": len(models)}
        for name, title in titles.items():
            row[title] = with_deviation(models[name].mean(), models[name].std())
        rows.append(row)
    caption = "Mean and deviation over the models of each family, each at its chosen layer."
    caption = f"{caption} {study.direction}".strip()
    return table_from(
        "families", caption, rows if len(scored) > scored["question"].nunique() else []
    )


def quartiles(study: Study) -> Iterator[ReportTable]:
    """Table 2, for each model that has tagged and parsed one test set."""
    # What follows the task in a question's name tells its data.
    leading = study.leading.assign(
        data=study.leading["question"].str.replace(r"^\w+", "", regex=True)
    )
    tags, trees = (leading[leading["task"] == task] for task in ("upos", "distance"))
    both = tags.merge(trees, on=["model", "data"], suffixes=("", "_tree"))
    for count, row in enumerate(both.head(MAX_TABLES_OF_A_KIND).itertuples(), start=1):
        tagged, parsed = study.predictions(row.cell), study.predictions(row.cell_tree)
        if [line["words"] for line in tagged] != [line["words"] for line in parsed]:
            continue
        sentences = [
            (tag["words"], tag["accuracy"], tree["uuas_with_punctuation"])
            for tag, tree in zip(tagged, parsed, strict=True)
            if tag["accuracy"] is not None
        ]
        if len(sentences) >= len(QUARTILES):
            yield from _quartile_tables(f"quartiles-{count}", row.label + row.data, sentences)


def _quartile_tables(
    name: str, subject: str, sentences: Sequence[tuple[list[str], float, float]]
) -> Iterator[ReportTable]:
    """Each sentence is its words, its accuracy and its UUAS."""
    _, accuracies, uuas = zip(*sentences, strict=True)
    random = np.random.default_rng(0)
    tagging, parsing = quartile_of(accuracies, random), quartile_of(uuas, random)
    rows: list[dict[str, Any]] = [
        {"UUAS": quartile}
        | {
            f"Accuracy {other}": int(((parsing == n) & (tagging == m)).sum())
            for m, other in enumerate(QUARTILES)
        }
        for n, quartile in enumerate(QUARTILES)
    ]
    caption = f"{subject}: test sentences by their quartile in tagging and in UUAS, from the worst."
    yield from table_from(name, f"{caption} Ties fall at random.", rows)
    odd = list(compress(sentences, (tagging == 0) & (parsing == len(QUARTILES) - 1)))
    odd.sort(key=lambda sentence: (sentence[1], -len(sentence[0])))
    rows = [
        {"Sentence": " ".join(words)[:60], "Accuracy": float(accuracy), "UUAS": float(attached)}
        for words, accuracy, attached in odd[:MAX_EXAMPLES]
    ]
    caption = f"{subject}: sentences among the worst tagged and the best parsed."
    yield from table_from(f"{name}-examples", caption, rows)


def quartile_of(scores: Sequence[float], random: np.random.Generator) -> np.ndarray:
    """Many sentences tie at 1. Breaking ties by position would fake a correlation."""
    ranks = np.lexsort((random.random(len(scores)), np.asarray(scores))).argsort()
    return ranks * len(QUARTILES) // len(scores)


class Agreement(NamedTuple):
    """Spearman's rho between DIBS and the online code, with its 95% interval."""

    probes: int
    rho: float
    low: float
    high: float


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
    return Agreement(len(pairs), rho, float(low), float(high))


def _agreements(question: Question) -> dict[str, Agreement]:
    """By training settings: DIBS does not compare across those."""
    score, groups = _dibs_of(question).name, question.means.groupby("training")
    return {str(training): found for training, rows in groups if (found := agreement(rows, score))}


def _dibs_of(question: Question) -> Metric:
    """`dibs_bits`, where every probe with a DIBS has it and the two differ, and else `dibs`."""
    both = question.means.reindex(columns=["dibs", "dibs_bits"]).dropna(subset="dibs")
    differs = both["dibs_bits"].notna().all() and both["dibs"].ne(both["dibs_bits"]).any()
    return question.study.defined.metric("dibs_bits" if differs else "dibs")


def describe_agreement(question: Question) -> Iterator[str]:
    for training, found in _agreements(question).items():
        yield (
            f"Over {found.probes:,} probes{_at(training)}, {_dibs_of(question).title} and the "
            f"online code have a rank correlation of {found.rho:.2f} ({found.low:.2f} to "
            f"{found.high:.2f})."
        )


def agreement_table(study: Study) -> Iterator[ReportTable]:
    rows = [
        {
            "Task": question.name,
            "Training": training,
            "Score": _dibs_of(question).title,
            "Probes": found.probes,
            "Spearman": f"{found.rho:.2f}",
            "95% interval": f"{found.low:.2f} to {found.high:.2f}",
        }
        for question in questions_of(study)
        for training, found in _agreements(question).items()
    ]
    caption = "Rank correlation of DIBS with the online code, over models and layers."
    return table_from("agreement", caption, rows)


def dibs_against_mdl(question: Question) -> Iterator[Plot]:
    if not (agreements := _agreements(question)):
        return
    means, dibs = question.means, _dibs_of(question)
    figure, [axes] = panels(1)
    size, unit = (1000, "kilobits") if means["online_bits"].max() > 5000 else (1, "bits")
    rates = sorted(means["rate"].unique())
    shapes = dict(zip(rates, cycle(MARKERS))) if len(rates) > 1 else {}
    are_many = means["model"].nunique() > MAX_LINES
    legend: dict[str, Style] = {}
    for index, (model, rows) in enumerate(
        [("pretrained", means)] if are_many else means.groupby("model")
    ):
        style = line_style(index) | {"linestyle": "none", "alpha": 0.85}
        for (is_random, rate), part in rows.groupby(["is_random", "rate"]):
            point: Style = style | {"marker": shapes.get(rate, style["marker"])}
            face = "none" if is_random else None
            axes.plot(part["online_bits"] / size, part[dibs.name], markerfacecolor=face, **point)
        legend[short(model)] = style | {"marker": "", "linestyle": "-"} if shapes else style
    grey = {"color": "0.3", "linestyle": "none"}
    legend |= {f"rate {rate:g}": grey | {"marker": shape} for rate, shape in shapes.items()}
    if means["is_random"].any():
        legend["hollow: random"] = grey | {"marker": "o", "fillstyle": "none"}
    axes.set_xlabel(f"online code ({unit})")
    axes.set_ylabel(dibs.title if shapes else f"{dibs.title}, rate {rates[0]:g}")
    log_y_if_wide(axes)
    legend_below(figure, legend)
    rhos = ", ".join(f"{found.rho:.2f}{_at(training)}" for training, found in agreements.items())
    caption = (
        f"{question.name}: {dibs.title} against the online code, a point for each model, layer and "
        f"setting. Spearman's rho: {rhos}."
    )
    yield Plot("dibs-against-mdl", caption, figure)


def _at(training: str) -> str:
    return f" at {training}" if training else ""
