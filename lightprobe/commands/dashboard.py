"""Add lightprobe's dashboard to a W&B project. This needs a W&B login."""

import argparse

from lightprobe_core.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--entity", required=True, help="your W&B user or team")
    parser.add_argument("--project", default="lightprobe", help="default: lightprobe")


def run(args: argparse.Namespace) -> None:
    from lightprobe.views.wandb.runs import is_logged_in
    from lightprobe.views.wandb.study import build_dashboard

    if not is_logged_in():
        raise UserError("The dashboard lives on W&B's server. Run `wandb login` first.")
    print(build_dashboard(args.entity, args.project).save().url)
