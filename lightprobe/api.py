"""Running from Python, also on a model and a table that are already in memory."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from lightning.pytorch.utilities.seed import isolate_rng

from backbones.lightning_setup import LIGHTNING_LOGGERS
from datamodules.formats.frames import InMemory
from datamodules.splitting import SPLITS
from lightprobe.config import registry
from lightprobe.config.cells import ConfigSource, Experiment, load_experiment
from lightprobe.config.parsing import Overrides
from lightprobe.inference.saved_probe import SavedProbe, load_probe
from lightprobe.models import Backbones, Loaded
from lightprobe.running.inputs import Inputs
from lightprobe.running.plan import make_plan, runs_here
from lightprobe.running.study import Run, run_plan
from lightprobe.store.files import Results
from lightprobe_core.environment import variables_set
from lightprobe_core.errors import UserError
from lightprobe_core.progress import console

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from lightprobe.store.study import Study


@dataclass(frozen=True, repr=False)
class Finished(Run):
    """It shows as a short table, with a row for each model at its chosen layer."""

    folders: list[Path]
    """Of `results`."""
    loaded: Loaded | None = None

    @property
    def summary(self) -> "pd.DataFrame":
        import pandas as pd

        from lightprobe.store.ties import tied_places

        names = {"label": "model", "question": "task", "headline": "metric"}
        columns = ["question", "label", "setting", "layer", "headline", "score", "low", "high"]
        rows = pd.concat([self._study.courses, self._study.chosen]).drop_duplicates("place")
        rows = rows.sort_values("question", kind="stable", ignore_index=True)
        table = rows[[*columns, "baseline", "text_only"]].rename(columns=names)
        choices = [self._study.choices[row.question, row.model] for row in rows.itertuples()]
        is_twin = rows["is_random"] & ~rows.groupby(["question", "model"])["is_random"].transform(
            "all"
        )
        alone = self._study.all_means.loc[rows["place"], "score"].to_numpy()
        is_nested = [choice.is_led_by_nested for choice in choices]
        table["layer_score"] = pd.Series(alone).where(is_nested).mask(is_twin)
        tied = [tied_places(choice) if len(choice.tied) > 1 else "" for choice in choices]
        table["tied_layers"] = pd.Series(tied).mask(is_twin, "")
        return table.loc[:, (table.notna() & table.ne("")).any()]

    @property
    def best(self) -> Results:
        """The chosen cell's results. Under cross-validation, its test scores are nested."""
        return self._study.reported[self._best_cell]

    @cached_property
    def probe(self) -> SavedProbe:
        """That cell's probe. It reads texts through the model in memory, if the run did."""
        probe = load_probe(self._study.folders[self._best_cell])
        probe.loaded = self.loaded
        return probe

    def plot(self, name: str | None = None) -> "Figure":
        """One of the report's figures, such as `layers` or `roc`. By default, the first."""
        from lightprobe.views.drawing import house_style
        from lightprobe.views.report.build import DPI, study_plots

        names = []
        with house_style(font_size=7.5):
            for plot in study_plots(self._study):
                if name is None or plot.name.endswith(name):
                    plot.figure.savefig(buffer := io.BytesIO(), format="png", dpi=DPI)
                    # So a notebook shows it whether or not pyplot has been set up.
                    vars(plot.figure)["_repr_png_"] = buffer.getvalue
                    return plot.figure
                names.append(plot.name)
        raise UserError(f"This run has these figures: {', '.join(names) or 'none'}.")

    def report(self) -> Path:
        """Write the report of the output folder, and return its page."""
        from lightprobe.views.report.build import write_report

        return write_report(self.output)

    def __repr__(self) -> str:
        table = self.summary.to_string(index=False, float_format=_number) if self.results else ""
        return "\n".join([table, *self._remarks])

    def _repr_html_(self) -> str:
        table = self.summary.to_html(index=False, float_format=_number) if self.results else ""
        return table + "".join(f"<p>{escape(line)}</p>" for line in self._remarks)

    @property
    def _remarks(self) -> list[str]:
        from lightprobe.views.report.findings import cautions

        failed = [f"Failed: {folder.name}: {error}" for folder, error in self.failures.items()]
        lines = [f"Warning: {line}" for line in cautions(self._study)] if self.results else failed
        return [*lines, f"Results are in {self.output}"]

    @cached_property
    def _study(self) -> "Study":
        from lightprobe.store.study import Study

        if not self.results:
            raise UserError(*self.failures.values() or ["No cell of this run has finished."])
        return Study(self.output, self.folders)

    @property
    def _best_cell(self) -> int:
        first, *others = self._study.best_of_questions
        if others:
            raise UserError(
                "This study has several tasks or data sets, and so no one best probe. Pass one of "
                "its `folders` to load_probe."
            )
        return int(first.cell)


def _number(value: float) -> str:
    return f"{value:.4g}"


def run(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    model: Any = None,
    tokenizer: Any = None,
    table: Any = None,
) -> Finished:
    """Run a config file, a shipped config or a mapping. Finished cells are not run again.

    `overrides` are `key=value` strings, or a mapping from dotted keys. A `model` of transformers,
    with its `tokenizer`, stands for `backbone.name`, and is left as it was. A `table` stands for
    `data.train`: a DataFrame or a `Dataset`, or a mapping of them by split.
    """
    tables = _tables(table)
    fixed: dict[str, Any] = {f"data.{split}": own.name for split, own in tables.items()}
    loaded = None if model is None else Loaded(model, tokenizer)
    if loaded:
        fixed |= _backbone_keys(model)
    elif tokenizer is not None:
        raise UserError("tokenizer= goes with model=.")
    experiment = load_experiment(config, overrides, fixed=fixed)
    if fixed:
        _check(experiment, bool(tables))
    plan = make_plan(experiment, Inputs(Backbones(loaded), tables))
    done = run_plan(plan)
    folders = {cell.id: cell.folder for cell in plan.cells}
    finished = [folders[results["id"]] for results in done.results]
    return Finished(done.output, done.results, done.failures, finished, loaded)


def _tables(given: Any) -> dict[str, InMemory]:
    if not isinstance(given, Mapping):
        return {} if given is None else {"train": InMemory(given, "table")}
    by_split = {"dev" if split == "validation" else split: own for split, own in given.items()}
    if "train" not in by_split or by_split.keys() - set(SPLITS):
        raise UserError(
            "table must be a DataFrame or a Dataset, or map train, dev (or validation) and test to "
            f"such tables. Its keys are: {', '.join(map(str, given))}."
        )
    return {split: InMemory(own, f"{split} table") for split, own in by_split.items()}


def _backbone_keys(model: Any) -> dict[str, str]:
    from backbones.hf.in_memory import name_of, transformers_model

    own = transformers_model(model)
    dtype = str(own.dtype).removeprefix("torch.")
    return {"backbone.kind": "hf", "backbone.name": name_of(own), "backbone.dtype": dtype}


def _check(experiment: Experiment, has_table: bool) -> None:
    if not runs_here(experiment.configs[0]):
        raise UserError("Workers cannot reach a model or a table in memory. Set workers=1.")
    for config in experiment.configs if has_table else ():
        if not registry.task_entry(config.task).reads_table:
            raise UserError(f"task={config.task} reads no table. Set task=label or task=tag.")


Result = TypeVar("Result")


def run_apart(work: Callable[[], Result]) -> Result:
    """Wait for `work`, and leave the process as it was.

    It gets a thread of its own. There Lightning installs no signal handler, so a SIGTERM or a
    SLURM signal goes to the user's. The gradient mode, autocast, the current GPU and the flushing
    of denormals belong to a thread too.
    """
    with (
        isolate_rng(include_cuda=torch.cuda.is_initialized()),
        warnings.catch_warnings(),
        _settings_kept(),
        # A sweep's agent has started the user's run. The study is no run of that sweep.
        variables_set({"WANDB_SWEEP_ID": None}),
        ThreadPoolExecutor(1, "lightprobe") as pool,
    ):
        return pool.submit(work).result()


@contextmanager
def _settings_kept() -> Iterator[None]:
    levels = {name: logging.getLogger(name).level for name in LIGHTNING_LOGGERS}
    was_quiet, console.quiet = console.quiet, True
    try:
        yield
    finally:
        console.quiet = was_quiet
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)
