"""Running a study inside someone else's training, which must not feel it."""

import logging
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch
from lightning.pytorch.utilities.seed import isolate_rng

from backbones.lightning_setup import LIGHTNING_LOGGERS
from lightprobe.core.environment import variables_set
from lightprobe.core.progress import console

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
