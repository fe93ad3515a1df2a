"""A Lightning callback that probes the user's own model as it trains."""

import logging
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from lightning.pytorch.utilities.seed import isolate_rng
from torch import nn

from backbones.lightning_setup import LIGHTNING_LOGGERS
from datamodules.vectors.cache_entries import vectors_in
from lightprobe.api import run
from lightprobe.config.cells import ConfigSource, load_experiment
from lightprobe.config.parsing import Overrides
from lightprobe.store.result import Result, config_columns, effect_columns
from lightprobe_core.errors import UserError
from lightprobe_core.process import variables_set
from lightprobe_core.progress import console

SHARDING = (DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy)


class ProbeCallback(Callback):
    """Runs a config on the model of transformers inside a LightningModule, and logs its scores.

    It probes when training starts and ends, and at `steps`: every so many optimiser steps, or at
    those listed. `submodule` names the model where the module holds several. The other arguments
    are those of `lightprobe.run`. Nothing is kept on disk unless the config sets `output`.
    `history` holds what was logged, by step.
    """

    def __init__(
        self,
        config: ConfigSource,
        overrides: Overrides = (),
        *,
        tokenizer: Any,
        table: Any = None,
        steps: int | Collection[int] = 1000,
        submodule: str = "",
    ) -> None:
        if isinstance(steps, int) and steps < 1:
            raise UserError(f"steps must be at least 1, or a list of steps, not {steps}.")
        experiment = load_experiment(config, overrides, names_inputs=False)
        self.config, self.overrides = config, overrides
        self.tokenizer, self.table = tokenizer, table
        self.steps, self.submodule = steps, submodule
        self.history: dict[int, dict[str, float]] = {}
        """By step, what was logged. Only rank zero has it."""
        self._axes = [key for key in experiment.axes if key not in ("task", "backbone.layer")]
        self._output = experiment.configs[0].output
        self._probed = 0

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        if stage == "fit" and isinstance(trainer.strategy, SHARDING):
            raise UserError(
                f"Under {type(trainer.strategy).__name__} no process holds the whole model. Save "
                "checkpoints, and probe those with grid.backbone.name."
            )

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._probe(trainer, module)  # A mistake shows here, before it can cost any training.

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        # Accumulating gradients repeats a step, and several optimisers skip some.
        last, now = self._probed, trainer.global_step
        if isinstance(self.steps, int):
            is_due = now // self.steps > last // self.steps
        else:
            is_due = any(last < step <= now for step in self.steps)
        if is_due:
            self._probe_or_warn(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.global_step > self._probed:
            self._probe_or_warn(trainer, module)

    def _probe_or_warn(self, trainer: Trainer, module: LightningModule) -> None:
        try:
            self._probe(trainer, module)
        except Exception as error:  # Such as a full disk, which is no reason to lose a training.
            warnings.warn(f"Probing failed at step {trainer.global_step}: {error}", stacklevel=1)

    def _probe(self, trainer: Trainer, module: LightningModule) -> None:
        step = self._probed = trainer.global_step
        if not trainer.is_global_zero:
            return
        model = _model_in(module, self.submodule)
        results = _run_apart(lambda: self._run(model, step))
        self.history[step] = dict(score for result in results for score in self._scores(result))
        for logger in trainer.loggers:
            logger.log_metrics(dict(self.history[step]), step)

    def _run(self, model: nn.Module, step: int) -> list[Result]:
        # These weights never come back, so their vectors stay out of the cache.
        with (
            TemporaryDirectory(prefix="lightprobe-") as scratch,
            vectors_in(Path(scratch, "cache")),
        ):
            output = Path(self._output or scratch, f"step-{step}")
            fixed = {"output": output, "backbone.step": step, "wandb.mode": "disabled"}
            overrides: Overrides
            if isinstance(self.overrides, Mapping):
                kept = {key: value for key, value in self.overrides.items() if key not in fixed}
                overrides = kept | fixed
            else:
                overrides = [*self.overrides, *(f"{key}={value}" for key, value in fixed.items())]
            done = run(
                self.config, overrides, model=model, tokenizer=self.tokenizer, table=self.table
            )
        if done.failures:
            raise UserError(*dict.fromkeys(done.failures.values()))
        return done.results

    def _scores(self, result: Result) -> Iterator[tuple[str, float]]:
        config, headline = config_columns(result), result.headline
        keys = [
            f"{key.rpartition('.')[2]}_{config[key]}" for key in ("backbone.layer", *self._axes)
        ]
        prefix = _loggable("/".join(["probe", result.config.task, *keys]))
        for name, value in result.metrics.items():
            yield f"{prefix}/{name}", value
        for name in result.baselines_of.get(headline, ()):
            yield f"{prefix}/baseline/{name}", result.baselines[name]
        for name, control in result.controls.items():
            yield f"{prefix}/control/{name}/{headline}", control.metrics[headline]
        for name, value in effect_columns(result).items():
            if "@" not in name and not isinstance(value, str):
                yield f"{prefix}/{name.replace('.', '/')}", value
        for name, test in result.other_tests.items():
            if headline in test.metrics:
                yield f"{prefix}/{_loggable(name)}/{headline}", test.metrics[headline]


def _run_apart(work: Callable[[], list[Result]]) -> list[Result]:
    """Wait for `work`, and leave the process as it was.

    It gets a thread of its own. There Lightning installs no signal handler, so a SIGTERM or a
    SLURM signal goes to the user's. The gradient mode, autocast, the current GPU and the flushing
    of denormals belong to a thread too.
    """
    with (
        isolate_rng(include_cuda=torch.cuda.is_initialized()),
        warnings.catch_warnings(),
        _quietly(),
        # A sweep's agent has started the user's run. The study is no run of that sweep.
        variables_set({"WANDB_SWEEP_ID": None}),
        ThreadPoolExecutor(1, "lightprobe") as pool,
    ):
        return pool.submit(work).result()


@contextmanager
def _quietly() -> Iterator[None]:
    """Afterwards, Lightning's loggers have their levels back."""
    levels = {name: logging.getLogger(name).level for name in LIGHTNING_LOGGERS}
    was_quiet, console.quiet = console.quiet, True
    try:
        yield
    finally:
        console.quiet = was_quiet
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)


def _loggable(name: str) -> str:
    """MLflow refuses most other characters."""
    return re.sub(r"[^\w./ -]", "_", name)


def _model_in(module: nn.Module, path: str) -> nn.Module:
    from transformers import PreTrainedModel

    try:
        parts = module.get_submodule(path).named_modules(prefix=path)
    except AttributeError as error:
        raise UserError(f"submodule: {error}.") from None
    names = [name for name, part in parts if isinstance(part, PreTrainedModel)]
    outer = [name for name in names if not any(name.startswith(f"{other}.") for other in names)]
    if len(outer) != 1:
        advice = " Name one in submodule=." if outer else ""
        raise UserError(
            f"ProbeCallback needs one model of transformers, and {path or type(module).__name__} "
            f"holds {', '.join(outer) or 'none'}.{advice}"
        )
    return module.get_submodule(path)
