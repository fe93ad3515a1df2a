"""The Python door: `run`, also on a model and a table in memory, and what it returns."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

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
from lightprobe.store.result import Result
from lightprobe_core.errors import UserError

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from lightprobe.store.study import Study


def run(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    model: Any = None,
    tokenizer: Any = None,
    table: Any = None,
) -> "Finished":
    """Run a config file, a shipped config or a mapping. Finished cells are not run again.

    `overrides` are `key=value` strings, or a mapping from dotted keys. A `model` of transformers,
    with its `tokenizer`, stands for `backbone.name`, and is left as it was. A `table` stands for
    `data.train`: a DataFrame or a `Dataset`, or a mapping of them by split.
    """
    tables = _tables(table)
    fixed: dict[str, Any] = {f"data.{split}": rows.name for split, rows in tables.items()}
    loaded = None if model is None else Loaded(model, tokenizer)
    if loaded:
        fixed |= _backbone_keys(model)
    elif tokenizer is not None:
        raise UserError("tokenizer= goes with model=.")
    experiment = load_experiment(config, overrides, fixed=fixed)
    if fixed:
        _check_in_memory(experiment, bool(tables))
    plan = make_plan(experiment, Inputs(Backbones(loaded), tables))
    done = run_plan(plan)
    return Finished(done.output, done.results, done.folders, done.failures, loaded)


@dataclass(frozen=True, repr=False)
class Finished(Run):
    """It shows as a short table, with a row for each model at its chosen layer."""

    loaded: Loaded | None = None

    @property
    def summary(self) -> "pd.DataFrame":
        return self._study.overview

    @property
    def best(self) -> Result:
        """The chosen cell's results. Under cross-validation, its test scores are nested."""
        return self._study.reported[self._best_cell]

    @cached_property
    def probe(self) -> SavedProbe:
        """That cell's probe. It reads texts through the model in memory, if the run did."""
        probe = load_probe(self._study.folders[self._best_cell])
        if self.loaded:
            probe.use_model(*self.loaded)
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


def _tables(given: Any) -> dict[str, InMemory]:
    if not isinstance(given, Mapping):
        return {} if given is None else {"train": InMemory(given, "table")}
    by_split = {"dev" if split == "validation" else split: rows for split, rows in given.items()}
    if "train" not in by_split or by_split.keys() - set(SPLITS):
        raise UserError(
            "table must be a DataFrame or a Dataset, or map train, dev (or validation) and test to "
            f"such tables. Its keys are: {', '.join(map(str, given))}."
        )
    return {split: InMemory(rows, f"{split} table") for split, rows in by_split.items()}


def _backbone_keys(model: Any) -> dict[str, str]:
    from backbones.hf.in_memory import name_of, transformers_model

    inner = transformers_model(model)
    dtype = str(inner.dtype).removeprefix("torch.")
    return {"backbone.kind": "hf", "backbone.name": name_of(inner), "backbone.dtype": dtype}


def _check_in_memory(experiment: Experiment, has_table: bool) -> None:
    if not runs_here(experiment.configs[0]):
        raise UserError("Workers cannot reach a model or a table in memory. Set workers=1.")
    for config in experiment.configs if has_table else ():
        if not registry.task_entry(config.task).reads_table:
            raise UserError(f"task={config.task} reads no table. Set task=label or task=tag.")
