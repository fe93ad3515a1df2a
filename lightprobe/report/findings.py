"""What a study found, in sentences."""

from typing import Any

from lightprobe.report.agreement import agreement
from lightprobe.report.study import Study
from lightprobe.results.terminal import number

MAX_MODELS = 8


def findings(study: Study) -> dict[str, list[str]]:
    """By question."""
    found = {}
    for question, models in study.leading.groupby("question"):
        lines = [_on_model(study, row) for row in models.head(MAX_MODELS).itertuples()]
        if len(models) > MAX_MODELS:
            lines.append(f"The table of models has {len(models) - MAX_MODELS:,} more.")
        if ranked := agreement(study.means[study.means["question"] == question]):
            lines.append(
                f"Over {ranked.probes:,} probes, DIBS and the online code have a rank correlation "
                f"of {ranked.rho:.2f} ({ranked.low:.2f} to {ranked.high:.2f})."
            )
        found[question] = lines
    return found


def _on_model(study: Study, row: Any) -> str:
    def own(frame: Any) -> Any:
        return frame[(frame["question"] == row.question) & (frame["model"] == row.model)]

    place = ", ".join(filter(None, [f"layer {row.layer}", row.setting]))
    if (own(study.means)["init"] == row.init).sum() > 1:
        place += ", the best on dev"
    init = f" ({row.init})" if row.is_random else ""
    text = f"{row.model}{init} reaches {row.headline} {number(row.score)} "
    text += f"({number(row.low)} to {number(row.high)}) at {place}."
    if row.seeds > 1:
        text += f" That is the mean of {row.seeds} seeds, which deviate by {number(row.seed_sd)}."
    if row.baseline_name:
        text += f" The {row.baseline_name} baseline gets {number(row.baseline)}."
    for twin in own(study.chosen).itertuples():
        if twin.init != row.init:
            text += f" The {twin.init} twin gets {number(twin.score)}."
    return text


def cautions(study: Study) -> list[str]:
    """What is missing, then each kind of warning once."""
    lines = []
    if study.unfinished:
        lines.append(f"The study is partly done: {study.unfinished:,} cells have no result yet.")
    by_error: dict[str, list[str]] = {}
    for name, error in study.failures.items():
        by_error.setdefault(error, []).append(name)
    lines += [f"{len(names):,} failed, such as {names[0]}: {e}" for e, names in by_error.items()]
    warned: dict[str, dict[int, str]] = {}
    for index, cell in enumerate(study.cells):
        for warning in cell["warnings"]:
            warned.setdefault(warning["code"], {}).setdefault(index, warning["message"])
    for messages in warned.values():
        index, message = next(iter(messages.items()))
        model, question = study.places.loc[index, ["model", "question"]]
        where = f"{question} from {model}, layer {study.cells[index]['provenance']['layer']}"
        scope = f"In {len(messages):,} of {len(study.cells):,} cells, such as {where}: "
        lines.append(scope * (len(study.cells) > 1) + message)
    return lines
