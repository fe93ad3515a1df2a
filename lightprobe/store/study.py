"""The stored results under a folder, with each model's layer chosen once."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pandas as pd
from filelock import FileLock

from datamodules.splitting import TRANSFER
from lightprobe.config.registry import TWINS
from lightprobe.config.schema import FIELDS
from lightprobe.metrics import Metric
from lightprobe.store.choice import (
    STANDING,
    Candidate,
    Choice,
    Scored,
    as_reported,
    best_first,
    choose,
    standing,
    tied_places,
    transfers_of,
)
from lightprobe.store.current import read_cells, read_current_cells
from lightprobe.store.definitions import Definitions
from lightprobe.store.files import (
    ERROR,
    PREDICTIONS,
    TRANSFER_PREDICTIONS,
    damaged_files,
    write_text,
)
from lightprobe.store.frames import (
    CHOSEN_KEYS,
    RUN,
    csv_text,
    frame_of,
    over_seeds,
    setting_keys,
    short_names,
    steps_of,
    summarise,
    telling_keys,
    varied_keys,
)
from lightprobe.store.result import TEXT_ONLY, Result, Rival, Scores
from lightprobe_core.errors import UserError
from lightprobe_core.storage import value_digest

PLACE = ["question", "model", "init", "setting", "layer"]
"""What tells probes apart, once seeds are averaged."""
OVERVIEW = {
    "question": "task",
    "label": "model",
    "setting": "setting",
    "layer": "layer",
    "headline": "metric",
    **{name: name for name in ("score", "low", "high", "baseline", "text_only")},
}
"""The columns of `chosen` that `overview` has, with their names there."""
FROM_FIRST_SEED = [
    "cell",
    "control",
    "task",
    "kind",
    "headline",
    "is_random",
    "baseline_name",
    "label",
    "training",
    "rate",
    "run",
    "step",
    "is_earlier",
]
QUESTION_KEYS = {"method", *(name for name, key in FIELDS.items() if key.role == "question")}
"""These keys change the question, so that scores on either side of them do not compare."""
FILE_KEYS = ("data.train", "data.name")
"""Their values name a question without the key."""
MAX_NAMED_CLASSES = 3
NOT_SETTINGS = {RUN, *(name for name, key in FIELDS.items() if key.role == "apart")}


class ChosenRow(Protocol):
    """A row of `Study.chosen`, as `itertuples` gives it. Its scores are means over seeds."""

    place: int
    """Its index in `Study.all_means`."""
    cell: int
    """The index of its first seed in `Study.cells`."""
    control: str
    """The random twin that it stands for, or "" for the cell's real probe."""
    question: str
    task: str
    model: str
    init: str
    label: str
    setting: str
    layer: int | str
    headline: str
    score: float
    low: float
    high: float
    score_seed_sd: float
    seeds: int
    baseline_name: str
    baseline: float
    text_only: float


@dataclass(frozen=True)
class Summary:
    table: pd.DataFrame
    """`summary.csv`. Where layers or heads vary, `best_layer` marks the rows that were chosen."""
    cells: list[Candidate]
    """Those behind each row."""
    choices: dict[int, Choice]
    """By the row that was chosen. Where there is nothing to choose, each row has one."""


class Study:
    """Every current cell under a folder, or those among `only`. Views show it, and choose nothing.

    Layers are chosen by the one rule in `choice.py`: in `summary` for each setting, and in
    `choices` for each model over all its settings.

    `probes` has a row for each cell and each of its random twins, and `means` averages its seeds.
    A *question* is a task on some data. A *setting* is whatever else the cells vary, and
    its part that DIBS depends on is the *training*. A *label* names a model and any random init.
    Each checkpoint is a model. Only `courses` and `all_means` hold more of a *run* than its last.
    """

    def __init__(self, output: Path, only: Sequence[Path] = ()) -> None:
        self.output = output
        self.stored = stored = read_current_cells(output, only)
        self.folders, self.cells = [*stored.current], [*stored.current.values()]
        self.defined = Definitions.stored_in(*self.cells)
        self.frame = frame_of(self.cells)
        self.unfinished = len(stored.planned - {cell.id for cell in self.cells})

    @cached_property
    def failures(self) -> dict[str, str]:
        """The last line of each failed cell's error, by the name of its folder."""
        return {
            path.parent.name: path.read_text("utf-8", "replace").strip().rpartition("\n")[2]
            for path in sorted(self.output.rglob(ERROR))
        }

    @cached_property
    def places(self) -> pd.DataFrame:
        hashes = (sorted(cell.provenance.data_hashes.values()) for cell in self.cells)
        data = [value_digest(files)[:8] for files in hashes]
        return _places(self.frame, data, [*map(label_name, self.cells)])

    @cached_property
    def probes(self) -> pd.DataFrame:
        return pd.DataFrame(self._rows(self.cells))

    @cached_property
    def scored(self) -> list[Scored]:
        """`cells`, with their resamples."""
        return [*map(Scored.stored, self.cells, self.folders)]

    @cached_property
    def summary(self) -> Summary:
        """`summary.csv`, with the layer and head chosen for each other setting."""
        return _summary_of(self.scored)

    @cached_property
    def means(self) -> pd.DataFrame:
        return self.all_means[~self.all_means["is_earlier"]]

    @cached_property
    def all_means(self) -> pd.DataFrame:
        """`cell` and `control` lead to the first seed's record."""
        return _means(self.probes)

    @cached_property
    def choices(self) -> dict[tuple[str, str], Choice]:
        """By question and model: the choice among its layers and settings."""
        found = {}
        for (question, model), rows in self.probes.query("control == ''").groupby(PLACE[:2]):
            rows = rows[rows["is_random"] == rows["is_random"].all()]
            candidates = [
                [self.scored[n] for n in seeds["cell"]]
                for _, seeds in rows.drop_duplicates([*PLACE, "seed", "init_seed"]).groupby(PLACE)
            ]
            found[str(question), str(model)] = choose(candidates)
        return found

    @cached_property
    def reported(self) -> list[Result]:
        """`cells`, with the nested scores in place of a chosen cell's own."""
        return as_reported(self.cells, self.choices.values())

    @cached_property
    def chosen(self) -> pd.DataFrame:
        """Each model at its chosen layer and setting, and its twins there, with reported scores."""
        return self._all_chosen[~self._all_chosen["is_earlier"]].reset_index(drop=True)

    @cached_property
    def _all_chosen(self) -> pd.DataFrame:
        means = self.all_means
        if any(choice.is_led_by_nested for choice in self.choices.values()):
            means = _means(pd.DataFrame(self._rows(self.reported)))
        index = {id(results): n for n, results in enumerate(self.cells)}
        saved = [index[id(choice.saved[0].results)] for choice in self.choices.values()]
        where = self.probes.loc[self.probes["cell"].isin(saved), [*PLACE[:2], "setting", "layer"]]
        # `place` leads back to `means`.
        return means.reset_index(names="place").merge(where.drop_duplicates())

    @cached_property
    def courses(self) -> pd.DataFrame:
        """As `chosen`, for every checkpoint in order of `step`."""
        return self._all_chosen.dropna(subset="step").sort_values("step", kind="stable")

    @cached_property
    def leading(self) -> pd.DataFrame:
        """One row for each question and model: `chosen` without the twins."""
        ranked = self.chosen.sort_values("is_random", kind="stable")
        return ranked.drop_duplicates(["question", "model"]).sort_values(["question", "model"])

    @cached_property
    def best_of_questions(self) -> list[ChosenRow]:
        """For each question, the best row of `leading`."""
        ranked = best_first(self.leading).drop_duplicates("question")
        return list(ranked.sort_values("question").itertuples())

    @property
    def best_cell(self) -> int:
        """The chosen cell of the best model, if there is only one question."""
        first, *others = self.best_of_questions
        if others:
            raise UserError(
                f"{self.output} has several tasks or data sets, and so no one best probe. Name one "
                "of the folders in its cells/."
            )
        return int(first.cell)

    @property
    def overview(self) -> pd.DataFrame:
        """`chosen` and the earlier checkpoints, as a short table with no empty column."""
        rows = pd.concat([self.courses, self.chosen]).drop_duplicates("place")
        rows = rows.sort_values("question", kind="stable", ignore_index=True)
        table = rows[[*OVERVIEW]].rename(columns=OVERVIEW)
        choices = [self.choices[key] for key in zip(rows["question"], rows["model"], strict=True)]
        has_trained = ~rows.groupby(["question", "model"])["is_random"].transform("all")
        is_twin = rows["is_random"] & has_trained
        alone = self.all_means.loc[rows["place"], "score"].to_numpy()
        is_nested = [choice.is_led_by_nested for choice in choices]
        table["layer_score"] = pd.Series(alone).where(is_nested).mask(is_twin)
        tied = [tied_places(choice) if len(choice.tied) > 1 else "" for choice in choices]
        table["tied_layers"] = pd.Series(tied).mask(is_twin, "")
        return table.loc[:, (table.notna() & table.ne("")).any()]

    @cached_property
    def shown(self) -> list[Metric]:
        """The metrics that tables set beside the headline."""
        return self.defined.shown("everywhere", "in_report")

    @property
    def direction(self) -> str:
        return self.defined.direction(
            [*self.frame["headline"], *(metric.name for metric in self.shown)]
        )

    @cached_property
    def transfers(self) -> dict[str, str]:
        """The column of `means` for each transfer test, with its short name."""
        tests = dict.fromkeys(test for cell in self.cells for test in cell.other_tests)
        found = [test for test in tests if test.startswith(TRANSFER) and test in self.means]
        names = pd.Series([test.removeprefix(TRANSFER) for test in found], dtype=object)
        return dict(zip(found, short_names(names), strict=True))

    def transfer_scores(
        self, place: int, with_training_file: bool = True
    ) -> Iterator[tuple[str, float, float, float]]:
        """For a row of `chosen`, each test's name, score and interval."""
        row = self.chosen.set_index("place").loc[place]
        cell = self.cells[row["cell"]]
        for test, name in self.transfers.items():
            if pd.notna(row[test]) and (with_training_file or not cell.is_training_file(test)):
                yield name, row[test], row[f"{test}.low"], row[f"{test}.high"]

    def record(self, row: ChosenRow) -> Result | Rival:
        """The part of a `results.json` that a row stands for."""
        cell = self.cells[row.cell]
        return cell.controls[row.control] if row.control else cell

    def predictions(self, cell: int, transfer: bool = False) -> list[dict[str, Any]]:
        """Empty if the file is damaged, or was left behind when the results were copied."""
        path = self.folders[cell] / (TRANSFER_PREDICTIONS if transfer else PREDICTIONS)
        if not path.is_file() or path in damaged_files(path.parent, self.cells[cell]):
            return []
        try:
            return [dict(json.loads(line)) for line in path.read_bytes().splitlines()]
        except (OSError, ValueError, TypeError):
            self.stored.lose_file(path)
            return []

    def _rows(self, cells: Sequence[Result]) -> Iterator[dict[str, Any]]:
        """A row for each cell's probe, and one for each of its random twins."""
        for index, place in enumerate(self.places.to_dict("records")):
            cell = cells[index]
            config, headline = cell.config, cell.headline
            hardest_guess = cell.best_baseline(self.defined.metric(headline))
            baseline_name, baseline = hardest_guess or ("", None)
            shared = place | {
                "cell": index,
                "task": config.task,
                "kind": config.backbone.kind,
                "layer": cell.provenance.layer,
                "seed": config.seed,
                "rate": config.trainer.lr,
                "headline": headline,
                **dict(zip(STANDING, standing(cell), strict=True)),
                "baseline_name": baseline_name,
                "baseline": baseline,
                "text_only": cell.baselines.get(TEXT_ONLY, math.nan),
            }
            for control in ("", *(twin for twin in TWINS if twin in cell.controls)):
                scores: Scores = cell.controls[control] if control else cell
                init = control or config.backbone.init
                is_random = init != "pretrained"
                low, high = scores.interval(headline)
                yield {
                    **shared,
                    **scores.metrics,
                    **_transfer_columns(cell, control),
                    "control": control,
                    "init": init,
                    "is_random": is_random,
                    "init_seed": str(config.backbone.init_seed) if is_random else "",
                    "label": f"{place['model']} ({init})" if is_random else place["model"],
                    "score": scores.metrics[headline],
                    "low": low,
                    "high": high,
                    "dev_loss": math.nan if control else cell.training.get("dev_loss", math.nan),
                }


def _means(probes: pd.DataFrame) -> pd.DataFrame:
    runs = probes.groupby([*PLACE, "seed", "init_seed"], sort=False).first().reset_index()
    scores = runs.drop(columns=["cell", "layer", "seed", "step", "rate"]).select_dtypes("number")
    means = over_seeds(scores, [runs[key] for key in PLACE])
    return means.join(runs.groupby(PLACE)[FROM_FIRST_SEED].first()).reset_index()


def _transfer_columns(cell: Result, control: str) -> dict[str, float]:
    """`transfer:NAME`, `transfer:NAME.low` and so on: a cell's or a twin's headline on each."""
    columns = {}
    for split, test in cell.other_tests.items():
        scores: Scores = test.controls[control] if control else test
        if split.startswith(TRANSFER) and cell.headline in scores.metrics:
            columns[split] = scores.metrics[cell.headline]
            columns[f"{split}.low"], columns[f"{split}.high"] = scores.interval(cell.headline)
    return columns


def _places(frame: pd.DataFrame, data: Sequence[str], targets: Sequence[str]) -> pd.DataFrame:
    """Each cell's `model`, `question` and `setting`, named by the fewest keys that will do."""
    names, kinds = frame["backbone.name"], frame["backbone.kind"]
    short = short_names(names)
    short = short.mask(kinds.groupby(short).transform("nunique") > 1, short + " (" + kinds + ")")
    revisions, steps = frame["backbone.revision"].fillna("main"), steps_of(frame)
    short = short.mask(revisions.groupby(short).transform("nunique") > 1, short + "@" + revisions)
    runs = short_names(frame.get(RUN, names))
    short = short.mask(steps.notna(), runs + steps.map(" at step {:,.0f}".format))
    places = pd.DataFrame({"model": short, "question": "", "setting": "", "training": ""})
    for task, cells in frame.assign(data=data, model=short).groupby("task"):
        keys = [key for key in [*varied_keys(cells), "headline"] if key not in NOT_SETTINGS]
        asked = telling_keys(cells, [*(k for k in keys if k in QUESTION_KEYS), "data"], ["task"])
        others = telling_keys(cells, keys, ["model", "backbone.init", *asked])
        trainer_keys = [key for key in keys if key.startswith("trainer.")]
        training = telling_keys(cells, trainer_keys, ["task", *asked])
        labels = [targets[index] for index in cells.index]
        other_tasks = {*frame["task"]} - {task}
        if len({*labels}) < cells["data.label_column"].nunique() or other_tasks & {*labels}:
            labels = [str(task)] * len(cells)  # They would not tell the questions apart.
        elif labels != [task] * len(cells):
            asked = [key for key in asked if key != "data.label_column"]
        places.loc[cells.index, "question"] = [
            ", ".join([label, *names])
            for label, names in zip(labels, _named(cells, asked), strict=True)
        ]
        for column, telling in (("setting", others), ("training", training)):
            places.loc[cells.index, column] = [*map(", ".join, _named(cells, telling))]
    last = steps.groupby([places["question"], runs]).transform("max")
    return places.assign(run=runs, step=steps, is_earlier=steps < last)


def _named(cells: pd.DataFrame, keys: Sequence[str]) -> list[list[str]]:
    cells = cells.assign(**{key: short_names(cells[key]) for key in keys})
    return [
        [
            row[key] if key in FILE_KEYS and pd.notna(row[key]) else f"{key}={value_name(row[key])}"
            for key in keys
        ]
        for row in cells[["task", *keys]].to_dict("records")
    ]


def label_name(result: Result) -> str:
    """What is predicted, in the user's words: a table's label column, or its files' classes."""
    task, data = result.config.task, result.config.data
    if isinstance(data.train, Mapping) and len(data.train) <= MAX_NAMED_CLASSES:
        return " vs ".join(map(str, data.train))
    column = data.label_column
    name = " ".join(map(str, column)) if isinstance(column, list) else str(column)
    return name if task == "label" and not name.lstrip("-").isdecimal() else task


def value_name(value: Any) -> str:
    """A config value as it was written, which pandas may have turned into a float."""
    return "null" if pd.isna(value) else f"{value:.10g}" if isinstance(value, float) else str(value)


def write_tables(output: Path) -> list[str]:
    """Write a study's tables. Returns sentences on what they leave out."""

    def rows(cells: Mapping[Path, Result]) -> pd.DataFrame:
        folders = [folder.relative_to(output).as_posix() for folder in cells]
        return frame_of([*cells.values()]).assign(folder=folders)

    with FileLock(output / ".lock"):  # Or a slower shard could put back an older table.
        stored = read_cells(output)
        frame = rows(stored.current)
        cells = [Scored.stored(results, folder) for folder, results in stored.current.items()]
        tables = {"results.csv": frame, "summary.csv": _summary_of(cells).table if cells else frame}
        for name, table in (tables | {"outdated.csv": rows(stored.outdated)}).items():
            if len(table):
                write_text(output / name, csv_text(table))
            else:
                (output / name).unlink(missing_ok=True)
    return stored.remarks


def _summary_of(cells: Sequence[Scored]) -> Summary:
    """With the layer and head chosen for each other setting. A chosen row has the nested score."""
    frame = frame_of([cell.results for cell in cells])
    table, keys = summarise(frame), [*setting_keys(frame), "headline"]
    by_row = [[cells[n] for n in rows.index] for _, rows in frame.groupby(keys, dropna=False)]
    choices = {}
    for _, rows in table.groupby([key for key in keys if key not in CHOSEN_KEYS], dropna=False):
        choice = choose([by_row[n] for n in rows.index])
        choices[next(n for n in rows.index if by_row[n] is choice.saved)] = choice
    if not {*CHOSEN_KEYS} & {*keys}:
        return Summary(table, [*by_row], choices)
    if any(choice.is_led_by_nested for choice in choices.values()):
        table = summarise(frame_of(as_reported((cell.results for cell in cells), choices.values())))
    about = pd.DataFrame([*map(_choice_columns, choices.values())], [*choices])
    table = table.assign(best_layer=table.index.isin([*choices])).join(about)
    return Summary(table, [*by_row], choices)


def _choice_columns(choice: Choice) -> dict[str, Any]:
    columns: dict[str, Any] = {"tied_layers": tied_places(choice)}
    if choice.is_led_by_nested:
        columns["layer_score"] = np.mean([cell.score() for cell in choice.saved])
    for test in transfers_of(choice):
        columns[f"{test}.tied_low"], columns[f"{test}.tied_high"] = choice.range_on(test)
    return columns
