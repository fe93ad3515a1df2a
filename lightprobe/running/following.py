"""Waiting for a cluster's jobs, but never in silence, and never for workers that cannot come."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

from distributed import Future, KilledWorker

from lightprobe.running.job import Job
from lightprobe.running.workers import EXTRACTOR, Cluster, extractors
from lightprobe_core.errors import UserError
from lightprobe_core.progress import console

WAKE_SECONDS = 0.5
LOOK_SECONDS = 10


def study_progress(jobs: Iterable[Job], extracted: int = 0) -> object:
    """A value that changes whenever work is finished, given the jobs that have not ended."""
    return extracted, [job.last_kept for job in jobs]


@dataclass
class Follower:
    cluster: Cluster
    submit: Callable[[Job], Future]
    extractions: Sequence[Future]
    needs_extractor: bool
    _waiting: dict[Future, tuple[Job, int]] = field(default_factory=dict)
    """Each job, with its `last_kept` at the time when it was sent."""
    _ended: SimpleQueue[Future] = field(default_factory=SimpleQueue)
    _extracted: set[Future] = field(default_factory=set)
    _looked: float = field(default_factory=time.monotonic)
    _lacking: str = ""

    def follow(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, dict[str, str]]]:
        """Each job as it ends, with its errors by cell."""
        for job in jobs:
            self._send(job)
        while self._waiting:
            try:
                future = self._ended.get(timeout=WAKE_SECONDS)
            except Empty:
                self._look_at_workers()
                continue
            job, last_kept = self._waiting.pop(future)
            try:
                errors = future.result()
            except KilledWorker:
                # Dask gives up after a few deaths, but a long bank may outlive many workers.
                if job.last_kept > last_kept:
                    self._send(job)
                    continue
                why = f" {self.cluster.slurm.last_word}" if self.cluster.slurm else ""
                errors = job.record_failure(
                    UserError(f"Each worker that took this cell died before a fit ended.{why}")
                )
            except Exception as error:
                errors = job.record_failure(error)
            future.release()  # Or Dask would run it again when its worker goes.
            yield job, errors

    def _send(self, job: Job) -> None:
        last_kept = job.last_kept
        self._waiting[future := self.submit(job)] = job, last_kept
        future.add_done_callback(self._ended.put)

    def _look_at_workers(self) -> None:
        client, _, _, slurm = self.cluster
        self._extracted.update(future for future in self.extractions if future.done())
        if slurm and slurm.is_due:
            jobs = [job for job, _ in self._waiting.values()]
            tasks = len(jobs) + len(self.extractions) - len(self._extracted)
            slurm.tend(study_progress(jobs, len(self._extracted)), tasks, len(client.nthreads()))
        elif not slurm and time.monotonic() - self._looked > LOOK_SECONDS:
            lacking = "" if client.nthreads() else "a worker"
            if not lacking and self.needs_extractor and not extractors(client):
                lacking = f"a worker with the resource {EXTRACTOR}"
            if lacking and lacking != self._lacking:
                console.print(f"Waiting for {lacking} to join {client.scheduler.address}.")
            self._looked, self._lacking = time.monotonic(), lacking
