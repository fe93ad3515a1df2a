"""`lightprobe cache`: list the cached vectors, or delete some."""

import time

from datamodules.vectors.cache_entries import list_entries, remove_entry, vectors_folder
from lightprobe.views.terminal import plain_console, table_of
from lightprobe_core.errors import UserError

DAY = 86_400


def show() -> None:
    entries, now = list_entries(), time.time()
    rows = [
        [
            entry.backbone,
            entry.data,
            " ".join(map(str, entry.layers)),
            entry.size / 1e9,
            int((now - entry.used) / DAY),
        ]
        for entry in entries
    ]
    if rows:
        plain_console().print(table_of(["backbone", "data", "layers", "GB", "days unused"], rows))
    size = sum(entry.size for entry in entries) / 1e9
    print(f"{len(entries):,} entries, {size:.2f} GB, in {vectors_folder()}")


def prune(
    older_than: float | None, backbone: str | None, keep_gb: float | None, every: bool
) -> None:
    if not every and (older_than, backbone, keep_gb) == (None, None, None):
        raise UserError("prune needs --older-than, --backbone, --keep-gb or --all.")
    entries, now = list_entries(), time.time()
    total, removed = 0, []
    for entry in entries:
        total += entry.size
        if (
            backbone in (None, entry.backbone)
            and (older_than is None or now - entry.used >= older_than * DAY)
            and (keep_gb is None or total > keep_gb * 1e9)
            and remove_entry(entry)
        ):
            removed.append(entry.size)
    print(f"Deleted {len(removed):,} of {len(entries):,} entries, {sum(removed) / 1e9:.2f} GB.")
