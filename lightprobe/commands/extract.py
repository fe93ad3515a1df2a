"""Export a layer's vectors, one safetensors file per split, as the backbone gave them."""

import argparse
from pathlib import Path

from lightprobe.commands import add_config_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")


def run(args: argparse.Namespace) -> None:
    from lightprobe.config.cells import load_config

    config = load_config(args.config, args.overrides)

    from lightprobe.commands.export import export_vectors

    for path, shape in export_vectors(config, args.out).items():
        print(f"{path}: {shape[0]:,} vectors of width {shape[1]}")
