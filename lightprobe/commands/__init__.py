"""One module per subcommand, each with `add_arguments` and `run`."""

import argparse


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    """`--config`, and every argument that the command does not know as an override."""
    parser.add_argument(
        "--config", required=True, metavar="FILE", help="a YAML file, or a shipped config's name"
    )
    parser.set_defaults(overrides=[])
    parser.epilog = (
        "Any further key=value or --key=value overrides the file, such as backbone.layer=3. "
        "docs/config.md lists the keys."
    )
