"""The Python door: `probe` for labelled texts, `run` for any config, and what they return."""

import io
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from datamodules.formats.frames import InMemory
from datamodules.formats.table_files import origin_of
from datamodules.splitting import SPLITS, TRANSFER
from lightprobe.config import registry
from lightprobe.config.cells import ConfigSource, Experiment, load_experiment
from lightprobe.config.parsing import Overrides, apply_overrides, read_config, shipped_configs
from lightprobe.inference.saved_probe import SavedProbe, load_probe
from lightprobe.models import Backbones, Loaded
from lightprobe.running.inputs import Inputs
from lightprobe.running.plan import make_plan, runs_here
from lightprobe.running.study import Run, describe_failures, run_plan
from lightprobe.store.result import Result
from lightprobe.tasks.base import Tables
from lightprobe_core.errors import UserError

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from lightprobe.store.study import Study

FilePath = str | os.PathLike[str]
Labelled = FilePath | Mapping[Any, Any] | Any
"""A path, a DataFrame, a `Dataset`, or a mapping from each class to its texts or its file."""
SPLIT_NAMES = {"validation": "dev", **{split: split for split in SPLITS}}


def probe(
    model: FilePath | Sequence[FilePath] | Any,
    data: Labelled,
    *,
    tokenizer: Any = None,
    text_column: str | Sequence[str] | None = None,
    label_column: str | Sequence[str] | None = None,
    group_column: str | None = None,
    positive: str | int | bool | None = None,
    prompt: str | None = None,
    chat: bool | None = None,
    generation_prompt: bool | None = None,
    transfer: Labelled | Sequence[Labelled] | Mapping[str, Labelled] = (),
    layer: int | Iterable[int] | Literal["all", "mix"] | None = None,
    pooling: Literal["mean", "max", "first", "last", "summary"] | None = None,
    kind: Literal["linear", "mlp", "attention", "rolling"] | None = None,
    controls: Sequence[str] | None = None,
    interventions: Sequence[str] | None = None,
    output: FilePath | None = None,
    overrides: Overrides = (),
) -> "Finished":
    """Probe a model for the labels of some texts. This runs the shipped config `table`.

    Args:
        model: A hub id or a folder, a list of them, or a model of transformers in memory.
        data: A path, a DataFrame or a `Dataset`. Or a mapping, from each class to its texts or its
            file, or from `train`, `dev` and `test` to tables.
        tokenizer: The tokenizer of a model in memory.
        text_column: The column of texts, by default `text`. Two columns are a pair of texts.
        label_column: The column of labels, by default `label`.
        group_column: Rows that share a value in this column stay in one split.
        positive: Of two classes, the one that the probe flags and that its direction points to.
        prompt: Makes each text from its row's columns, as in `"Is this true? {statement}"`.
        chat: Make each plain text the user's turn of a chat.
        generation_prompt: End each chat with the opening of the model's reply.
        transfer: Further data to test the probe on: one set, a list, or tables by name.
        layer: One layer, several, or a learned `mix`. By default, each layer.
        pooling: How a text's tokens make one vector. By default, their `mean`.
        kind: The kind of probe. By default, `linear`.
        controls: Such as `random`, which also probes the model with untrained weights.
        interventions: `erase` and `steer`, which test whether the model uses the label.
        output: The folder for the results. By default, a new one among the temporary files.
        overrides: Any other config keys, as for `run`.
    """
    settings: dict[str, Any] = {
        "data.text_column": text_column,
        "data.label_column": label_column,
        "data.group_column": group_column,
        "data.positive_class": None if positive is None else str(positive),
        "data.prompt": prompt,
        "data.chat": chat,
        "data.generation_prompt": generation_prompt,
        "backbone.pooling": pooling,
        "probe.kind": kind,
        "controls": controls,
        "interventions": interventions,
        "output": output,
    }
    if isinstance(layer, Iterable) and not isinstance(layer, str):
        settings["grid.backbone.layer"] = list(layer)
    else:
        settings["grid.backbone.layer" if layer == "all" else "backbone.layer"] = layer
    if isinstance(model, str | os.PathLike):
        settings["backbone.name"], model = os.fspath(model), None
    elif isinstance(model, list | tuple):
        if not all(isinstance(name, str | os.PathLike) for name in model):
            raise UserError("A list of models holds their names. Probe those in memory one by one.")
        settings["grid.backbone.name"], model = [*map(os.fspath, model)], None
    given = apply_overrides({}, overrides)
    labels = label_column or given.get("data.label_column") or "label"
    keys, tables = _data_keys(data, transfer, [labels] if isinstance(labels, str) else labels)
    settings = {key: value for key, value in (settings | keys).items() if value is not None}
    for key in settings:
        if {name := key.removeprefix("grid."), f"grid.{name}"} & given.keys():
            raise UserError(f"{name} is set both by an argument and in overrides. Remove one.")
    config = apply_overrides(read_config(shipped_configs() / "table.yaml"), settings)
    if "output" in config | given:
        return _run(config, overrides, model, tokenizer, tables)
    if any(key.startswith(("cluster.address", "cluster.slurm.")) for key in given):
        raise UserError("A cluster needs output=, in a folder that its workers share.")
    # It outlives the call and the process, as the path of a report must.
    config["output"] = tempfile.mkdtemp(prefix="lightprobe-")
    try:
        return _run(config, overrides, model, tokenizer, tables)
    finally:
        with suppress(OSError):
            Path(config["output"]).rmdir()  # Only a mistake leaves it empty.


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
    fixed = {f"data.{split}": rows.name for split, rows in tables.items()}
    return _run(config, overrides, model, tokenizer, tables, fixed)


def _run(
    config: ConfigSource,
    overrides: Overrides,
    model: Any,
    tokenizer: Any,
    tables: Tables,
    fixed: Mapping[str, str] | None = None,
) -> "Finished":
    loaded = None if model is None else Loaded(model, tokenizer)
    if loaded:
        fixed = {**(fixed or {}), **_backbone_keys(model)}
    elif tokenizer is not None:
        raise UserError("tokenizer= goes with model= in memory.")
    experiment = load_experiment(config, overrides, fixed=fixed)
    if loaded or tables:
        _check_in_memory(experiment, bool(tables))
    plan = make_plan(experiment, Inputs(Backbones(loaded), tables))
    done = run_plan(plan)
    return Finished(done.output, done.results, done.folders, done.failures, loaded)


@dataclass(frozen=True, repr=False)
class Finished(Run):
    """What `probe` and `run` return. It shows as the answer, one figure and a short table."""

    loaded: Loaded | None = None

    @property
    def summary(self) -> "pd.DataFrame":
        """A row for each model at its chosen layer, with any `tied_layers`.

        Under cross-validation, `score` is nested and `layer_score` is that layer's own.
        """
        return self._study.overview

    @property
    def best(self) -> Result:
        """The chosen cell's results. Under cross-validation, its test scores are nested."""
        return self._study.reported[self._study.best_cell]

    @cached_property
    def probe(self) -> SavedProbe:
        """The chosen cell's probe. It reads texts through the model in memory, if the run did."""
        probe = load_probe(self._study.folders[self._study.best_cell])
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
        from lightprobe.views.notebook import as_text

        if self.results:
            return as_text(self._study)
        return "\n".join([*describe_failures(self.failures), f"Results are in {self.output}"])

    def _repr_html_(self) -> str:
        from lightprobe.views.notebook import as_html

        return as_html(self._study) if self.results else f"<pre>{escape(repr(self))}</pre>"

    @cached_property
    def _study(self) -> "Study":
        from lightprobe.store.study import Study

        if not self.results:
            causes = dict.fromkeys(self.failures.values())
            raise UserError(*causes or ["No cell of this run has finished."])
        return Study(self.output, self.folders)


def _tables(given: Any) -> dict[str, InMemory]:
    if not isinstance(given, Mapping):
        return {} if given is None else {"train": InMemory(given, "table")}
    return {split: InMemory(rows, f"{split} table") for split, rows in _by_split(given).items()}


def _by_split(given: Any) -> dict[str, Any]:
    if "train" not in given or given.keys() - SPLIT_NAMES or {"dev", "validation"} <= given.keys():
        raise UserError(
            "A table must be a DataFrame or a Dataset, or map train, dev (or validation) and test "
            f"to such tables. Its keys are: {', '.join(map(str, given))}."
        )
    return {SPLIT_NAMES[split]: rows for split, rows in given.items()}


def _data_keys(
    data: Labelled, transfer: Any, labels: Sequence[str]
) -> tuple[dict[str, Any], Tables]:
    """The config's keys for the data, and the tables in memory whose names stand in them."""
    tables = {}

    def value_of(given: Labelled, name: str, test: str) -> str | dict[str, str]:
        if isinstance(given, str | os.PathLike):
            return os.fspath(given)
        if isinstance(given, Mapping) and given.keys() & labels:
            given = _of_columns(given, name)
        elif isinstance(given, Mapping) and not _is_table(given):
            given = {str(label): given[label] for label in sorted(given, key=str)}
            if given and all(isinstance(part, str | os.PathLike) for part in given.values()):
                return {label: os.fspath(path) for label, path in given.items()}
        tables[test] = origin_of(given, name)
        return name

    keys: dict[str, Any] = {}
    if _has_splits(data):
        for split, rows in _by_split(data).items():
            keys[f"data.{split}"] = value_of(rows, f"{split} table", split)
    else:
        keys["data.train"] = value_of(data, "table", "train")
    if isinstance(transfer, Mapping) and any(
        _is_table(rows) or isinstance(rows, Mapping) for rows in transfer.values()
    ):
        named = {str(name): rows for name, rows in transfer.items()}
    else:
        listed = transfer if isinstance(transfer, list | tuple) else [transfer]
        named = {f"transfer table {n}": rows for n, rows in enumerate(listed, start=1)}
    tests = []
    for name, rows in named.items():
        if rows is data and not _has_splits(data):  # Views know the training data by its name.
            name = "table"
        elif name in keys.values():
            raise UserError(f"transfer: {name!r} is the name of the training data. Choose another.")
        if rows is not None:
            tests.append(value_of(rows, name, TRANSFER + name))
    return keys | {"data.transfer": tests or None}, tables


def _is_table(given: Any) -> bool:
    """A DataFrame, an Arrow table, a `Dataset` or a `DatasetDict`."""
    return hasattr(given, "columns") or hasattr(given, "column_names")


def _has_splits(data: Labelled) -> bool:
    """Lists of plain texts hold no labels, so their keys are classes, whatever they are called."""
    if not isinstance(data, Mapping) or "train" not in data:
        return False
    rows = data["train"]
    are_texts = isinstance(rows, list | tuple) and all(isinstance(text, str) for text in rows)
    return _is_table(rows) or not (are_texts or data.keys() - SPLIT_NAMES)


def _of_columns(columns: Mapping[str, Any], name: str) -> "pd.DataFrame":
    import pandas as pd

    try:
        return pd.DataFrame(columns, dtype=object)
    except ValueError:
        raise UserError(
            f"The {name} has a key for the labels, so it must hold columns of one length."
        ) from None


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
