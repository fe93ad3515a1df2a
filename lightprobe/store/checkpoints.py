"""Cells whose models are checkpoints of one training run: an ordered axis, with no best."""

from collections import Counter
from pathlib import PurePath

import pandas as pd

from lightprobe.config.checkpoints import Saved, saved_at

RUN, STEP = "run", "backbone.step"
MODEL_KEYS = ["backbone.name", "backbone.revision"]

Model = tuple[str | None, str | None, float | None]
"""The name, revision and step in a config."""


def with_steps(frame: pd.DataFrame) -> pd.DataFrame:
    """Give each checkpoint its `run` and its step, if the frame holds others of that run.

    They come before the model's name, so that tables sort by them. Any other model is its own run.
    """
    if frame.empty:
        return frame
    models = frame[[*MODEL_KEYS, STEP]].astype(object)
    rows = [*models.where(models.notna(), None).itertuples(index=False, name=None)]
    found = _places(set(rows))
    steps: dict[str, list[int]] = {}
    for run, step in filter(None, found.values()):
        steps.setdefault(run, []).append(step)
    # Two models at one step are not one run, whatever their names say.
    runs = {run for run, own in steps.items() if len(own) == len(set(own)) > 1}
    if not runs:
        return frame
    places = [own if (own := found[row]) and own[0] in runs else (row[0], None) for row in rows]
    frame, first = frame.drop(columns=STEP), list(frame.columns).index(MODEL_KEYS[0])
    added = pd.DataFrame(places, frame.index, [RUN, STEP])
    return pd.concat([frame.iloc[:, :first], added, frame.iloc[:, first:]], axis=1)


def steps_of(frame: pd.DataFrame) -> pd.Series:
    """Each cell's step, or NaN where its model is not one of several checkpoints."""
    return frame[STEP].astype(float) if RUN in frame else pd.Series(float("nan"), frame.index)


def _places(models: set[Model]) -> dict[Model, Saved | None]:
    """A step that the config gives joins the run of the same name, or else that of its folder."""
    places = {model: saved_at(model[0] or "", model[1]) for model in models}
    names = Counter([*(name for name, *_ in models), *(x.run for x in places.values() if x)])
    for model, saved in places.items():
        name, _, step = model
        if step is not None:
            folder = PurePath(name or "").parent
            run = saved.run if saved else name if names[name] > 1 else str(folder)
            places[model] = Saved(run if run and run != "." else "checkpoints", int(step))
    return places
