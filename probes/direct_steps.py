"""Training steps without the hooks that nothing listens to.

Lightning calls about twenty hooks around each step, which takes as long as a small probe's
products. It has no public way round them, so this file reaches into its loop.
"""

from functools import partial
from typing import Any

import lightning
from lightning.pytorch import Callback, LightningDataModule
from lightning.pytorch.plugins.precision import MixedPrecision, Precision
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor

from probes.bank import ProbeBank
from probes.optimiser import BankAdam
from probes.parts import Batch
from probes.projection_step import is_lone_projection, projection_step

KNOWS_THE_LOOP = lightning.__version__.startswith("2.6.")
"""`_step` stands in for this release's `_TrainingEpochLoop.advance`."""

# The hooks that `_step` leaves out, or whose results it takes for granted.
CALLBACK_HOOKS = (
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_before_optimizer_step",
)
DATA_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
MODULE_HOOKS = (
    *CALLBACK_HOOKS,
    *DATA_HOOKS,
    "configure_optimizers",
    "training_step",
    "optimizer_zero_grad",
    "backward",
    "on_after_backward",
    "configure_gradient_clipping",
    "clip_gradients",
    "optimizer_step",
    "on_train_batch_end",
)


class DirectSteps(Callback):
    """Make a fit faster, and change none of its numbers.

    Callbacks still get `on_after_backward` and `on_train_batch_end`. A fit that needs another hook
    of a step, or clips, accumulates, profiles or resumes, is left to Lightning.
    """

    in_use = False
    """Whether the latest fit took direct steps."""

    def on_train_start(self, trainer: Any, bank: Any) -> None:
        self.in_use = (
            KNOWS_THE_LOOP
            and _has_usual_setup(trainer, bank)
            and not _overrides_hooks(trainer, bank)
        )
        if self.in_use:
            trainer.fit_loop.epoch_loop.advance = partial(_step, trainer, bank)

    def on_train_end(self, trainer: Any, bank: Any) -> None:
        vars(trainer.fit_loop.epoch_loop).pop("advance", None)

    def on_exception(self, trainer: Any, bank: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, bank)


def _has_usual_setup(trainer: Any, bank: Any) -> bool:
    precision = trainer.precision_plugin
    return (
        isinstance(bank, ProbeBank)
        and bank.automatic_optimization
        and type(trainer.strategy) is SingleDeviceStrategy
        and type(precision) in (Precision, MixedPrecision)
        and getattr(precision, "scaler", None) is None
        and type(trainer.profiler) is PassThroughProfiler
        and not trainer.ckpt_path
        and _has_usual_updates(trainer)
    )


def _has_usual_updates(trainer: Any) -> bool:
    """The part of the setup that a callback may change during a fit."""
    return (
        [type(optimiser) for optimiser in trainer.optimizers] == [BankAdam]
        and not trainer.optimizers[0].has_step_hooks
        and trainer.accumulate_grad_batches == 1
        and not (trainer.gradient_clip_val or trainer.lr_scheduler_configs)
    )


def _overrides_hooks(trainer: Any, bank: ProbeBank) -> bool:
    owners = [
        (bank, ProbeBank, MODULE_HOOKS),
        (trainer.datamodule, LightningDataModule, DATA_HOOKS),
        *((callback, Callback, CALLBACK_HOOKS) for callback in trainer.callbacks),
    ]
    return any(
        getattr(getattr(own, hook), "__func__", None) is not getattr(base, hook)
        for own, base, hooks in owners
        if own is not None
        for hook in hooks
    )


def _step(trainer: Any, bank: ProbeBank, fetcher: Any) -> None:
    loop, logs = trainer.fit_loop.epoch_loop, trainer._logger_connector
    if not _has_usual_updates(trainer):
        type(loop).advance(loop, fetcher)
        return
    batches, updates = loop.batch_progress, loop.automatic_optimization.optim_progress.optimizer
    [optimiser] = trainer.optimizers
    batch = bank.transfer_batch_to_device(next(fetcher)[0], trainer.strategy.root_device, 0)
    batches.is_last_batch = fetcher.done
    logs.on_batch_start(batch)
    for progress in (batches, updates.step, updates.zero_grad):
        progress.increment_ready()
    batches.increment_started()
    updates.zero_grad.increment_started()

    fields = vars(bank)  # A Module's own assignment is slow.
    fields["_current_fx_name"] = "training_step"  # What `log` takes its defaults from.
    loss = _loss_with_gradients(trainer, bank, batch, loop.batch_idx)
    fields["_current_fx_name"] = "on_after_backward"
    for callback in trainer.callbacks:
        callback.on_after_backward(trainer, bank)
    optimiser.step_directly()
    updates.zero_grad.increment_completed()
    updates.step.increment_completed()
    batches.increment_processed()

    fields["_current_fx_name"], outputs = "on_train_batch_end", {"loss": loss.detach()}
    for callback in trainer.callbacks:
        callback.on_train_batch_end(trainer, bank, outputs, batch, loop.batch_idx)
    fields["_current_fx_name"] = None
    batches.increment_completed()
    if loop._results:  # Something has called `log`.
        logs.on_batch_end()
        logs.update_train_step_metrics()
    loop._results.batch = None  # The next batch can then take this one's memory.


def _loss_with_gradients(trainer: Any, bank: ProbeBank, batch: Batch, index: int) -> Tensor:
    with trainer.precision_plugin.train_step_context():
        if is_lone_projection(bank, batch):
            return projection_step(bank, batch)
        loss = bank.training_step(batch, index)
    trainer.optimizers[0].zero_grad()
    loss.backward()
    return loss
