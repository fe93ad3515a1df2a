"""Running a plan to its end, here or on a cluster, be it a study or a single run."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from datamodules.vectors.cache_entries import check_room
from lightprobe.running.job import Job
from lightprobe.running.plan import Plan, runs_here
from lightprobe.running.replies import write_replies
from lightprobe.store.current import write_plan
from lightprobe.store.files import is_finished, load_results, set_aside, write_failure
from lightprobe.store.result import Result
from lightprobe.views.wandb.runs import check_sweep, publish_stored
from lightprobe_core.errors import UserError
from lightprobe_core.progress import console

Ended = Iterator[tuple[Job, dict[str, str]]]
"""Each job as it ends, with its errors by cell."""


@dataclass(frozen=True)
class Run:
    output: Path
    """The folder that holds the results."""
    results: list[Result]
    """The `results.json` of each cell that has finished, in the order of the grid."""
    folders: list[Path]
    """The folder of each of `results`."""
    failures: dict[Path, str]
    """The error of each cell that failed, by its folder."""


def describe_failures(failures: dict[Path, str]) -> list[str]:
    """A line for each cause, since one may fail every cell."""
    by_error: dict[str, list[Path]] = {}
    for folder, error in failures.items():
        by_error.setdefault(error, []).append(folder)
    return [
        f"Failed: {first}{f' and {len(others):,} more' if others else ''}: {error}"
        for error, (first, *others) in by_error.items()
    ]


def run_plan(plan: Plan) -> Run:
    config = plan.cells[0].config
    check_sweep(plan.is_study, config)
    check_room(plan.disk_bytes)
    failures: dict[Path, str] = {}
    if plan.is_study:
        write_plan(plan.output, plan.cells)
    elif plan.renewal:
        console.print(plan.renewal, soft_wrap=True)
    for cell in plan.cells:  # The others do so as they start.
        if cell.replaces and is_finished(cell):
            set_aside(cell)
    if plan.jobs:
        if runs_here(config):
            ended = _run_here(plan)
        else:
            from lightprobe.running.cluster import run_on_cluster  # Dask is slow to import.

            ended = run_on_cluster(plan)
        failures = _collect(plan, ended)
    elif not plan.is_study and plan.finished:
        console.print(f"This run has finished before. To repeat it, delete {plan.output}.")
        publish_stored(plan.cells[0])
    if failures and not plan.is_study:
        raise UserError(*failures.values())
    folders = [cell.folder for cell in plan.cells if is_finished(cell)]
    write_replies(plan, folders)
    results = [*map(load_results, folders)]
    if plan.is_study and results:
        from lightprobe.store.study import write_tables  # So is pandas.
        from lightprobe.views.wandb.study import publish_study

        left_out = write_tables(plan.output)
        for remark in left_out:
            console.print(remark, style="yellow", soft_wrap=True)
        if (plan.jobs or left_out) and (len(results) == len(plan.cells) or not config.shard):
            publish_study(config, plan.output)
    return Run(plan.output, results, folders, failures)


def run_extractions(plan: Plan) -> None:
    """Only fill the cache, on this host, and on all its workers if it has several."""
    config = plan.cells[0].config
    check_room(plan.disk_bytes)
    if plan.extractions and not (
        runs_here(config) or config.cluster.address or config.cluster.slurm
    ):
        from lightprobe.running.cluster import extract_on_cluster

        extract_on_cluster(plan)
    else:
        for extraction in plan.extractions:
            extraction.run()


def _run_here(plan: Plan) -> Ended:
    """Each extraction runs before the first job that needs it. If it fails, so do all those."""
    extracted: dict[int, Exception | None] = {}
    for job in plan.jobs:
        try:
            for need in job.needs:
                if need not in extracted:
                    extracted[need] = _error_of(plan.extractions[need].run)
                if error := extracted[need]:
                    raise error
            errors = job.run()
        except Exception as error:
            if not plan.is_study:
                raise
            errors = job.record_failure(error)
        yield job, errors


def _error_of(work: Callable[[], None]) -> Exception | None:
    try:
        work()
    except Exception as error:
        return error
    return None


def _collect(plan: Plan, ended: Ended) -> dict[Path, str]:
    """Wait for the jobs while showing a study's progress. Returns the errors by folder."""
    failures = {}
    started, total, done = time.monotonic(), sum(len(job.cells) for job in plan.jobs), 0
    for job, errors in ended:
        for cell in job.cells:
            if cell.id in errors:
                failures[cell.folder] = errors[cell.id]
                if plan.is_study:
                    write_failure(cell, errors[cell.id], replace=False)
        done += len(job.cells)
        if plan.is_study:
            left = timedelta(seconds=round((time.monotonic() - started) * (total - done) / done))
            failed = f", {len(failures):,} failed" if failures else ""
            outlook = f", about {left} left" if done < total else ""
            console.print(f"{done:,} of {total:,} cells{failed}{outlook}")
    return failures
