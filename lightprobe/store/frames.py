"""Results as data frames: a row for each cell, and a summary over seeds.

Checkpoints of one training run get a `run` and a step, which make an ordered axis with no best.
"""

import re
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import pandas as pd

from lightprobe.config.checkpoints import Saved, saved_at
from lightprobe.config.schema import NEUTRAL_KEYS
from lightprobe.store.current import read_current_cells
from lightprobe.store.result import Result, config_columns, score_columns
from lightprobe_core.storage import value_digest

SEEDS = ("seed", "backbone.init_seed")
CHOSEN_KEYS = ("backbone.layer", "backbone.head")
RUN, STEP = "run", "backbone.step"
MODEL_KEYS = ["backbone.name", "backbone.revision"]

Model = tuple[str | None, str | None, float | None]
"""The name, revision and step in a config."""


def load_study(output: str | Path) -> pd.DataFrame:
    """A row for each current cell in a folder: its config by dotted key, scores and `folder`.

    It warns of cells that are damaged, or whose data, model or plugin has changed since.
    """
    stored = read_current_cells(output)
    for remark in stored.remarks:
        warnings.warn(remark, stacklevel=2)
    return frame_of([*stored.current.values()]).assign(folder=[*map(str, stored.current)])


def frame_of(results: Iterable[Result]) -> pd.DataFrame:
    """A row for each: its settings, up to the column `inputs`, and then its scores."""
    return _with_steps(pd.DataFrame(map(_row, results)))


def _row(result: Result) -> dict[str, Any]:
    settings = config_columns(result)
    del settings["headline"]
    origin = result.provenance
    model = {key: value for key, value in origin.backbone.items() if key != "init_seed"}
    return {
        **settings,
        "method": "older" if result.older else "current",
        "inputs": "in-" + value_digest([origin.data_hashes, model, origin.plugins])[:8],
        "headline": result.headline,
        **score_columns(result),
        "warnings": " ".join(warning.kind for warning in result.warnings),
        "cell": result.id,
    }


def _with_steps(frame: pd.DataFrame) -> pd.DataFrame:
    """Give each checkpoint its `run` and its step, if the frame holds others of that run.

    They come before the model's name, so that tables sort by them. Any other model is its own run.
    """
    if frame.empty:
        return frame
    models = frame[[*MODEL_KEYS, STEP]].astype(object)
    rows = [*models.where(models.notna(), None).itertuples(index=False, name=None)]
    found = _checkpoints(set(rows))
    steps: dict[str, list[int]] = {}
    for run, step in filter(None, found.values()):
        steps.setdefault(run, []).append(step)
    # Two models at one step are not one run, whatever their names say.
    runs = {run for run, saved in steps.items() if len(saved) == len(set(saved)) > 1}
    if not runs:
        return frame
    places = [
        place if (place := found[row]) and place.run in runs else (row[0], None) for row in rows
    ]
    frame, first = frame.drop(columns=STEP), list(frame.columns).index(MODEL_KEYS[0])
    added = pd.DataFrame(places, frame.index, [RUN, STEP])
    return pd.concat([frame.iloc[:, :first], added, frame.iloc[:, first:]], axis=1)


def steps_of(frame: pd.DataFrame) -> pd.Series:
    """Each cell's step, or NaN where its model is not one of several checkpoints."""
    return frame[STEP].astype(float) if RUN in frame else pd.Series(float("nan"), frame.index)


def _checkpoints(models: set[Model]) -> dict[Model, Saved | None]:
    """A step that the config gives joins the run of the same name, or else that of its folder."""
    places = {model: saved_at(model[0] or "", model[1]) for model in models}
    names = Counter(name for name, *_ in models)
    names.update(saved.run for saved in places.values() if saved)
    for model, saved in places.items():
        name, _, step = model
        if step is not None:
            folder = PurePath(name or "").parent
            run = saved.run if saved else name if names[name] > 1 else str(folder)
            places[model] = Saved(run if run and run != "." else "checkpoints", int(step))
    return places


def varied_keys(frame: pd.DataFrame) -> list[str]:
    """The config keys that tell the rows apart."""
    config_keys = frame.columns[: list(frame.columns).index("inputs")]
    keys = [key for key in config_keys if key not in NEUTRAL_KEYS]
    varied = [key for key in keys if frame[key].nunique(dropna=False) > 1]
    # Cells of one config differ in `inputs` when a file has changed between two runs.
    settings = [key for key in keys if key not in SEEDS]
    changed = frame.drop_duplicates([*settings, "inputs"]).duplicated(settings).any()
    return [*varied, "inputs"] if changed else varied


def telling_keys(cells: pd.DataFrame, keys: Sequence[str], known: Sequence[str]) -> list[str]:
    """The keys that divide the cells further than those known, and those before them, did."""
    kept = list(known)
    for key in keys:
        alike = cells.duplicated(kept).sum() if kept else len(cells) - 1
        if key not in kept and cells.duplicated([*kept, key]).sum() < alike:
            kept.append(key)
    return kept[len(known) :]


def over_seeds(scores: pd.DataFrame, by: list[Any]) -> pd.DataFrame:
    """Each group's means, its deviations as `NAME_seed_sd`, and its number of `seeds`."""
    groups = scores.groupby(by, dropna=False)
    # Where a cell lacks a score, the others' mean would pass for that of all.
    counts = groups.count()
    is_whole = counts.ge(counts.filter(regex=r"^(?!control\.)").max(axis=1), axis=0)
    means, deviations = groups.mean().where(is_whole), groups.std().where(is_whole)
    return means.join(deviations.add_suffix("_seed_sd")).assign(seeds=groups.size())


def summarise(frame: pd.DataFrame) -> pd.DataFrame:
    """The mean and deviation over seeds."""
    keys = setting_keys(frame)
    scores = (
        frame.loc[:, "headline":].select_dtypes("number").drop(columns="layer", errors="ignore")
    )
    scores = scores[[name for name in scores if not name.endswith(("_low", "_high"))]]
    by = [frame[key] for key in [*keys, "headline"]]
    bounds = frame.filter(regex="_is_lower_bound$").notna().groupby(by, dropna=False).any()
    # Cells that differ only in their twins' seeds hold one and the same pretrained probe.
    repeats = frame["backbone.init"].eq("pretrained") & frame.duplicated([*keys, "seed"])
    scores = scores.mask(np.outer(repeats, ~scores.columns.str.startswith("control.random")))
    seeds = (~repeats).groupby(by, dropna=False).sum()
    return over_seeds(scores, by).assign(seeds=seeds).join(bounds).reset_index()


def setting_keys(frame: pd.DataFrame) -> list[str]:
    return [key for key in varied_keys(frame) if key not in SEEDS]


def csv_text(table: pd.DataFrame) -> str:
    return table.map(as_text).rename(columns=as_text).to_csv(index=False, lineterminator="\n")


def short_names(values: pd.Series) -> pd.Series:
    """Paths without their folders, where that leaves them distinct. A prompt stays whole."""
    short = values.map(
        lambda value: Path(value).name if isinstance(value, str) and "{" not in value else value
    )
    return short.mask(values.groupby(short, dropna=False).transform("nunique") > 1, values)


def as_text(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    is_formula = isinstance(value, str) and re.match(r"[=+@\t\r]|-(?![\d.,]+$)", value)
    return f"'{value}" if is_formula else value
