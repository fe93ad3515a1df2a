"""Running a plan on Dask, which schedules it and runs a dead worker's job again.

The cluster is one of three: local workers, jobs in SLURM's queue, or a scheduler of the user's.
"""

import asyncio
import ctypes
import logging
import os
import platform
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import chdir, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import torch
from dask.system import CPU_COUNT
from distributed import Client, Future, KilledWorker, Nanny, Scheduler, SpecCluster

from lightprobe.config.plugins import load_plugins
from lightprobe.config.schema import Config
from lightprobe.running.job import Job
from lightprobe.running.plan import Extraction, Plan
from lightprobe.running.slurm import SlurmJobs, slurm_cluster
from lightprobe.views.wandb.runs import close_open_runs
from lightprobe_core.errors import UserError
from lightprobe_core.process import variables_set
from lightprobe_core.progress import console

EXTRACTOR = "extractor"
"""A Dask resource that one worker on each GPU has, so that a GPU holds one model at a time."""
VISIBLE = "CUDA_VISIBLE_DEVICES"
FORWARDED = ("LIGHTPROBE_DATA", "LIGHTPROBE_CACHE", "WANDB_MODE", "WANDB_PROJECT")
LOOPBACK = "127.0.0.1"
AUTO_SLURM_JOBS = 16
CONNECT_SECONDS = 30
CLOSE_SECONDS = 20
WAKE_SECONDS = 0.5
LOOK_SECONDS = 10
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
# The working folder, the environment, torch's threads and its generators belong to the process.
_ONE_JOB = threading.Lock()
_ONE_SPAWN = threading.Lock()


def run_on_cluster(plan: Plan) -> Iterator[tuple[Job, dict[str, str]]]:
    """Each job as it ends, with its errors by cell."""
    with _dispatcher_for(plan) as dispatcher:
        yield from dispatcher.run(plan)


def extract_on_cluster(plan: Plan) -> None:
    with _dispatcher_for(plan) as dispatcher:
        for future in [*map(dispatcher.submit_extraction, plan.extractions)]:
            future.result()


@contextmanager
def _dispatcher_for(plan: Plan) -> Iterator["_Dispatcher"]:
    config = plan.cells[0].config
    pin = not any(cell.config.backbone.device_map for cell in plan.cells)
    environment = {name: os.environ[name] for name in FORWARDED if name in os.environ}
    with _open_cluster(config, len(plan.jobs), pin, _work_done(plan.jobs)) as cluster:
        context = WorkerContext(Path.cwd(), environment, cluster.threads, config.plugins)
        yield _Dispatcher(cluster, context)


class Cluster(NamedTuple):
    client: Client
    gpus: int
    """How many parts a large extraction may be cut into."""
    threads: int | None
    """For each job, where this process knows the workers' cores."""
    slurm: SlurmJobs | None = None


@dataclass(frozen=True)
class WorkerContext:
    """What a worker must know to read the config's paths as the caller does."""

    folder: Path
    environment: dict[str, str]
    threads: int | None
    plugins: list[str]

    def call(self, work: Callable[[], Any]) -> Any:
        with _ONE_JOB, chdir(self.folder), variables_set(self.environment):
            load_plugins(self.plugins)
            console.quiet = True
            _reuse_freed_memory()
            if self.threads:
                torch.set_num_threads(self.threads)
            return work()


def _reuse_freed_memory() -> None:
    """Dask has its workers hand freed memory back at once, so that every batch faults in new pages.

    These are the thresholds that glibc would rise to by itself. Dask's own setting would not reach
    workers that were started elsewhere.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 2**25)
        mallopt(M_TRIM_THRESHOLD, 2**26)


class _Dispatcher:
    """Submits a plan and waits for it: never in silence, and never for workers that cannot come."""

    def __init__(self, cluster: Cluster, context: WorkerContext) -> None:
        self.cluster, self.context = cluster, context
        self.has_extractors = bool(extractors(cluster.client))
        self.extractions: list[Future] = []
        self.extracted: set[Future] = set()
        self.waiting: dict[Future, tuple[Job, int]] = {}
        """Each job, with its `last_saved` at the time when it was submitted."""
        self.ended: SimpleQueue[Future] = SimpleQueue()
        self.last_look = time.monotonic()
        self.lacking = ""

    def run(self, plan: Plan) -> Iterator[tuple[Job, dict[str, str]]]:
        self.extractions = [self.submit_extraction(extraction) for extraction in plan.extractions]
        for job in plan.jobs:
            self._submit_job(job)
        while self.waiting:
            try:
                future = self.ended.get(timeout=WAKE_SECONDS)
            except Empty:
                self._look_at_workers()
                continue
            job, last_saved = self.waiting.pop(future)
            try:
                errors = future.result()
            except KilledWorker:
                # Dask gives up after a few deaths, but a long job may outlive many workers.
                if job.last_saved > last_saved:
                    self._submit_job(job)
                    continue
                why = f" {self.cluster.slurm.last_message}" if self.cluster.slurm else ""
                errors = job.record_failure(
                    UserError(f"Each worker that took this cell died before a fit ended.{why}")
                )
            except Exception as error:
                errors = job.record_failure(error)
            future.release()  # Or Dask would run it again when its worker goes.
            yield job, errors

    def submit_extraction(self, extraction: Extraction) -> Future:
        """The future is done when all the parts are."""
        count = extraction.part_count(self.cluster.gpus)
        parts = [
            self._submit(partial(extraction.run, part, count), loads_model=True, priority=1)
            for part in range(count)
        ]
        return self._submit(lambda: None, parts) if count > 1 else parts[0]

    def _submit_job(self, job: Job) -> None:
        last_saved, needs = job.last_saved, [self.extractions[need] for need in job.needs]
        future = self._submit(job.run, needs, loads_model=job.loads_model)
        self.waiting[future] = job, last_saved
        future.add_done_callback(self.ended.put)

    def _submit(
        self,
        work: Callable[[], Any],
        after: Sequence[Future] = (),
        *,
        loads_model: bool = False,
        priority: int = 0,
    ) -> Future:
        context = self.context
        resources = {EXTRACTOR: 1} if loads_model and self.has_extractors else None

        # In a closure, so that Dask does not search the configs for futures. It takes the results
        # of `after`, which is how Dask learns to wait for them.
        def job(*results: object) -> Any:
            return context.call(work)

        client = self.cluster.client
        return client.submit(job, *after, pure=False, priority=priority, resources=resources)

    def _look_at_workers(self) -> None:
        client, slurm = self.cluster.client, self.cluster.slurm
        self.extracted.update(future for future in self.extractions if future.done())
        if slurm and slurm.is_due:
            jobs = [job for job, _ in self.waiting.values()]
            tasks = len(jobs) + len(self.extractions) - len(self.extracted)
            slurm.poll(_work_done(jobs, len(self.extracted)), tasks, len(client.nthreads()))
        elif not slurm and time.monotonic() - self.last_look > LOOK_SECONDS:
            lacking = "" if client.nthreads() else "a worker"
            if not lacking and self.has_extractors and not extractors(client):
                lacking = f"a worker with the resource {EXTRACTOR}"
            if lacking and lacking != self.lacking:
                console.print(f"Waiting for {lacking} to join {client.scheduler.address}.")
            self.last_look, self.lacking = time.monotonic(), lacking


def _work_done(jobs: Iterable[Job], extracted: int = 0) -> object:
    """A value that changes whenever work is finished, given the jobs that have not ended."""
    return extracted, [job.last_saved for job in jobs]


def extractors(client: Client) -> list[str]:
    workers = client.scheduler_info(n_workers=-1)["workers"]
    return [address for address, info in workers.items() if EXTRACTOR in info["resources"]]


@contextmanager
def _open_cluster(config: Config, jobs: int, pin: bool, progress: object) -> Iterator[Cluster]:
    if address := config.cluster.address:
        try:
            client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise UserError(f"cluster.address: no scheduler at {address} ({error}).") from None
        with client:
            yield Cluster(client, len(extractors(client)), None)
    elif options := config.cluster.slurm:
        count = min(jobs, AUTO_SLURM_JOBS) if config.workers == "auto" else config.workers
        has_gpu = "gpu" in str(options.get("job_extra_directives", ""))
        with (
            slurm_cluster(options) as cluster,
            closing(SlurmJobs(cluster)) as slurm,
            _client_of(cluster) as client,
        ):
            slurm.start(count, progress)
            yield Cluster(client, count if has_gpu else 0, options.get("cores"), slurm)
    else:
        gpus = visible_gpus() if config.trainer.accelerator != "cpu" else []
        count = max(len(gpus), 1) if config.workers == "auto" else config.workers
        threads = max(min(CPU_COUNT // count, torch.get_num_threads()), 1)
        with (
            _local_cluster(worker_options(count, gpus, pin)) as cluster,
            _client_of(cluster) as client,
        ):
            yield Cluster(client, len(extractors(client)), threads)


@contextmanager
def _client_of(cluster: SpecCluster) -> Iterator[Client]:
    """For workers that end with the study, and so may be stopped in the middle of a job."""
    with Client(cluster, set_as_default=False) as client:
        try:
            yield client
        except BaseException:
            with suppress(Exception):
                run = partial(client.run, close_open_runs, on_error="ignore")
                client.sync(run, callback_timeout=CLOSE_SECONDS)
            raise


def visible_gpus() -> list[str]:
    """The names that `CUDA_VISIBLE_DEVICES` takes for the GPUs that this process may use."""
    listed = [name.strip() for name in os.environ.get(VISIBLE, "").split(",")]
    count = torch.cuda.device_count()
    return listed[:count] if any(listed) else [str(index) for index in range(count)]


def worker_options(workers: int, gpus: Sequence[str], pin: bool = True) -> list[dict[str, Any]]:
    """Each local worker's GPU and resources. Workers go round the GPUs in turn."""
    if not gpus:
        return [{} for _ in range(workers)]
    # A model with a device map needs every GPU at once, so nothing is pinned and one worker loads.
    return [
        {
            "env": {VISIBLE: gpus[index % len(gpus)]} if pin else {},
            "resources": {EXTRACTOR: 1} if index < (len(gpus) if pin else 1) else {},
        }
        for index in range(workers)
    ]


def _local_cluster(options: Sequence[dict[str, Any]]) -> SpecCluster:
    # Mapped vectors count as a worker's memory, so Dask's limit would stop healthy workers.
    shared = {"host": LOOPBACK, "nthreads": 1, "memory_limit": 0, "silence_logs": logging.ERROR}
    scheduler = {
        "host": LOOPBACK,
        "port": 0,
        "dashboard": False,
        "dashboard_address": f"{LOOPBACK}:0",
    }
    workers = [{"cls": PinnedNanny, "options": shared | worker} for worker in options]
    return SpecCluster(
        dict(enumerate(workers)),
        {"cls": Scheduler, "options": scheduler},
        silence_logs=logging.ERROR,
    )


class PinnedNanny(Nanny):
    """Dask sets `env` only after a new worker has imported the user's script, which may start CUDA.

    So this process holds the worker's value for the moment in which the worker inherits it.
    """

    async def instantiate(self) -> Any:
        if VISIBLE not in self.env:
            return await super().instantiate()
        while not _ONE_SPAWN.acquire(blocking=False):
            await asyncio.sleep(0.01)
        try:
            with variables_set({VISIBLE: self.env[VISIBLE]}):
                earlier, starting = self.pid, asyncio.ensure_future(super().instantiate())
                while not starting.done() and self.pid in (None, earlier):
                    await asyncio.sleep(0.01)
        finally:
            _ONE_SPAWN.release()
        return await starting
