"""The `lightprobe` command. Nothing slow is imported until a command's arguments have passed."""

import argparse
import importlib
import signal
import sys
import threading
from collections.abc import Sequence
from typing import NoReturn

from lightprobe_core.errors import UserError

COMMANDS = "check train report compare predict extract cache dashboard pretrain convert"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lightprobe", description="Probe frozen language models.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMANDS.split():
        module = importlib.import_module(f"lightprobe.commands.{name}")
        own = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(own)
        own.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, 1 if cells of a study failed, or 2 for a mistake that the user can put right."""
    parser = build_parser()
    args, rest = parser.parse_known_args(argv)
    if hasattr(args, "overrides"):
        args.overrides = rest
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    in_main_thread = threading.current_thread() is threading.main_thread()
    earlier = signal.signal(signal.SIGTERM, _terminate) if in_main_thread else None
    try:
        return args.run(args) or 0
    except (UserError, OSError) as error:
        for mistake in error.args if isinstance(error, UserError) else [error]:
            print(f"lightprobe: error: {mistake}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    finally:
        if earlier is not None:
            signal.signal(signal.SIGTERM, earlier)


def _terminate(number: int, frame: object) -> NoReturn:
    # An exception, so that W&B runs close and partial files go.
    raise SystemExit(128 + number)
