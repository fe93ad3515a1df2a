"""Dividing the rows of a table into splits or folds."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import attrgetter

import numpy as np

from datamodules.formats.table_files import Origin
from datamodules.splitting import SPLITS, TRANSFER, UNSEEN, fill_missing_splits
from datamodules.stratifying import sample_groups
from datamodules.tables.columns import Columns
from datamodules.tables.folds import stratified_folds
from datamodules.tables.groups import group_numbers, straddling_groups
from datamodules.tables.rows import Row
from datamodules.tables.split_column import split_by_column, split_by_default_column
from datamodules.tables.table import Table, rows_of
from lightprobe.core.errors import UserError

SMALL_TABLE = 2000
"""With fewer rows, a tenth of them is too few to test on or to choose a layer by."""
MIN_FOLDS = 3
"""With a group in each: one to train on, one for dev and one to test."""


def take_column_splits(splits: dict[str, list[Row]], columns: Columns, split_by: str) -> list[str]:
    """Move the rows that the column `split_by` puts in dev or test there, in place."""
    if columns.split:
        return split_by_column(splits, split_by)
    if any(row.split for row in splits["train"]):
        return split_by_default_column(splits, split_by)
    return []


def folds_for_small(splits: Mapping[str, Sequence[Row]], most: int) -> int | None:
    """How many folds suit a table. None if it is large, or has held-out rows of its own."""
    if splits.keys() & {"dev", "test"} or len(splits["train"]) >= SMALL_TABLE:
        return None
    groups = int(group_numbers(splits["train"]).max()) + 1
    return min(most, groups) if groups >= MIN_FOLDS else None


def cut_splits(
    splits: dict[str, list[Row]], columns: Columns, origin: Origin, sound: bool, seed: int
) -> list[str]:
    """Complete `splits` in place, at random."""
    notes = straddling_groups(splits)
    pool = splits["train"]
    groups = dict(zip(map(id, pool), group_numbers(pool).tolist(), strict=True))
    label = attrgetter("label") if sound else None
    unit, together = "distinct texts", ""
    if columns.group:
        unit = "groups by data.group_column"
        together = f" Rows that share a value of {columns.group!r} stay together."
    elif columns.is_minimal_pair:
        unit, together = "pairs", " The two rows of a pair stay together."
    cut = fill_missing_splits(splits, lambda row: groups[id(row)], origin, seed, label, unit)
    return notes + (cut if sound else [note + together for note in cut])


def cross_validate(
    table: Table, count: int, copies: Sequence[str], origin: Origin, seed: int
) -> Table:
    """The first fold. `copies` are the transfer tests that are the table itself."""
    rows = table.splits["train"]
    folds = stratified_folds(rows, count, origin, seed)
    table.notes.append(
        f"Each of {len(rows):,} rows of {origin.name} is tested once, in {count} stratified folds "
        f"(data.seed={seed})."
    )
    splits = table.splits | rows_of(folds[0], rows)
    return replace(table, splits=splits, rows=rows, folds=folds, own_transfers=copies)


def keep_sample(splits: dict[str, list[Row]], limit: int, seed: int) -> list[str]:
    """Cut each split to a stratified sample of its groups, in place."""
    sizes = []
    for split, rows in splits.items():
        if len(rows) > limit:
            labels, random = [row.label for row in rows], np.random.default_rng([seed, 1])
            kept = sample_groups(group_numbers(rows), labels, limit, random)
            splits[split] = [rows[index] for index in kept]
            sizes.append(f"{len(kept):,} of {len(rows):,} {split.removeprefix(TRANSFER)} rows")
    if not sizes:
        return []
    return [f"data.limit keeps a stratified sample (data.seed={seed}): {', '.join(sizes)}."]


def keep_first(splits: dict[str, list[Row]], limit: int, origin: Origin) -> list[str]:
    """Cut each split to its first rows, in place."""
    notes = _lost_classes({k: splits[k] for k in SPLITS if k in splits}, limit, origin)
    splits |= {split: rows[:limit] for split, rows in splits.items()}
    return notes


def _lost_classes(parts: Mapping[str, Sequence[Row]], limit: int, origin: Origin) -> list[str]:
    """The first rows of a sorted table are not like the rest. The first part is trained on."""
    for number, (name, rows) in enumerate(parts.items()):
        if len(rows) <= limit or not isinstance(rows[0].label, str):
            continue
        kept, classes = ({row.label for row in own} for own in (rows[:limit], rows))
        cause = (
            f"data.limit={limit} keeps the first rows, and in {name} those have {len(kept):,} of "
            f"its {len(classes):,} classes."
        )
        if number == 0 and len(kept) == 1 < len(classes):
            raise UserError(f"{cause} Shuffle the rows of {origin}, or raise data.limit.")
        if len(kept) < len(classes):
            return [cause]
    return []


def unseen_groups(splits: dict[str, list[Row]], trained_on: Sequence[Row]) -> dict[str, list[Row]]:
    """A transfer file may be about the very groups that the probe has learned by heart."""
    seen = {row.group for row in trained_on} - {""}
    return {
        split.replace(TRANSFER, UNSEEN, 1): unseen
        for split, rows in splits.items()
        if split.startswith(TRANSFER)
        and 0 < len(unseen := [row for row in rows if row.group not in seen]) < len(rows)
    }
