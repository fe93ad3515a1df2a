"""A study's checkpoints in W&B: scores against the model's training step."""

from collections.abc import Iterator

import pandas as pd

from lightprobe.results.checkpoints import MODEL_KEYS, STEP, steps_of
from lightprobe.results.frames import summarise, telling_keys

AXIS = "checkpoints/step"


def step_rows(cells: pd.DataFrame) -> Iterator[dict[str, float]]:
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
