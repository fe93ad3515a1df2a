"""The tables of a report. Each function yields those that the study has the results for."""

from collections.abc import Iterator
from typing import Any

from lightprobe.report.answers import answers_of
from lightprobe.report.effects import effect_tables
from lightprobe.report.formats import MAX_TABLES_OF_A_KIND, Table, text_table
from lightprobe.report.over_steps import step_table
from lightprobe.report.paper_tables import (
    dibs_against_online,
    families,
    prompts,
    quartiles,
    surface,
)
from lightprobe.report.study import Study
from lightprobe.results.lists import shown_lists
from lightprobe.results.nested import optimism
from lightprobe.results.terminal import number, with_deviation

MAX_ERRORS = 10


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
            for name, score, low, high in found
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
