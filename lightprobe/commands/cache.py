"""List the cached vectors, or delete some. Any of them can be extracted again."""

import argparse
import time

from lightprobe_core.errors import UserError

DAY = 86_400


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("list", help="show each entry, the most recently used first")
    prune = actions.add_parser("prune", help="delete the entries that meet every condition given")
    prune.add_argument("--older-than", type=float, metavar="DAYS", help="since their last use")
    prune.add_argument("--backbone", metavar="NAME", help="as `list` shows it")
    prune.add_argument("--keep-gb", type=float, metavar="GB", help="all but the most recent GB")
    prune.add_argument("--all", action="store_true")


def run(args: argparse.Namespace) -> None:
    if args.action == "list":
        _list()
    else:
        _prune(args)


def _list() -> None:
    from datamodules.vectors.cache_entries import list_entries, vectors_folder
    from lightprobe.views.terminal import plain_console, table_of

    entries, now = list_entries(), time.time()
    rows = [
        [e.backbone, e.data, " ".join(map(str, e.layers)), e.size / 1e9, int((now - e.used) / DAY)]
        for e in entries
    ]
    if rows:
        plain_console().print(table_of(["backbone", "data", "layers", "GB", "days unused"], rows))
    size = sum(entry.size for entry in entries) / 1e9
    print(f"{len(entries):,} entries, {size:.2f} GB, in {vectors_folder()}")


def _prune(args: argparse.Namespace) -> None:
    from datamodules.vectors.cache_entries import list_entries, remove_entry

    if not args.all and (args.older_than, args.backbone, args.keep_gb) == (None, None, None):
        raise UserError("prune needs --older-than, --backbone, --keep-gb or --all.")
    entries, now = list_entries(), time.time()
    total, removed = 0, []
    for entry in entries:
        total += entry.size
        if (
            args.backbone in (None, entry.backbone)
            and (args.older_than is None or now - entry.used >= args.older_than * DAY)
            and (args.keep_gb is None or total > args.keep_gb * 1e9)
            and remove_entry(entry)
        ):
            removed.append(entry.size)
    print(f"Deleted {len(removed):,} of {len(entries):,} entries, {sum(removed) / 1e9:.2f} GB.")
