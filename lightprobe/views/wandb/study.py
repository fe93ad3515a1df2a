"""A study as a whole in W&B: its tables, its scores by training step, and the dashboard."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd

from lightprobe.config.schema import FIELDS, Config
from lightprobe.store.choice import Choice, tied_places
from lightprobe.store.frames import (
    MODEL_KEYS,
    RUN,
    STEP,
    frame_of,
    steps_of,
    summarise,
    telling_keys,
)
from lightprobe.store.result import Result, dotted_config
from lightprobe.store.study import Study
from lightprobe.views.wandb.runs import open_run
from lightprobe.views.wandb.sharing import (
    base_name,
    distinct_names,
    is_shared_score,
    shared_setting,
    with_shared_names,
)
from lightprobe_core.errors import UserError

AXIS = "checkpoints/step"
SAFE_COLUMNS = ("method", "inputs", "headline", "warnings", "cell")
"""The columns that hold only lightprobe's fixed names and digests."""
LAYER_SCORES = ("accuracy", "uuas", "selectivity", "compression", "dibs_bits")


def publish_study(config: Config, output: Path) -> None:
    """One more run in the study's group, holding a table with a row for each current cell."""
    name = f"{output.name} summary"
    run = open_run(config, output, output, [], "summary", name=name, job_type="summary")
    if run is not None:
        import wandb

        with suppress(Exception), run:
            study = Study(output)
            stored = study.stored
            left_out = {"outdated": len(stored.outdated), "damaged": len(stored.damaged)}
            run.summary["left_out"] = [f"{n:,} {why}" for why, n in left_out.items() if n]
            table, choices = _shared_table(study.cells), [*study.summary.choices.values()]
            tables = {"cells": table}
            if sum(len(choice.saved) for choice in choices) < len(study.cells):
                tables["chosen"] = _chosen_table(choices)
                run.summary.update(_best(*choices) if len(choices) == 1 else {})
            run.log({name: wandb.Table(dataframe=_with_texts(tables[name])) for name in tables})
            run.define_metric("checkpoints/*", step_metric=AXIS, summary="last")
            for row in _step_rows(table):
                run.log(row)


def _with_texts(table: pd.DataFrame) -> pd.DataFrame:
    return table.astype(dict.fromkeys(table.select_dtypes(exclude=["number", "bool"]), str))


def _chosen_table(choices: Sequence[Choice]) -> pd.DataFrame:
    """The cells of the chosen layers, with the scores that are reported for them."""
    table = _shared_table([cell.results for choice in choices for cell in choice.reported])
    return table.assign(
        tied_layers=[tied_places(choice) for choice in choices for _ in choice.reported]
    )


def _best(choice: Choice) -> dict[str, Any]:
    """The reported headline, as a mean over seeds."""
    saved = choice.saved[0].results
    return {
        f"best/{saved.headline}": fmean(cell.score() for cell in choice.reported),
        "best/layer": saved.provenance.layer,
        "best/layer_score": fmean(cell.score() for cell in choice.saved),
        "best/tied_layers": tied_places(choice),
    }


def _shared_table(cells: Sequence[Result]) -> pd.DataFrame:
    """The rows of `results.csv`, with only what may leave the machine."""
    table = frame_of([with_shared_names(results) for results in cells])
    settings = [dotted_config(results.config) for results in cells]
    for key in table.select_dtypes(exclude=["number", "bool"]).columns.difference(SAFE_COLUMNS):
        if key == RUN:
            table[key] = table[key].map(distinct_names(table[key].dropna(), base_name))
        elif key in FIELDS:
            table[key] = _shared_column(key, table[key], [flat[key] for flat in settings])
        elif not all(is_shared_score(key, value) for value in table[key]):
            del table[key]
    return table


def _shared_column(key: str, column: pd.Series, values: Sequence[Any]) -> pd.Series:
    """`values` are the settings as they were given. In the `column`, a list is joined into text."""
    given = {
        text: value for text, value in zip(column, values, strict=True) if isinstance(text, str)
    }

    def shorten(text: str) -> str:
        shared = shared_setting(key, given[text])
        return " ".join(map(str, shared)) if isinstance(shared, list) else str(shared)

    names = distinct_names(given, shorten)
    return column.map(lambda value: names.get(value, value))


def _step_rows(cells: pd.DataFrame) -> Iterator[dict[str, float]]:
    """For each step in order, each line's headline. A line is one run, task, layer and setting."""
    cells = cells[steps_of(cells).notna()]
    if cells.empty or cells[STEP].nunique() < 2:
        return
    summary = summarise(cells)
    keys = summary.columns[: list(summary.columns).index("headline")]
    keys = telling_keys(summary, [key for key in keys if key not in MODEL_KEYS], [STEP])
    for step, rows in summary.groupby(STEP):
        row: dict[str, float] = {AXIS: int(step)}
        for line in rows.to_dict("records"):
            named = (f"{key.rpartition('.')[2]}={line[key]}" for key in keys)
            row["/".join(["checkpoints", *named, line["headline"]])] = line[line["headline"]]
        yield row


def build_dashboard(entity: str, project: str) -> Any:
    """A `wandb_workspaces` workspace. Its `save()` puts it on the server."""
    try:
        import wandb_workspaces.reports.v2 as panels
        import wandb_workspaces.workspaces as spaces
    except ImportError:
        raise UserError(
            "The dashboard needs wandb-workspaces: pip install wandb-workspaces"
        ) from None

    def scatter(title: str, x: str, y: str) -> Any:
        return panels.ScatterPlot(title=title, x=panels.SummaryMetric(x), y=panels.SummaryMetric(y))

    def lines(title: str, curve: str, x: str, y: str) -> Any:
        keys: list[Any] = [f"{curve}/{y}", f"{curve}/random/{y}"]
        return panels.LinePlot(title=title, x=f"{curve}/{x}", y=keys, log_x=curve != "train")

    sections = {
        "Score by layer": [scatter(name, "layer", name) for name in LAYER_SCORES],
        "DIBS and MDL": [
            lines("DIBS: test loss during one fit", "dibs", "step", "test_loss"),
            lines("Test loss after every step", "steps", "step", "test_loss"),
            lines(
                "DIBS of trees and numbers: bits during one fit", "dibs_bits", "step", "test_loss"
            ),
            lines("MDL: test loss of each portion", "curve", "examples", "test_loss"),
            lines("MDL: online code", "online", "examples", "total_bits"),
            scatter("DIBS against the online code", "online_bits", "dibs_bits"),
        ],
        "Trained against random": [
            scatter(name, f"control/random/{name}", name)
            for name in ("accuracy", "uuas", "dibs_bits")
        ],
        "Training": [lines("Dev loss", "train", "epoch", "dev_loss")],
    }
    return spaces.Workspace(
        entity=entity,
        project=project,
        name="lightprobe",
        sections=[
            spaces.Section(name=name, panels=shown, is_open=True)
            for name, shown in sections.items()
        ],
    )
