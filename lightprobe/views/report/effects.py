"""A study's interventions as rows, sentences and a table."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from lightprobe.store.choice import STANDING, best_first
from lightprobe.views.effects import describe_layers, interventions_in
from lightprobe.views.report.heads import along_layers
from lightprobe.views.report.study import Study
from lightprobe.views.terminal import number

PLACE = ["question", "model", "setting", "layer"]


def effects_of(study: Study, name: str) -> pd.DataFrame:
    """A row for each place with this intervention: means over seeds, and the first's `cell`."""
    kind, rows = interventions_in(*study.cells)[name], []
    for row in study.probes[study.probes["control"] == ""].to_dict("records"):
        if own := study.cells[row["cell"]].get("interventions", {}).get(name):
            found = {key: row[key] for key in (*PLACE, "cell", "score", "low", "high", *STANDING)}
            for column, key in (("effect", kind.effect), ("control", kind.control)):
                low, high = own["intervals"][key]
                found |= {column: own[key], f"{column}_low": low, f"{column}_high": high}
            rows.append(found | {"chance": own["chance_bits"], "verdict": own["verdict"]})
    groups = pd.DataFrame(rows).groupby(PLACE)
    verdicts = groups["verdict"].agg(lambda own: " or ".join(dict.fromkeys(own)))
    means = groups.mean(numeric_only=True).assign(cell=groups["cell"].first(), verdict=verdicts)
    return means.reset_index()


def effects_by_layer(study: Study, name: str) -> pd.DataFrame:
    """The same, with only each layer's best head."""
    questions = effects_of(study, name).assign(is_random=False).groupby("question")
    return pd.concat([along_layers(study, own) for _, own in questions], ignore_index=True)


def best_read(effects: pd.DataFrame) -> pd.DataFrame:
    """Of each model and setting, the row of the best probe. The best of those come first."""
    return best_first(effects.assign(is_random=False)).drop_duplicates(PLACE[:3])


def layer_of(study: Study, row: Any) -> str:
    head = study.cells[row.cell]["config"]["backbone"].get("head")
    return f"layer {row.layer}" + f", head {head}" * (
        head is not None and "head=" not in row.setting
    )


def effect_findings(study: Study, most: int) -> Iterator[tuple[str, str]]:
    """Each question with a finding, for its `most` best models and settings."""
    for name, kind in interventions_in(*study.cells).items():
        effects = effects_by_layer(study, name)
        ranked = best_read(effects)
        for row in ranked.groupby("question").head(most).sort_index().itertuples():
            place = ", ".join(filter(None, [row.model, row.setting, layer_of(study, row)]))
            text = f"{place}: {kind.finding(study.cells[row.cell]['interventions'][name])}"
            layers = effects[
                (effects[PLACE[:3]] == [row.question, row.model, row.setting]).all(axis=1)
            ]
            if len(layers) > 1:
                text += f" {describe_layers(name, [study.cells[n] for n in layers['cell']])}"
            text += " These are from the first seed." * (study.frame["seed"].nunique() > 1)
            yield row.question, text


def effect_tables(study: Study) -> Iterator[tuple[str, str, list[dict[str, Any]]]]:
    """The name, caption and rows of a table for each intervention."""
    for name, kind in interventions_in(*study.cells).items():
        rows = [
            {key.capitalize(): row[key] for key in PLACE[1:]}
            | {"Task": row["question"], "Probe's score": row["score"]}
            | {
                column.capitalize(): "{} ({} to {})".format(
                    *(number(row[column + end]) for end in ("", "_low", "_high"))
                )
                for column in ("effect", "control")
            }
            | {"Chance": row["chance"], "Verdict": row["verdict"]}
            for row in effects_of(study, name).to_dict("records")
        ]
        caption = f"{kind.doing.capitalize()}: the {kind.unit}, with 95% intervals, beside its "
        caption += f"control ({kind.control_label}). A clear effect is over twice chance."
        yield name, caption, rows
