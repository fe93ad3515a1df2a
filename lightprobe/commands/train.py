"""Train and score the probes that a config describes."""

import argparse
import sys
from typing import TYPE_CHECKING

from lightprobe.commands import add_config_arguments

if TYPE_CHECKING:
    from rich.console import Console

    from lightprobe.running.plan import Plan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--dry-run", action="store_true", help="show the plan, and run nothing")
    instead.add_argument(
        "--extract-only", action="store_true", help="fill the vector cache, and train nothing"
    )


def run(args: argparse.Namespace) -> int:
    from lightprobe.config.cells import load_experiment

    experiment = load_experiment(args.config, args.overrides)

    from lightprobe.running.plan import make_plan
    from lightprobe.running.study import run_plan
    from lightprobe.views.terminal import plain_console, show_results

    console, plan = plain_console(), make_plan(experiment)
    if plan.is_study or args.dry_run:
        console.print(str(plan), soft_wrap=True)
    if args.dry_run:
        _show_jobs(plan, console)
    if args.extract_only:
        for extraction in plan.extractions:
            extraction.run()
    if args.dry_run or args.extract_only:
        return 0
    done = run_plan(plan)
    if done.results and plan.is_study:
        from lightprobe.views.terminal import show_study

        show_study(done.results, {cell.id: cell.folder for cell in plan.cells}, console)
        if len(done.results) == len(plan.cells) or not plan.cells[0].config.shard:
            from lightprobe.views.report.build import write_report

            console.print(f"The report is {write_report(done.output)}", soft_wrap=True)
    elif done.results:
        show_results(done.results[0], console)
    console.print(f"Results are in {done.output}", soft_wrap=True)
    for folder, message in done.failures.items():
        print(f"Failed: {folder}: {message}", file=sys.stderr)
    return 1 if done.failures else 0


def _show_jobs(plan: "Plan", console: "Console") -> None:
    for extraction in plan.extractions:
        init = dict(extraction.recipe.options).get("init", "pretrained")
        console.print(
            f"Extract {extraction.config.backbone.name} ({init}), layers "
            f"{sorted(extraction.layers)}, {extraction.words:,} words",
            soft_wrap=True,
        )
    for number, job in enumerate(plan.jobs, start=1):
        console.out(f"Bank {number}", *(cell.folder for cell in job.cells), sep="\n  ")
