"""The tables of the two papers, for a study that has their tasks."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lightprobe.store.study import Study
from lightprobe.views.report.effort import agreements
from lightprobe.views.report.table import MAX_TABLES_OF_A_KIND, Table, text_table
from lightprobe.views.terminal import with_deviation
from lightprobe.views.warnings.evidence import best_baseline

FAMILIES = {"hf": "Transformer", "lstm": "LSTM", "static": "Static vectors"}
SURFACE_COLUMNS = {
    "Length MSE": ("length", "mse"),
    "Length F1": ("length", "f1_weighted"),
    "Substring F1": ("substring", "f1_weighted"),
    "Positive F1": ("substring", "f1_positive"),
    "Forward": ("character", "accuracy_forward"),
    "Backward": ("character", "accuracy_backward"),
}
QUARTILES = ["0-25", "26-50", "51-75", "76-100"]
EXAMPLES = 3


def families(study: Study) -> Iterator[Table]:
    """Table 1 of the DIBS report."""
    rows = []
    scored = study.chosen[study.chosen["dev_loss"].notna() | (study.chosen["control"] != "")]
    for (question, kind, init), own in scored.groupby(["question", "kind", "init"]):
        family = FAMILIES.get(kind, kind) + f", {init}" * (init != "pretrained")
        row = {"Task": question, "Family": family, "Models": len(own)}
        for name, title in {"score": "Score", **{m.name: m.title for m in study.shown}}.items():
            row[title] = with_deviation(own[name].mean(), own[name].std())
        rows.append(row)
    caption = "Mean and deviation over the models of each family, each at its chosen layer."
    caption = f"{caption} {study.direction}".strip()
    return text_table(
        "families", caption, rows if len(scored) > scored["question"].nunique() else []
    )


def dibs_against_online(study: Study) -> Iterator[Table]:
    rows = [
        {
            "Task": question,
            "Training": training,
            "Score": study.defined.metric(found.score).title,
            "Probes": found.probes,
            "Spearman": f"{found.rho:.2f}",
        }
        | {"95% interval": f"{found.low:.2f} to {found.high:.2f}"}
        for question, own in study.means.groupby("question")
        for training, found in agreements(own).items()
    ]
    caption = "Rank correlation of DIBS with the online code, over models and layers."
    return text_table("agreement", caption, rows)


def quartiles(study: Study) -> Iterator[Table]:
    """Table 2 of the DIBS report, for each model that has tagged and parsed one test set."""
    tags, trees = (study.leading[study.leading["task"] == task] for task in ("upos", "distance"))
    both = tags.merge(trees, on="model", suffixes=("", "_tree"))
    both = both[both["question"].str.removeprefix("upos").eq(
        both["question_tree"].str.removeprefix("distance")
    )]  # fmt: skip
    for count, row in enumerate(both.head(MAX_TABLES_OF_A_KIND).itertuples(), start=1):
        tagged, parsed = study.predictions(row.cell), study.predictions(row.cell_tree)
        if [line["words"] for line in tagged] != [line["words"] for line in parsed]:
            continue
        lines = [(a, b) for a, b in zip(tagged, parsed, strict=True) if a["accuracy"] is not None]
        if len(lines) < len(QUARTILES):
            continue
        random = np.random.default_rng(0)
        accuracy = quartile_of([line["accuracy"] for line, _ in lines], random)
        uuas = quartile_of([line["uuas_with_punctuation"] for _, line in lines], random)
        rows: list[dict[str, Any]] = [
            {"UUAS": name}
            | {
                f"Accuracy {other}": int(((uuas == n) & (accuracy == m)).sum())
                for m, other in enumerate(QUARTILES)
            }
            for n, name in enumerate(QUARTILES)
        ]
        subject = row.label + row.question.removeprefix("upos")
        caption = f"{subject}: test sentences by their quartile in tagging and in UUAS, from the "
        yield from text_table(f"quartiles-{count}", caption + "worst. Ties fall at random.", rows)
        odd = [lines[n] for n in np.flatnonzero((accuracy == 0) & (uuas == len(QUARTILES) - 1))]
        odd.sort(key=lambda pair: (pair[0]["accuracy"], -len(pair[0]["words"])))
        rows = [
            {"Sentence": " ".join(tag["words"])[:60], "Accuracy": float(tag["accuracy"])}
            | {"UUAS": float(tree["uuas_with_punctuation"])}
            for tag, tree in odd[:EXAMPLES]
        ]
        caption = f"{subject}: sentences among the worst tagged and the best parsed."
        yield from text_table(f"quartiles-{count}-examples", caption, rows)


def quartile_of(scores: Sequence[float], random: np.random.Generator) -> np.ndarray:
    """Many sentences tie at 1. Breaking ties by position would fake a correlation."""
    ranks = np.lexsort((random.random(len(scores)), np.asarray(scores))).argsort()
    return ranks * len(QUARTILES) // len(scores)


def surface(study: Study) -> Iterator[Table]:
    """Table 2 of Hiraoka and Okazaki (2024), with a row of baselines under each model."""
    found: dict[tuple[str, str, str], tuple[dict[str, Any], dict[str, Any]]] = {}
    for row in study.leading.itertuples():
        cell = study.cells[row.cell]
        level = cell["config"]["data"]["level"]
        data = [part for part in row.question.split(", ")[1:] if not part.startswith("data.level")]
        for title, (task, metric) in SURFACE_COLUMNS.items():
            if task == row.task and metric in cell["metrics"]:
                scores, baselines = found.setdefault((level, row.label, ", ".join(data)), ({}, {}))
                scores[title] = _percent(metric, getattr(row, metric))
                best = best_baseline(cell, study.defined.metric(metric))
                baselines[title] = _percent(metric, best[1] if best else None)
    rows = [
        {"Level": level, "Model": name, "Data": data} | dict.fromkeys(SURFACE_COLUMNS) | values
        for (level, model, data), parts in sorted(found.items())
        for name, values in zip((model, "trivial guess"), parts, strict=True)
    ]
    caption = "What vectors know of spelling. F1 is weighted, except that of the positive class. "
    return text_table("spelling", caption + "Forward and backward are accuracies, in %.", rows)


def prompts(study: Study) -> Iterator[Table]:
    """Table 3 of Hiraoka and Okazaki (2024)."""
    rows = [
        {"Model": row.label, "Setting": row.question.partition(", ")[2]}
        | {"F1": _percent("f1", row.score), "Constant guess": _percent("f1", row.baseline)}
        for row in study.leading[study.leading["task"] == "length_prompt"].itertuples()
    ]
    return text_table("prompts", "A word's length by prompting: weighted F1, in %.", rows)


def _percent(metric: str, value: float | None) -> str:
    return "" if value is None else f"{value * (1 if metric == 'mse' else 100):.2f}"
