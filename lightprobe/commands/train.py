"""`lightprobe train`: plan an experiment, run it, and show its results."""

import sys

from rich.console import Console

from lightprobe.config.cells import Experiment
from lightprobe.running.plan import Plan, count_workers, make_plan
from lightprobe.running.study import describe_failures, run_extractions, run_plan
from lightprobe.store.study import Study
from lightprobe.views.terminal import plain_console, show_results, show_study
from lightprobe_core.escapes import spelt_out


def train(experiment: Experiment, dry_run: bool, extract_only: bool) -> int:
    """Returns the exit status, which is 1 if a cell failed."""
    console, plan = plain_console(), make_plan(experiment)
    if plan.is_study or dry_run:
        console.print(str(plan), soft_wrap=True)
    if dry_run:
        _show_jobs(plan, console)
    if extract_only:
        run_extractions(plan)
    if dry_run or extract_only:
        return 0
    done = run_plan(plan)
    if done.results and plan.is_study:
        show_study(Study(done.output, done.folders), console)
    elif done.results:
        show_results(done.results[0], console)
    config = plan.cells[0].config
    is_complete = len(done.results) == len(plan.cells) or not config.shard
    if done.results and is_complete and (plan.is_study or config.steer.prompts):
        from lightprobe.views.report.build import write_report  # Matplotlib loads slowly.

        console.print(f"The report is {write_report(done.output)}", soft_wrap=True)
    console.print(f"Results are in {done.output}", soft_wrap=True)
    for line in describe_failures(done.failures):
        print(spelt_out(line), file=sys.stderr)
    return 1 if done.failures else 0


def _show_jobs(plan: Plan, console: Console) -> None:
    for extraction in plan.extractions:
        init = dict(extraction.recipe.options).get("init", "pretrained")
        parts = extraction.part_count(count_workers(extraction.config))
        shared = f", on up to {parts} GPUs" if parts > 1 else ""
        console.print(
            f"Extract {extraction.config.backbone.name} ({init}), layers "
            f"{sorted(extraction.layers)}, about {extraction.tokens:,} tokens{shared}",
            soft_wrap=True,
        )
    for number, job in enumerate(plan.jobs, start=1):
        console.out(f"Bank {number}", *(cell.folder for cell in job.cells), sep="\n  ")
