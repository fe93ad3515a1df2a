"""One question of a study, which is what most figures are drawn for."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import pandas as pd

from lightprobe.store.choice import best_first
from lightprobe.store.result import Result, describe_place, is_mix
from lightprobe.store.study import ChosenRow, Study

Line = dict[str, Any]
"""One line of `predictions.jsonl`."""


class Question:
    """A task on some data, with its rows of `Study.means`, `chosen`, `leading` and `courses`."""

    def __init__(self, study: Study, best: ChosenRow) -> None:
        self.study, self.name, self.headline = study, str(best.question), str(best.headline)
        self.means, self.chosen, self.leading, self.courses = (
            rows[rows["question"] == self.name]
            for rows in (study.means, study.chosen, study.leading, study.courses)
        )
        self.best = best
        """The row of its best model, at the chosen layer."""
        self.best_result: Result = study.cells[best.cell]
        self.best_title = f"{self.name} from {best.label}, {describe_place(self.best_result)}"

    @cached_property
    def predictions(self) -> list[Line]:
        """Those of the best model."""
        return self.study.predictions(self.best.cell)

    def predicts(self, *keys: str) -> bool:
        """Whether there are predictions, and they have these keys."""
        return any(line.keys() >= {*keys} for line in self.predictions[:1])


def questions_of(study: Study) -> Iterator[Question]:
    """One at a time, since predictions can be large."""
    return (Question(study, best) for best in study.best_of_questions)


def has_heads(study: Study) -> bool:
    return bool(study.frame["backbone.head"].nunique() > 1)


def with_heads(study: Study, rows: pd.DataFrame) -> pd.DataFrame:
    """The rows of single layers, with the attention `head` that each reads, or NaN."""
    heads = pd.to_numeric(rows["cell"].map(study.frame["backbone.head"]))
    return rows.assign(head=heads)[~rows["layer"].map(is_mix)].infer_objects()


def without_head(settings: pd.Series) -> pd.Series:
    return settings.str.replace(r"(^|, )backbone\.head=\w+", "", regex=True).str.removeprefix(", ")


def along_layers(study: Study, rows: pd.DataFrame) -> pd.DataFrame:
    """The rows that a line over the layers joins: no mix, and each layer's best `head`.

    Head 3 of one layer has nothing to do with head 3 of the next.
    """
    rows = with_heads(study, rows)
    if rows["head"].nunique() < 2:
        return rows
    rows, place = rows.assign(setting=without_head(rows["setting"])), ["model", "setting", "layer"]
    best = best_first(rows).drop_duplicates(place)
    return rows.merge(best[[*place, "head"]]).sort_values("layer")
