"""What a study found, in sentences."""

from typing import Any

import pandas as pd

from lightprobe.store.files import describe_older
from lightprobe.store.result import describe_place
from lightprobe.store.study import Study
from lightprobe.store.ties import describe_choice, describe_models
from lightprobe.views.report.checkpoints import describe_courses
from lightprobe.views.report.effort import agreements
from lightprobe.views.report.interventions import effect_findings
from lightprobe.views.text import number
from lightprobe.views.warnings.evidence import warnings_by_kind

MAX_MODELS = 8
PLACE_KEYS = ("backbone.site=", "backbone.head=")


def findings(study: Study) -> dict[str, list[str]]:
    """By question."""
    found = {}
    for question, models in study.leading.groupby("question"):
        lines = [_on_model(study, row) for row in models.head(MAX_MODELS).itertuples()]
        if len(models) > MAX_MODELS:
            lines.append(f"The table of models has {len(models) - MAX_MODELS:,} more.")
        lines += describe_models(
            {row.label: study.choices[row.question, row.model] for row in models.itertuples()}
        )
        lines += describe_courses(study, question)
        for training, ranked in agreements(study.means.query("question == @question")).items():
            probes = f"{ranked.probes:,} probes" + f" at {training}" * bool(training)
            dibs = study.defined.metric(ranked.score).title
            lines.append(
                f"Over {probes}, {dibs} and the online code have a rank correlation "
                f"of {ranked.rho:.2f} ({ranked.low:.2f} to {ranked.high:.2f})."
            )
        found[question] = lines
    for question, line in effect_findings(study, MAX_MODELS):
        found[question].append(line)
    return found


def _on_model(study: Study, row: Any) -> str:
    def own(frame: Any) -> Any:
        return frame[(frame["question"] == row.question) & (frame["model"] == row.model)]

    setting = ", ".join(x for x in row.setting.split(", ") if not x.startswith(PLACE_KEYS))
    place = ", ".join(filter(None, [describe_place(study.cells[row.cell]), setting]))
    if (own(study.means)["init"] == row.init).sum() > 1:
        place += ", which was chosen"
    text = f"{row.label} reaches {row.headline} {number(row.score)} "
    text += f"({number(row.low)} to {number(row.high)}) at {place}."
    if row.seeds > 1:
        deviation = number(row.score_seed_sd)
        text += f" That is the mean of {row.seeds} seeds, which deviate by {deviation}."
    if pd.notna(centre := getattr(row, "centre_of_gravity", None)):
        text += f" The mix's centre of gravity is layer {centre:.1f}."
    if row.baseline_name:
        text += f" The {row.baseline_name} baseline gets {number(row.baseline)}."
    if pd.notna(row.text_only):
        text += f" Words and characters alone get {number(row.text_only)}."
    for name, score, low, high in study.transfer_scores(row.place, with_own=False):
        verdict = ", so it is reversed there" * bool(row.headline == "auroc" and high < 0.5)
        text += f" On {name} it gets {number(score)} ({number(low)} to {number(high)}){verdict}."
    for twin in own(study.chosen).itertuples():
        if twin.init != row.init:
            text += f" The {twin.init} twin gets {number(twin.score)}"
            for metric in study.defined.shown("everywhere"):
                ours, theirs = (study.means.at[one.place, metric.name] for one in (row, twin))
                if pd.notna(theirs) and pd.notna(ours):
                    text += f"; {metric.title} {number(theirs)} against {number(ours)}"
            text += "."
    return " ".join([text, *describe_choice(study.choices[row.question, row.model])])


def cautions(study: Study) -> list[str]:
    """What is missing, then each kind of warning once."""
    lines = []
    if study.unfinished:
        lines.append(f"The study is partly done: {study.unfinished:,} cells have no result yet.")
    lines += study.stored.remarks
    lines += filter(None, [describe_older(*study.cells)])
    by_error: dict[str, list[str]] = {}
    for name, error in study.failures.items():
        by_error.setdefault(error, []).append(name)
    lines += [f"{len(names):,} failed, such as {names[0]}: {e}" for e, names in by_error.items()]
    for messages in warnings_by_kind(study.reported).values():
        # A cell that the findings speak of is the most telling example.
        index = next((n for n in study.leading["cell"] if n in messages), min(messages))
        message = messages[index]
        model, question = study.places.loc[index, ["model", "question"]]
        where = f"{question} from {model}, {describe_place(study.cells[index])}"
        scope = f"In {len(messages):,} of {len(study.cells):,} cells, such as {where}: "
        lines.append(scope * (len(study.cells) > 1) + message)
    return lines
