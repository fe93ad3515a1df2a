"""Label new text with a saved probe. Prints one line of JSON for each line of text."""

import argparse
import json
from pathlib import Path

from lightprobe.core.errors import UserError
from lightprobe.core.lines import read_lines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("probe", type=Path, help="a run's folder, or its probe.safetensors")
    parser.add_argument(
        "text", type=Path, help="a sentence or word on each line; for a span probe, text<TAB>span"
    )
    parser.add_argument("--encoding", default="utf-8", help="of the text (default: utf-8)")
    parser.add_argument("--plugins", nargs="+", default=[], help="those that made the probe")


def run(args: argparse.Namespace) -> None:
    from lightprobe.config.plugins import load_plugins
    from lightprobe.saved_probe import load_probe

    lines = (line.strip() for _, line in read_lines(args.text, args.encoding, "--encoding"))
    texts = [line for line in lines if line]
    load_plugins(args.plugins)
    probe = load_probe(args.probe)
    spans = None
    if probe.record.marks_spans:
        if bare := [text for text in texts if "\t" not in text]:
            raise UserError(f"{args.text}: {bare[0][:60]!r} needs a tab, and then its marked part.")
        texts, spans = ([text.rsplit("\t", 1)[n] for text in texts] for n in (0, 1))
    for index, answer in enumerate(probe.label(texts, spans=spans)):
        line = {"text": texts[index], "words": probe.words(texts[index]).words}
        line |= {"span": spans[index]} if spans else {}
        print(json.dumps(line | {"predicted": answer}, ensure_ascii=False))
