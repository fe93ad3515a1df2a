"""Starting or joining a Dask cluster, and sharing this host's GPUs and cores among workers."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from dask.system import CPU_COUNT
from distributed import Client, Scheduler, SpecCluster

from lightprobe.config.schema import Config
from lightprobe.running.pinning import VISIBLE, PinnedNanny
from lightprobe.running.slurm import SlurmJobs, slurm_cluster
from lightprobe.views.wandb.runs import close_open_runs
from lightprobe_core.errors import UserError

EXTRACTOR = "extractor"
"""A Dask resource that one worker on each GPU has, so that a GPU holds one model at a time."""
LOOPBACK = "127.0.0.1"
CONNECT_SECONDS = 30
CLOSE_SECONDS = 20
AUTO_SLURM_JOBS = 16


class Cluster(NamedTuple):
    client: Client
    gpus: int
    """How many parts a large extraction may be cut into."""
    threads: int | None
    """For each job, where this process knows the workers' cores."""
    slurm: SlurmJobs | None = None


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


@contextmanager
def open_cluster(config: Config, jobs: int, pin: bool, progress: object) -> Iterator[Cluster]:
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
        with _local(worker_options(count, gpus, pin)) as cluster, _client_of(cluster) as client:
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


def extractors(client: Client) -> list[str]:
    workers = client.scheduler_info(n_workers=-1)["workers"]
    return [address for address, info in workers.items() if EXTRACTOR in info["resources"]]


def _local(options: Sequence[dict[str, Any]]) -> SpecCluster:
    # Mapped vectors count as a worker's memory, so Dask's limit would stop healthy workers.
    shared = {"host": LOOPBACK, "nthreads": 1, "memory_limit": 0, "silence_logs": logging.ERROR}
    scheduler = {
        "host": LOOPBACK,
        "port": 0,
        "dashboard": False,
        "dashboard_address": f"{LOOPBACK}:0",
    }
    return SpecCluster(
        {index: {"cls": PinnedNanny, "options": shared | own} for index, own in enumerate(options)},
        {"cls": Scheduler, "options": scheduler},
        silence_logs=logging.ERROR,
    )
