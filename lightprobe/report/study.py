"""Stored results, arranged as a report reads them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from lightprobe.registry import TWINS
from lightprobe.results.cautions import best_baseline
from lightprobe.results.frames import frame_of, varied_keys
from lightprobe.results.store import ERROR, PREDICTIONS, load_results, planned_ids, result_folders

PLACE = ["question", "model", "init", "setting", "layer"]
"""What tells probes apart, once seeds are averaged."""
ASKED = ("protocol", "data.", "prompt")
"""These keys change the question, so that dev losses on either side of them do not compare."""
NOT_SETTINGS = {"task", "seed", "scores", "controls"}
NOT_SETTINGS |= {f"backbone.{key}" for key in ("kind", "name", "layer", "init", "init_seed")}


class Study:
    """Every finished cell under a folder.

    `probes` has a row for each cell and each of its random twins, and `means` averages its seeds.
    A *question* is a task on some data. A *setting* is whatever else the cells vary.
    """

    def __init__(self, output: Path) -> None:
        self.output = output
        self.folders = result_folders(output)
        self.cells = [load_results(folder) for folder in self.folders]
        self.frame = frame_of(self.cells)
        self.unfinished = len(planned_ids(output) - {cell["id"] for cell in self.cells})
        self.failures = {
            path.parent.name: path.read_text("utf-8", "replace").strip().rpartition("\n")[2]
            for path in sorted(output.rglob(ERROR))
        }
        self.places = _places(self.frame)
        self.probes = pd.DataFrame(self._rows())

    @cached_property
    def means(self) -> pd.DataFrame:
        """`cell` and `control` lead to the first seed's record."""
        runs = self.probes.groupby([*PLACE, "seed", "init_seed"], sort=False).first().reset_index()
        groups = runs.drop(columns=["seed", "init_seed"]).groupby(PLACE)
        firsts = ["cell", "control", "task", "kind", "headline", "baseline_name"]
        means = groups.mean(numeric_only=True).drop(columns="cell").join(groups[firsts].first())
        return means.assign(seeds=groups.size(), seed_sd=groups["score"].std()).reset_index()

    @cached_property
    def chosen(self) -> pd.DataFrame:
        """Each model at the layer and setting of its lowest dev loss, and its twins there."""
        ranked = self.means.sort_values(["is_random", "dev_loss"], kind="stable")
        best = ranked.drop_duplicates(["question", "model"])
        return self.means.merge(best[["question", "model", "setting", "layer"]])

    @cached_property
    def leading(self) -> pd.DataFrame:
        """One row for each question and model: `chosen` without the twins."""
        ranked = self.chosen.sort_values("is_random", kind="stable")
        return ranked.drop_duplicates(["question", "model"]).sort_values(["question", "model"])

    def record(self, row: Any) -> Mapping[str, Any]:
        """The part of a `results.json` that a row stands for."""
        cell = self.cells[row.cell]
        return cell["controls"][row.control] if row.control else cell

    def predictions(self, cell: int) -> list[dict[str, Any]]:
        """Empty if the file was left behind, as it may be when results are copied."""
        path = self.folders[cell] / PREDICTIONS
        return [*map(json.loads, path.read_bytes().splitlines())] if path.is_file() else []

    def _rows(self) -> Iterator[dict[str, Any]]:
        for index, place in enumerate(self.places.to_dict("records")):
            cell = self.cells[index]
            config, headline = cell["config"], cell["headline"]
            name, value = best_baseline(cell) or ("", None)
            shared = place | {
                "cell": index,
                "task": config["task"],
                "kind": config["backbone"]["kind"],
                "layer": cell["provenance"]["layer"],
                "seed": config["seed"],
                "init_seed": str(config["backbone"]["init_seed"]),
                "headline": headline,
                "baseline_name": name,
                "baseline": value,
            }
            twins = {twin: cell["controls"][twin] for twin in TWINS if twin in cell["controls"]}
            for control, own in {"": cell, **twins}.items():
                init, score = control or config["backbone"]["init"], own["metrics"][headline]
                low, high = own["intervals"].get(headline, (score, score))
                yield (
                    shared
                    | own["metrics"]
                    | {"control": control, "init": init, "is_random": init != "pretrained"}
                    | {"score": score, "low": low, "high": high}
                    | {"dev_loss": own.get("training", {}).get("dev_loss", float("nan"))}
                )


def _places(frame: pd.DataFrame) -> pd.DataFrame:
    """Each cell's `model`, `question` and `setting`, named by the fewest keys that will do."""
    names = frame["backbone.name"]
    short = names.map(lambda name: Path(name).name)
    clashing = names.groupby(short).transform("nunique") > 1
    places = pd.DataFrame({"model": short.mask(clashing, names), "question": "", "setting": ""})
    for task, cells in frame.groupby("task"):
        keys = [key for key in varied_keys(cells) if key not in NOT_SETTINGS]
        asked = _telling(cells, [key for key in keys if key.startswith(ASKED)], [])
        others = _telling(cells, keys, ["backbone.name", "backbone.init", *asked])
        places.loc[cells.index, "question"] = [", ".join([task, *x]) for x in _named(cells, asked)]
        places.loc[cells.index, "setting"] = [", ".join(x) for x in _named(cells, others)]
    return places


def _telling(cells: pd.DataFrame, keys: Sequence[str], known: Sequence[str]) -> list[str]:
    """The keys that divide the cells further than those before them did."""
    kept = ["task", *known]
    for key in keys:
        if key not in kept and cells.duplicated([*kept, key]).sum() < cells.duplicated(kept).sum():
            kept.append(key)
    return kept[len(known) + 1 :]


def _named(cells: pd.DataFrame, keys: Sequence[str]) -> list[list[str]]:
    return [
        [f"{key}={value_name(row[key])}" for key in keys]
        for row in cells[["task", *keys]].to_dict("records")
    ]


def value_name(value: Any) -> str:
    """A config value as it was written, which pandas may have turned into a float."""
    return "null" if pd.isna(value) else f"{value:.10g}" if isinstance(value, float) else str(value)
