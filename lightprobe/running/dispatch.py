"""Handing a plan to Dask, which schedules it and runs a dead worker's job again."""

import ctypes
import os
import platform
import threading
from collections.abc import Callable, Iterator
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lightprobe.config.plugins import load_plugins
from lightprobe.running.following import Follower, study_progress
from lightprobe.running.job import Job
from lightprobe.running.plan import Plan
from lightprobe.running.workers import EXTRACTOR, extractors, open_cluster
from lightprobe_core.environment import variables_set
from lightprobe_core.progress import console

FORWARDED = ("LIGHTPROBE_DATA", "LIGHTPROBE_CACHE", "WANDB_MODE", "WANDB_PROJECT")
# The working folder, the environment, torch's threads and its generators belong to the process.
_ONE_JOB = threading.Lock()
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


@dataclass(frozen=True)
class Setting:
    """What a worker must know to read the config's paths as the caller does."""

    folder: Path
    environment: dict[str, str]
    threads: int | None
    plugins: list[str]

    def call(self, work: Callable[..., Any], arguments: tuple[Any, ...], *after: Any) -> Any:
        """`after` holds the results of other jobs, which is how Dask learns to wait for them."""
        with _ONE_JOB, chdir(self.folder), variables_set(self.environment):
            load_plugins(self.plugins)
            console.quiet = True
            _reuse_freed_memory()
            if self.threads:
                torch.set_num_threads(self.threads)
            return work(*arguments)


def _reuse_freed_memory() -> None:
    """Dask has its workers hand freed memory back at once, so that every batch faults in new pages.

    These are the thresholds that glibc would rise to by itself. Dask's own setting would not reach
    workers that were started elsewhere.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 2**25)
        mallopt(M_TRIM_THRESHOLD, 2**26)


def on_cluster(plan: Plan) -> Iterator[tuple[Job, dict[str, str]]]:
    config = plan.cells[0].config
    pin = not any(cell.config.backbone.device_map for cell in plan.cells)
    with open_cluster(config, len(plan.jobs), pin, study_progress(plan.jobs)) as cluster:
        client, gpus, threads, _ = cluster
        environment = {name: os.environ[name] for name in FORWARDED if name in os.environ}
        setting = Setting(Path.cwd(), environment, threads, config.plugins)
        on_gpu = {"resources": {EXTRACTOR: 1}} if extractors(client) else {}

        def submit(work: Any, arguments: tuple[Any, ...], after: Any = (), **options: Any) -> Any:
            # In a closure, so that Dask does not search the configs for futures.
            def job(*results: Any) -> Any:
                return setting.call(work, arguments, *results)

            return client.submit(job, *after, pure=False, **options)

        extracted = []
        for extraction in plan.extractions:
            count = extraction.part_count(gpus)
            parts = [submit(extraction.run, (n, count), priority=1, **on_gpu) for n in range(count)]
            extracted.append(submit(extraction.join, (count,), parts) if count > 1 else parts[0])

        def submit_job(job: Job) -> Any:
            needs = [extracted[need] for need in job.needs]
            return submit(job.run, (), needs, **(on_gpu if job.loads_model else {}))

        yield from Follower(cluster, submit_job, extracted, bool(on_gpu)).follow(plan.jobs)
