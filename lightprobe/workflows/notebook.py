"""Running from Python, also on a model and a table that are already in memory."""

from collections.abc import Mapping
from typing import Any

from datamodules.formats.frames import InMemory
from datamodules.splitting import SPLITS
from lightprobe import registry
from lightprobe.building.backbones import Backbones, Loaded
from lightprobe.config.cells import ConfigSource, Experiment, load_experiment
from lightprobe.config.reading import Overrides
from lightprobe.core.errors import UserError
from lightprobe.running.inputs import Inputs
from lightprobe.running.plan import make_plan, runs_here
from lightprobe.running.study import run_plan
from lightprobe.workflows.finished import Finished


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
