"""Workers in SLURM jobs: submitting them, replacing those that end, and saying why they did.

dask-jobqueue writes the job script. Its own `scale` would submit once and never look back.
"""

import os
import re
import shlex
import subprocess
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from lightprobe_core.errors import UserError
from lightprobe_core.progress import console

POLL_SECONDS = 10
COMMAND_SECONDS = 120
MAX_BLIND_SECONDS = 120
"""How long to wait with no worker while `squeue` fails."""
MAX_FRUITLESS_JOBS = 2
"""A line of jobs ends after so many in a row during which no work was finished."""
ENDED = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"}
ENDED |= {"OUT_OF_MEMORY", "PREEMPTED", "REVOKED", "TIMEOUT"}
# SLURM accepts a job that asks for more than it may ever have, and leaves it pending.
NEVER_STARTS = re.compile(
    r"Partition(Time|Node)Limit|PartitionConfig|BadConstraints|DependencyNeverSatisfied"
    r"|Invalid(Account|QOS)|(Account|QOS)NotAllowed|(Assoc|QOS)Max\w*PerJob\w*"
)


def slurm_cluster(options: dict[str, Any]) -> Any:
    """A cluster whose jobs each hold one worker, which runs one bank at a time on all its cores."""
    try:
        from dask_jobqueue import SLURMCluster
    except ImportError:
        raise UserError("cluster.slurm needs dask-jobqueue: pip install dask-jobqueue") from None
    extra = ["--nthreads 1", "--memory-limit 0", *options.get("worker_extra_args", [])]
    arguments = {"processes": 1, **options, "worker_extra_args": extra, "n_workers": 0}
    try:
        return SLURMCluster(**arguments)
    except (ValueError, TypeError) as error:
        raise UserError(f"cluster.slurm: {error}") from None


class _Submitted(NamedTuple):
    progress: object
    """The study's, at the time."""
    fruitless: int
    """How many jobs in a row it follows that got nothing done."""


@dataclass
class SlurmJobs:
    cluster: Any
    live: dict[str, _Submitted] = field(default_factory=dict)
    """By SLURM's id."""
    last_message: str = ""
    """Why the last job ended or was refused."""
    _polled: float = 0
    _seen: float = 0
    _said: str = ""

    def start(self, count: int, progress: object) -> None:
        self._polled = self._seen = time.monotonic()
        for _ in range(count):
            if not self._submit(_Submitted(progress, 0)):
                break
        if not self.live:
            raise UserError(f"cluster.slurm: {self.last_message}")
        if len(self.live) < count:
            console.print(
                f"{self.last_message}\nThe study goes on with {len(self.live)} of {count} jobs."
            )

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._polled >= POLL_SECONDS

    def poll(self, progress: object, tasks: int, workers: int) -> None:
        """Replace the jobs that have ended, as far as `tasks` need them, or end the study.

        `progress` must change whenever work is finished.
        """
        self._polled = time.monotonic()
        try:
            states = _states()
        except UserError as error:
            self._say(f"SLURM's queue cannot be read: {error}")
            self._seen = self._polled if workers else self._seen
            if self._polled - self._seen > MAX_BLIND_SECONDS:
                raise UserError(f"cluster.slurm: there is no worker. {self._said}") from None
            return
        self._seen = self._polled
        ended = [
            job_id for job_id in self.live if job_id not in states or states[job_id][0] in ENDED
        ]
        for job_id, was in {job_id: self.live.pop(job_id) for job_id in ended}.items():
            state = f" as {states[job_id][0]}" if job_id in states else ""
            self.last_message = (
                f"SLURM's job {job_id} ended{state}. {self._last_lines(job_id)}".strip()
            )
            console.print(self.last_message, soft_wrap=True)
            fruitless = was.fruitless + 1 if progress == was.progress else 0
            if fruitless < MAX_FRUITLESS_JOBS and len(self.live) < tasks:
                new = self._submit(_Submitted(progress, fruitless))
                console.print(f"Job {new} takes its place." if new else self.last_message)
        if not self.live:
            raise UserError(
                "cluster.slurm: no job is left, and the study has not finished. "
                f"{self.last_message}"
            )
        if not workers and not ended:
            self._explain_wait([states[job_id] for job_id in self.live])

    def close(self) -> None:
        if self.live:
            try:
                _call(self.cluster.job_cls.cancel_command, *self.live)
            except UserError as error:
                console.print(f"SLURM's jobs {', '.join(self.live)} may still be there: {error}")

    def _submit(self, submitted: _Submitted) -> str | None:
        scheduler, options = self.cluster.scheduler, self.cluster.new_spec["options"]
        address = scheduler.contact_address or scheduler.address
        job = self.cluster.job_cls(address, name=f"lightprobe-{os.urandom(4).hex()}", **options)
        try:
            with job.job_file() as script:
                said = _call(job.submit_command, script)
            if not (found := re.search(r"batch job (\d+)|^(\d+)(?:;|$)", said, re.M)):
                raise UserError(f"It gave no job's number, but: {said}")
        except UserError as error:
            self.last_message = f"SLURM refused a job. {error}"
            return None
        self.live[job_id := found[1] or found[2]] = submitted
        return job_id

    def _explain_wait(self, states: Iterable[tuple[str, str]]) -> None:
        kinds = sorted(set(states))
        listed = ", ".join(
            state if why in ("", "None") else f"{state} ({why})" for state, why in kinds
        )
        if all(state == "PENDING" and NEVER_STARTS.fullmatch(why) for state, why in kinds):
            raise UserError(f"cluster.slurm: SLURM will not start these jobs: {listed}.")
        self._say(f"No worker has joined. SLURM's jobs are {listed}.")

    def _say(self, message: str) -> None:
        if message != self._said:
            console.print(message, soft_wrap=True)
        self._said = message

    def _last_lines(self, job_id: str) -> str:
        """From a job's log: SLURM's words if it has any, and otherwise the last error."""
        folder = self.cluster.new_spec["options"].get("log_directory")
        for path in (
            Path(folder).glob(f"*-{job_id}.*err") if folder else [Path(f"slurm-{job_id}.out")]
        ):
            with suppress(OSError):
                lines = path.read_text("utf-8", "replace").splitlines()
                lines = [line for line in lines if line.strip() and " - INFO - " not in line]
                by_slurm = [
                    line for line in lines if re.search(r"slurmstepd|\*\*\* JOB|oom.kill", line)
                ]
                return f"{path} says: {' '.join(by_slurm[-2:] or lines[-1:])}" if lines else ""
        return ""


def _states() -> dict[str, tuple[str, str]]:
    """By id, the state of each of this user's jobs, and the reason for it."""
    # Not by their ids, since `squeue` fails on one that it has forgotten.
    listed = _call(
        "squeue --noheader --all --states=all --format=%F|%T|%r", f"--user={os.getuid()}"
    )
    rows = [row for line in listed.splitlines() if len(row := line.strip().split("|", 2)) == 3]
    rows.sort(key=lambda row: row[1] not in ENDED)  # An array lives while any part of it does.
    return {job_id: (state, reason) for job_id, state, reason in rows}


def _call(command: str, *arguments: str) -> str:
    words = [*shlex.split(command), *arguments]
    # These would filter the queue, and so hide jobs that are alive.
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")
    }
    try:
        done = subprocess.run(
            words, capture_output=True, errors="replace", timeout=COMMAND_SECONDS, env=environment
        )
    except FileNotFoundError:
        raise UserError(f"There is no {words[0]} on this host.") from None
    except subprocess.TimeoutExpired:
        raise UserError(f"{words[0]} gave no answer in {COMMAND_SECONDS} s.") from None
    if done.returncode:
        raise UserError((done.stderr or done.stdout).strip() or f"{words[0]} failed.")
    return done.stdout
