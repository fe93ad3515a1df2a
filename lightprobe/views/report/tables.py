"""The tables of a report. Each function yields those that the study has the results for."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

from lightprobe.store.choice import Choice
from lightprobe.store.study import Study
from lightprobe.store.ties import tied_places, transfers_of
from lightprobe.views.report.checkpoints import step_table
from lightprobe.views.report.interventions import effect_tables
from lightprobe.views.report.papers import (
    dibs_against_online,
    families,
    prompts,
    quartiles,
    surface,
)
from lightprobe.views.report.predictions import answers_of
from lightprobe.views.report.table import MAX_TABLES_OF_A_KIND, Table, text_table
from lightprobe.views.text import number, shown_lists, with_deviation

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
            **_beside_the_score(study.choices[row.question, row.model]),
            "Tied": _tied(study, row),
            "Baseline": row.baseline,
            "Text only": row.text_only,
            "Random": None if row.is_random else twins.get((row.question, row.model, "random")),
        }
        for row in study.leading.itertuples()
    ]
    over_seeds = " ± is the deviation over seeds." * bool(study.leading["seeds"].max() > 1)
    caption = "Each model at its chosen layer and setting, with the best trivial baseline."
    if any(choice.is_led_by_nested for choice in study.choices.values()):
        caption += " Under cross-validation the score is nested: each fold chose its own layer."
    return text_table("models", caption + over_seeds, rows)


def _tied(study: Study, row: Any) -> str:
    choice = study.choices[row.question, row.model]
    return tied_places(choice) if len(choice.tied) > 1 else ""


def _beside_the_score(choice: Choice) -> dict[str, float]:
    """Whichever of the nested score and the layer's own does not lead."""
    if choice.is_led_by_nested:
        return {"That layer alone": fmean(cell.score() for cell in choice.saved)}
    return {"Nested": fmean(cell.score() for cell in choice.nested)} if choice.nested else {}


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
        | {
            f"Tied layers on {study.transfers[test]}": " to ".join(
                map(number, choice.range_on(test))
            )
            for choice in [study.choices[row.question, row.model]]
            for test in transfers_of(choice)
            if len(choice.tied) > 1
        }
        for row in study.leading.itertuples()
        if (found := list(study.transfer_scores(row.place)))
    ]
    caption = "Transfer: each probe, at its chosen layer, on each further test."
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
    return text_table("quantities", "Each quantity at that layer alone, with the first seed.", rows)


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
