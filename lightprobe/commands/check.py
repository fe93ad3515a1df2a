"""Show how a config's data will be read, and name every problem. Nothing is trained."""

import argparse

from lightprobe.commands import add_config_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--show", type=int, default=3, metavar="N", help="sentences (default: 3)")


def run(args: argparse.Namespace) -> None:
    from lightprobe.config.cells import load_experiment

    experiment = load_experiment(args.config, args.overrides)

    from lightprobe.commands.checking import check_experiment
    from lightprobe.views.terminal import plain_console

    check_experiment(experiment, plain_console(), max(args.show, 0))
