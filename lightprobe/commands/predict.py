"""Label new text with a saved probe. Prints one line of JSON for each text."""

import argparse
import json
import sys
import warnings
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("probe", type=Path, help="a run's folder, or its probe.safetensors")
    parser.add_argument(
        "text",
        type=Path,
        help="a file such as training read, or a text on each line. For a probe of spans, a line "
        "is text<TAB>span or text<TAB>start<TAB>end",
    )
    parser.add_argument("--text-column", nargs="+", metavar="NAME", help="default: as in training")
    parser.add_argument("--lines", action="store_true", help="read each line as one text")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--html", type=Path, metavar="FILE", help="colour each token by its score")
    form.add_argument("--conllu", action="store_true", help="print a parser's trees as CoNLL-U")
    parser.add_argument("--encoding", default="utf-8", help="of the text (default: utf-8)")
    parser.add_argument("--plugins", nargs="+", default=[], help="those that made the probe")


def run(args: argparse.Namespace) -> None:
    from datamodules.formats.table_files import located
    from lightprobe.commands.parsing import parse_file
    from lightprobe.commands.predicting import predict_file
    from lightprobe.config.plugins import load_plugins
    from lightprobe.inference.saved_probe import load_probe

    load_plugins(args.plugins)
    path = located(args.text)
    with warnings.catch_warnings(record=True) as caught:
        probe, reading = load_probe(args.probe), {"encoding": args.encoding, "by_lines": args.lines}
        if args.conllu:
            print(parse_file(probe, path, **reading), end="")
        else:
            more = {"text_column": args.text_column, "page": args.html}
            for line in predict_file(probe, path, **reading, **more):
                print(json.dumps(line, ensure_ascii=False))
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        print(f"Warning: {message}", file=sys.stderr)
