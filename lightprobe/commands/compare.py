"""Test whether finished runs differ, in pairs on their shared test set."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", metavar="DIR", help="runs, cells or whole studies")
    parser.add_argument("--metric", help="default: the task's headline")


def run(args: argparse.Namespace) -> None:
    from lightprobe.store.comparison import compare
    from lightprobe.views.terminal import plain_console, table_of

    frame = compare(*args.folders, metric=args.metric)
    for name in ("p", "p_corrected"):
        frame[name] = [f"{p:.4f}" if p >= 0.0001 else "< 0.0001" for p in frame[name]]
    rows = [list(row.values()) for row in frame.to_dict("records")]
    plain_console().print(table_of(list(frame.columns), rows))
    print("Each difference is the first less the second. Only cells on one test set are paired.")
    for line in frame.attrs["models"]:
        print(line)
