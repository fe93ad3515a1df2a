"""What a study found, in sentences."""

from collections.abc import Iterator

import pandas as pd

from lightprobe.metrics import number, rounded, written
from lightprobe.store.comparison import describe_models
from lightprobe.store.files import describe_older
from lightprobe.store.study import ChosenRow, Study
from lightprobe.views.answer import place_and_setting, reported_warnings
from lightprobe.views.report.checkpoints import describe_courses
from lightprobe.views.report.dibs_paper import describe_agreement
from lightprobe.views.report.interventions import describe_effects
from lightprobe.views.report.question import Question, questions_of
from lightprobe.views.text import describe_choice, hardest_source, with_interval

MAX_MODELS = 8


def findings(study: Study) -> dict[str, list[str]]:
    """By question."""
    return {question.name: [*_findings(question)] for question in questions_of(study)}


def _findings(question: Question) -> Iterator[str]:
    models, choices = list(question.leading.itertuples()), question.study.choices
    yield from (_describe_model(question, row) for row in models[:MAX_MODELS])
    if len(models) > MAX_MODELS:
        yield f"The table of models has {len(models) - MAX_MODELS:,} more."
    yield from describe_models({row.label: choices[row.question, row.model] for row in models})
    yield from describe_courses(question)
    yield from describe_agreement(question)
    yield from describe_effects(question, MAX_MODELS)


def _describe_model(question: Question, row: ChosenRow) -> str:
    study, ends = question.study, (row.low, row.high)
    place = place_and_setting(study.cells[row.cell], row.setting)
    if len(question.means.query("model == @row.model and init == @row.init")) > 1:
        place += ", which was chosen"
    text = f"{row.label} reaches {written(row.headline)} {with_interval(row.score, *ends)}"
    text += f" at {place}."
    if row.seeds > 1:
        deviation = rounded(row.score_seed_sd, *ends)
        text += f" That is the mean of {row.seeds} seeds, which deviate by {deviation}."
    if pd.notna(centre := getattr(row, "centre_of_gravity", None)):
        text += f" The mix's centre of gravity is layer {centre:.1f}."
    if row.baseline_name:
        text += f" The {row.baseline_name} baseline gets {rounded(row.baseline, *ends)}."
    if pd.notna(row.text_only):
        text += f" Words and characters alone get {rounded(row.text_only, *ends)}."
    cell = study.reported[row.cell]
    for name, rival in cell.other_baselines.items():
        if lead := rival.difference:
            text += f" The {name} baseline gets {rounded(rival.metrics[row.headline], *ends)},"
            text += f" and the probe's lead is {with_interval(lead.value, *lead.interval)}."
    if hardest := hardest_source(cell):
        text += f" Each source was held out in turn. The hardest is {hardest}."
    for name, score, low, high in study.transfer_scores(row.place, with_training_file=False):
        text += f" On {name} it gets {with_interval(score, low, high)}"
        text += ", so it is reversed there." if row.headline == "auroc" and high < 0.5 else "."
    for twin in question.chosen[question.chosen["model"] == row.model].itertuples():
        if twin.init != row.init:
            text += f" The {twin.init} twin gets {rounded(twin.score, *ends)}"
            for metric in study.defined.shown("everywhere"):
                ours, theirs = (study.means.at[one.place, metric.name] for one in (row, twin))
                if pd.notna(theirs) and pd.notna(ours):
                    text += f"; {metric.title} {number(theirs)} against {number(ours)}"
            text += "."
    return " ".join([text, *describe_choice(study.choices[row.question, row.model])])


def cautions(study: Study) -> list[str]:
    """What is missing, then each kind of warning that a reported cell has, once."""
    lines = []
    if study.unfinished:
        lines.append(f"The study is partly done: {study.unfinished:,} cells have no result yet.")
    lines += study.stored.remarks
    lines += filter(None, [describe_older(*study.cells)])
    by_error: dict[str, list[str]] = {}
    for name, error in study.failures.items():
        by_error.setdefault(error, []).append(name)
    lines += [f"{len(names):,} failed, such as {names[0]}: {e}" for e, names in by_error.items()]
    return lines + reported_warnings(study, study.choices.values())
