"""Label new text with a saved probe. Prints one line of JSON for each line of text."""

import argparse
import json
from pathlib import Path

from backbones.lines import read_lines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("probe", type=Path, help="a run's folder, or its probe.safetensors")
    parser.add_argument("text", type=Path, help="a file with one sentence or word on each line")
    parser.add_argument("--encoding", default="utf-8", help="of the text (default: utf-8)")
    parser.add_argument("--plugins", nargs="+", default=[], help="those that made the probe")


def run(args: argparse.Namespace) -> None:
    from lightprobe.registry import load_plugins
    from lightprobe.saved_probe import load_probe

    lines = (line.strip() for _, line in read_lines(args.text, args.encoding, "--encoding"))
    texts = [line for line in lines if line]
    load_plugins(args.plugins)
    probe = load_probe(args.probe)
    for text, answer in zip(texts, probe.label(texts), strict=True):
        line = {"text": text, "words": probe.words(text).words, "predicted": answer}
        print(json.dumps(line, ensure_ascii=False))
