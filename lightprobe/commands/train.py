"""Train and score the probes that a config describes."""

import argparse
import sys
from typing import Any

from lightprobe.commands import add_config_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--dry-run", action="store_true", help="show the plan, and run nothing")


def run(args: argparse.Namespace) -> int:
    from lightprobe.config.cells import load_experiment

    experiment = load_experiment(args.config, args.overrides)

    from lightprobe.results.terminal import plain_console, show_results
    from lightprobe.running.plan import make_plan
    from lightprobe.running.study import run_plan

    console, plan = plain_console(), make_plan(experiment)
    if plan.is_study or args.dry_run:
        _show_plan(plan, console, in_full=args.dry_run)
    if args.dry_run:
        return 0
    done = run_plan(plan)
    if done.results and plan.is_study:
        from lightprobe.results.frames import show_study

        show_study(done.results, console)
    elif done.results:
        show_results(done.results[0], console)
    console.print(f"Results are in {done.output}", soft_wrap=True)
    for folder, message in done.failures.items():
        print(f"Failed: {folder}: {message}", file=sys.stderr)
    return 1 if done.failures else 0


def _show_plan(plan: Any, console: Any, in_full: bool) -> None:
    to_run = sum(len(job.cells) for job in plan.jobs)
    disk = sum(extraction.missing_bytes for extraction in plan.extractions)
    console.print(
        f"Cells: {len(plan.cells):,}, of which {plan.finished:,} finished and {to_run:,} to run "
        f"here. Banks: {len(plan.jobs):,}. Extractions: {len(plan.extractions):,}, which need "
        f"{disk / 1e9:,.2f} GB of disk.",
        soft_wrap=True,
    )
    if not in_full:
        return
    for extraction in plan.extractions:
        backbone = extraction.config.backbone
        console.print(
            f"Extract {backbone.name} ({extraction.twin or backbone.init}), layers "
            f"{sorted(extraction.layers)}, {extraction.words:,} words",
            soft_wrap=True,
        )
    for number, job in enumerate(plan.jobs, start=1):
        console.out(f"Bank {number}", *(cell.folder for cell in job.cells), sep="\n  ")
