"""The tables of a report. Each function yields those that the study has the results for."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from lightprobe.report.agreement import agreements
from lightprobe.report.answers import answers_of
from lightprobe.report.effects import effect_tables
from lightprobe.report.formats import Table
from lightprobe.report.over_steps import step_table
from lightprobe.report.study import Study
from lightprobe.results.cautions import best_baseline
from lightprobe.results.lists import shown_lists
from lightprobe.results.nested import optimism
from lightprobe.results.terminal import number, with_deviation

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
MAX_TABLES_OF_A_KIND = 8
MAX_ERRORS = 10
EXAMPLES = 3


def all_tables(study: Study) -> list[Table]:
    makers = (
        models,
        step_table,
        interventions,
        transfer,
        by_quantity,
        confident_errors,
        lists,
        families,
        dibs_against_online,
        quartiles,
        surface,
        prompts,
    )
    return [table for make in makers for table in make(study)]


def text_table(name: str, caption: str, rows: Sequence[dict[str, Any]]) -> Iterator[Table]:
    """Nothing, if there are no rows. Columns with nothing in them are left out."""
    texts = [{k: number(x) for k, x in row.items() if pd.notna(x) and x != ""} for row in rows]
    filled = {key for row in texts for key in row}
    columns = [key for key in dict.fromkeys(key for row in rows for key in row) if key in filled]
    if rows:
        yield Table(name, caption, columns, [[row.get(k, "") for k in columns] for row in texts])


def models(study: Study) -> Iterator[Table]:
    twins = study.chosen.set_index(["question", "model", "init"])["score"]
    rows = [
        {
            "Task": row.question,
            "Model": row.label,
            "Layer": row.layer,
            "Setting": row.setting,
            "Metric": row.headline,
            "Score": with_deviation(row.score, row.score_seed_sd),
            "95% interval": f"{number(row.low)} to {number(row.high)}",
            "Each fold's own layer": _without_optimism(study, row),
            "Baseline": row.baseline,
            "Text only": row.text_only,
            "Random": None if row.is_random else twins.get((row.question, row.model, "random")),
        }
        for row in study.leading.itertuples()
    ]
    over_seeds = " ± is the deviation over seeds." * bool(study.leading["seeds"].max() > 1)
    caption = "Each model at the layer and setting of its lowest dev loss, with the best trivial "
    return text_table("models", caption + "baseline." + over_seeds, rows)


def _without_optimism(study: Study, row: Any) -> float | None:
    best = study.cells[row.cell]
    gap = optimism(best, study.candidates(row))
    return None if gap is None else best["metrics"][row.headline] - gap


def interventions(study: Study) -> Iterator[Table]:
    return (table for own in effect_tables(study) for table in text_table(*own))


def transfer(study: Study) -> Iterator[Table]:
    """With several training files, this is the matrix of those against the test files."""
    rows = [
        {"Task": row.question, "Model": row.label, "Layer": row.layer, "Metric": row.headline}
        | {"Own test": row.score}
        | {
            f"On {name}": f"{number(score)} ({number(low)} to {number(high)})"
            for name, score, low, high, _ in found
        }
        for row in study.leading.itertuples()
        if (found := list(study.transfer_scores(row.place)))
    ]
    caption = "Transfer: each probe, at its best layer on its own dev split, on each further test."
    return text_table("transfer", caption, rows)


def by_quantity(study: Study) -> Iterator[Table]:
    rows = [
        {"Task": row.question, "Model": row.label, "Layer": row.layer, "Quantity": name}
        | {
            "R2": own["metrics"]["r2"],
            "95% interval": " to ".join(map(number, own["intervals"]["r2"])),
        }
        | {"Text only": own.get("text_only", {}).get("metrics", {}).get("r2")}
        for row in study.leading.itertuples()
        for name, own in study.cells[row.cell]["heads"].items()
        if "r2" in own["metrics"]
    ]
    return text_table("quantities", "Each quantity apart, with the first seed.", rows)


def confident_errors(study: Study) -> Iterator[Table]:
    for count, row in enumerate(study.best_of_questions[:MAX_TABLES_OF_A_KIND], start=1):
        wrong = [own for own in answers_of(study.predictions(row.cell)) if not own.is_right]
        wrong.sort(key=lambda own: -own.probability)
        rows = [
            {
                "Text": own.text,
                "Gold": own.gold,
                "Predicted": own.predicted,
                "Probability": own.probability,
            }
            for own in wrong[:MAX_ERRORS]
        ]
        caption = f"{row.question} from {row.label}, layer {row.layer}: the most confident errors."
        yield from text_table(f"errors-{count}", caption, rows)


def lists(study: Study) -> Iterator[Table]:
    """What scores have listed, such as the best units."""
    for count, row in enumerate(study.best_of_questions[:MAX_TABLES_OF_A_KIND], start=1):
        for place, (title, rows) in enumerate(shown_lists(study.cells[row.cell]), start=1):
            caption = f"{title}: {study.best_of(row.question)[1]}."
            titled = [{key.capitalize(): x for key, x in own.items()} for own in rows]
            yield from text_table(f"list-{count}-{place}", caption, titled)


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
    caption = "Mean and deviation over the models of each family, each at its best layer on dev."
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
