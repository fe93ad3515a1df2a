"""Whether cells really differ: paired tests on their shared test set."""

import warnings
from itertools import combinations
from pathlib import Path
from typing import Any

import pandas as pd

from lightprobe.store.choice import Scored, choose, is_chosen_over_folds
from lightprobe.store.current import read_current_cells
from lightprobe.store.files import load_resamples
from lightprobe.store.frames import MODEL_KEYS, frame_of, short_names, varied_keys
from lightprobe.store.result import Result
from lightprobe.store.ties import describe_models
from lightprobe_core.errors import UserError
from probes.metrics.intervals import holm, paired_difference, score_difference

MAX_CELLS = 300


def compare(*outputs: str | Path, metric: str | None = None) -> pd.DataFrame:
    """Test every two cells in these folders that share a test set, by default on their headline.

    `difference` is the first's score less the second's, with its 95% interval from `low` to
    `high`. `p_corrected` is Holm's correction of `p` for the number of rows.

    A row is about two cells, and says nothing of their models' other layers. For that, the frame's
    `attrs["models"]` has sentences on which model's headline is better across the tied layers.
    """
    places = [Path(path).parent if Path(path).is_file() else path for path in outputs]
    found: dict[Path, Result] = {}
    for stored in map(read_current_cells, places):
        found |= stored.current
        for remark in stored.remarks:
            warnings.warn(remark, stacklevel=2)
    folders, cells = [*found], [*found.values()]
    if not 2 <= len(folders) <= MAX_CELLS:
        raise UserError(f"compare takes 2 to {MAX_CELLS} cells, and found {len(folders):,}.")
    resampled = [load_resamples(folder) for folder in folders]
    names = _names(cells, folders)
    rows: list[dict[str, Any]] = []
    offered: set[str] = set()
    for a, b in combinations(range(len(cells)), 2):
        if cells[a].provenance.test_set != cells[b].provenance.test_set:
            continue
        shared = resampled[a].keys() & resampled[b].keys() & cells[a].metrics.keys()
        headlines = cells[a].headline, cells[b].headline
        name = metric or headlines[headlines[0] not in shared]
        offered |= shared
        if name not in shared:
            continue
        value = cells[a].metrics[name] - cells[b].metrics[name]
        units = min(cells[a].units[name], cells[b].units[name])
        both = resampled[a][name], resampled[b][name]
        if is_chosen_over_folds(cells[a]):
            _, (low, high), p = score_difference(name, value, *both, units, cross_validated=True)
        else:
            _, (low, high), p = paired_difference(value, *both, units)
        pair = {"first": names[a], "second": names[b], "metric": name}
        rows.append(pair | {"difference": value, "low": low, "high": high, "p": p})
    if offered and not rows:
        raise UserError(
            f"{metric or name} is not a test score of these cells. "
            f"They have: {', '.join(sorted(offered))}."
        )
    if not rows:
        raise UserError("No two of these cells share a task and a test set, so none can be paired.")
    frame = pd.DataFrame(rows).assign(p_corrected=holm([row["p"] for row in rows]))
    frame.attrs["models"] = _on_models([*map(Scored, cells, resampled)])
    return frame


def _on_models(cells: list[Scored]) -> list[str]:
    """Each model stands at its best layer and setting for each test set."""
    frame = frame_of([cell.results for cell in cells])
    keys = [key for key in (*MODEL_KEYS, "backbone.init") if frame[key].nunique(dropna=False) > 1]
    if not keys:
        return []
    frame["model"] = frame[keys].apply(short_names).astype(str).agg(" ".join, axis=1)
    frame["test_set"] = [cell.results.provenance.test_set for cell in cells]
    lines: list[str] = []
    for _, rivals in frame.groupby(["test_set", "headline"], sort=False):
        choices = {
            str(model): choose([[cells[n]] for n in rows.index])
            for model, rows in rivals.groupby("model")
        }
        lines += describe_models(choices)
    return lines


def _names(cells: list[Result], folders: list[Path]) -> list[str]:
    frame = frame_of(cells)
    keys = varied_keys(frame)
    names = [" ".join(f"{key}={row[key]}" for key in keys) for row in frame.to_dict("records")]
    return names if len(set(names)) == len(names) else [*map(str, folders)]
