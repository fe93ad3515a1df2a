"""Write a page, figures and tables from the stored results of a run or a study."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="every finished cell under it is reported")


def run(args: argparse.Namespace) -> None:
    from lightprobe.views.report.build import write_report

    print(f"The report is {write_report(args.folder)}")
