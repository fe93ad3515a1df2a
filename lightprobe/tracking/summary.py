"""A study as a whole in W&B: its table, and its scores against the model's training step."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import pandas as pd

from lightprobe.config.schema import Config
from lightprobe.results.checkpoints import MODEL_KEYS, STEP, steps_of
from lightprobe.results.frames import summarise, telling_keys
from lightprobe.tracking.connection import open_run

AXIS = "checkpoints/step"


def publish_study(
    config: Config, output: Path, table: pd.DataFrame, left_out: Sequence[str] = ()
) -> None:
    """One more run in the study's group, holding a table with a row for each current cell."""
    run = open_run(config, output, output, [], name=f"{output.name} summary", job_type="summary")
    if run is not None:
        import wandb

        with suppress(Exception), run:
            run.summary["left_out"] = list(left_out)
            texts = table.select_dtypes(exclude=["number", "bool"]).columns
            run.log({"cells": wandb.Table(dataframe=table.astype(dict.fromkeys(texts, str)))})
            run.define_metric("checkpoints/*", step_metric=AXIS, summary="last")
            for row in _step_rows(table):
                run.log(row)


def _step_rows(cells: pd.DataFrame) -> Iterator[dict[str, float]]:
    """For each step in order, each line's headline. A line is one run, task, layer and setting."""
    cells = cells[steps_of(cells).notna()]
    if cells.empty or cells[STEP].nunique() < 2:
        return
    summary = summarise(cells)
    keys = summary.columns[: list(summary.columns).index("headline")]
    keys = telling_keys(summary, [key for key in keys if key not in MODEL_KEYS], [STEP])
    for step, own in summary.groupby(STEP):
        row: dict[str, float] = {AXIS: int(step)}
        for line in own.to_dict("records"):
            named = (f"{key.rpartition('.')[2]}={line[key]}" for key in keys)
            row["/".join(["checkpoints", *named, line["headline"]])] = line[line["headline"]]
        yield row
