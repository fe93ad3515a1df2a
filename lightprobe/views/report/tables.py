"""The tables of scores that a study of any task can have."""

import math
from collections.abc import Iterator
from itertools import islice
from statistics import fmean
from typing import Any

from lightprobe.metrics import places_for, rounded, written
from lightprobe.store.choice import Choice, tied_places
from lightprobe.store.frames import varied_keys
from lightprobe.store.study import Study, value_name
from lightprobe.views.report.question import questions_of
from lightprobe.views.report.table_formats import MAX_TABLES_OF_A_KIND, ReportTable, table_from
from lightprobe.views.text import (
    rounded_interval,
    shown_lists,
    source_rows,
    with_deviation,
    with_interval,
)


def models(study: Study) -> Iterator[ReportTable]:
    twins = study.chosen.set_index(["question", "model", "init"])["score"]
    rows = [
        {
            "Task": row.question,
            "Model": row.label,
            "Layer": row.layer,
            "Setting": row.setting,
            "Metric": written(row.headline),
            "Score": with_deviation(row.score, row.score_seed_sd, places_for(row.low, row.high)),
            "95% interval": rounded_interval(row.low, row.high),
            **_choice_columns(study.choices[row.question, row.model], row.low, row.high),
            **{
                title: rounded(score, row.low, row.high)
                for title, score in {
                    "Baseline": row.baseline,
                    "Text only": row.text_only,
                    "Random": None
                    if row.is_random
                    else twins.get((row.question, row.model, "random")),
                }.items()
                if score is not None
            },
        }
        for row in study.leading.itertuples()
    ]
    caption = "Each model at its chosen layer and setting, with the best trivial baseline."
    if any(choice.is_led_by_nested for choice in study.choices.values()):
        caption += " Under cross-validation the score is nested: each fold chose its own layer."
    if study.leading["seeds"].max() > 1:
        caption += " ± is the deviation over seeds."
    return table_from("models", caption, rows)


def _choice_columns(choice: Choice, low: float, high: float) -> dict[str, Any]:
    """Whichever of the nested score and the layer's own does not lead, and the tied layers."""
    columns: dict[str, Any] = {}
    if choice.is_led_by_nested:
        columns["That layer alone"] = rounded(
            fmean(cell.score() for cell in choice.saved), low, high
        )
    elif choice.nested:
        columns["Nested"] = rounded(fmean(cell.score() for cell in choice.nested), low, high)
    return columns | {"Tied": tied_places(choice) if len(choice.tied) > 1 else ""}


def baselines(study: Study) -> Iterator[ReportTable]:
    rows = [
        {"Task": row.question, "Model": row.label, "Metric": written(row.headline)}
        | {"Probe": rounded(cell.score, row.low, row.high), "Baseline": name}
        | {"Its score": rounded(rival.metrics[row.headline], row.low, row.high)}
        | {"The probe's lead": with_interval(lead.value, *lead.interval)}
        for row in study.leading.itertuples()
        if (cell := study.reported[row.cell]).other_baselines
        for name, rival in cell.rival_baselines.items()
        if (lead := rival.difference)
    ]
    caption = "The probe against each baseline on the same test rows, with a paired 95% interval."
    return table_from("baselines", caption + _first_seed(study), rows)


def sources(study: Study) -> Iterator[ReportTable]:
    rows = [
        {"Task": row.question, "Model": row.label} | source
        for row in study.leading.itertuples()
        for source in source_rows(study.reported[row.cell])
    ]
    caption = "Each source, tested by a probe that was fitted to the others."
    return table_from("sources", caption + _first_seed(study), rows)


def _first_seed(study: Study) -> str:
    return " Scores are of the first seed." if study.leading["seeds"].max() > 1 else ""


def by_quantity(study: Study) -> Iterator[ReportTable]:
    rows = [
        {
            "Task": row.question,
            "Model": row.label,
            "Layer": row.layer,
            "Quantity": name,
            "R2": rounded(scores.metrics["r2"], *scores.intervals["r2"]),
            "95% interval": rounded_interval(*scores.intervals["r2"]),
            "Text only": rounded(rival.metrics["r2"], *scores.intervals["r2"])
            if (rival := scores.text_only) and "r2" in rival.metrics
            else "",
        }
        for row in study.leading.itertuples()
        for name, scores in study.cells[row.cell].heads.items()
        if "r2" in scores.metrics
    ]
    return table_from("quantities", "Each quantity at that layer alone, with the first seed.", rows)


def lists(study: Study) -> Iterator[ReportTable]:
    """What scores have listed, such as the best units."""
    for count, question in enumerate(islice(questions_of(study), MAX_TABLES_OF_A_KIND), start=1):
        for place, (title, rows) in enumerate(shown_lists(question.best_result), start=1):
            caption = f"{title}: {question.best_title}."
            titled = [{key.capitalize(): value for key, value in row.items()} for row in rows]
            yield from table_from(f"list-{count}-{place}", caption, titled)


def cell_table(study: Study) -> ReportTable:
    """A row for each cell, which the page can sort and filter."""
    shown_apart = ("task", "backbone.name", "backbone.kind", "backbone.layer")
    told = " ".join({*study.places["question"], *study.places["setting"]})
    keys = [
        key
        for key in varied_keys(study.frame)
        if key not in shown_apart and (f"{key}=" in told or key.endswith(("seed", ".init")))
    ]
    probes = study.probes[study.probes["control"] == ""].to_dict("records")
    rows: list[dict[str, Any]] = [
        {"task": row["task"], "model": row["model"], "layer": row["layer"]}
        | {key: value_name(cell[key]) for key in keys}
        | {"metric": written(row["headline"])}
        | _headline_columns(study, row, cell.get(f"control.random.{row['headline']}"))
        | {metric.title: row.get(metric.name) for metric in study.shown}
        | {
            "dev loss": row["dev_loss"],
            "penalty": cell.get("penalty"),
            "warnings": cell["warnings"],
        }
        for row, cell in zip(probes, study.frame.to_dict("records"), strict=True)
    ]
    return next(table_from("cells", study.direction, rows))


def _headline_columns(study: Study, probe: dict[Any, Any], twin: float | None) -> dict[str, str]:
    """Each to the digits that its test's interval bears out."""

    def shown(score: float | None, test: str = "") -> str:
        ends = (probe.get(f"{test}.{end}".lstrip("."), math.nan) for end in ("low", "high"))
        return "" if score is None else rounded(score, *ends)

    return (
        {key: shown(probe[key]) for key in ("score", "low", "high", "baseline")}
        | {"text only": shown(probe["text_only"])}
        | {f"on {name}": shown(probe.get(test), test) for test, name in study.transfers.items()}
        | {"random": shown(twin)}
    )
