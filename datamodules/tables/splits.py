"""Dividing the rows of a table: by a column, at random or into folds, and down to a limit.

Related rows stay together throughout. A function that is given `splits` changes them in place, and
returns notes on what it did.
"""

from collections.abc import Sequence
from operator import attrgetter

import numpy as np

from datamodules.formats.table_files import Origin
from datamodules.splitting import (
    HELD_OUT_SHARE,
    SPLITS,
    TRANSFER,
    UNSEEN,
    Fold,
    fill_missing_splits,
    split_named,
)
from datamodules.stratifying import equal_parts, hold_out, numbered, sample_groups
from datamodules.tables.columns import Columns
from datamodules.tables.related import group_numbers, straddling_groups
from datamodules.tables.rows import Row, Splits
from lightprobe_core.errors import UserError

SMALL_TABLE = 2000
"""With fewer rows, a tenth of them is too few to test on or to choose a layer by."""
MIN_FOLDS = 3
"""With a group in each: one to train on, one for dev and one to test."""

_TRUTH = dict.fromkeys(["true", "t", "yes", "y", "1", "1.0"], True)
_TRUTH |= dict.fromkeys(["false", "f", "no", "n", "0", "0.0"], False)


def split_by_column(splits: Splits, column: str, is_asked_for: bool) -> list[str]:
    """Move rows out of `train`. A column that nobody asked for may hold something else."""
    if not (is_asked_for or any(row.split for row in splits["train"])):
        return []
    try:
        found = _by_column(splits, column)
    except UserError as error:
        if is_asked_for:
            raise
        return [f"The column {column!r} is not used, so it holds out no row. {error}"]
    splits |= found
    sizes = ", ".join(f"{len(found[split]):,} {split}" for split in SPLITS if split in found)
    return [f"The column {column!r} gives the splits: {sizes}."]


def _by_column(splits: Splits, column: str) -> Splits:
    rows, found = splits["train"], Splits()
    meanings = _meanings(rows, column)
    if unknown := [row for row in rows if not meanings[row.split]]:
        raise UserError(
            f"{unknown[0].where}: {unknown[0].split[:60]!r} in the column {column!r} names no "
            f"split (rows like it: {len(unknown):,} of {len(rows):,}). Write train, dev or test."
        )
    for row in rows:
        found.setdefault(meanings[row.split], []).append(row)
    for split in SPLITS[1:]:
        if split in found and split in splits:
            raise UserError(
                f"{found[split][0].where}: the column {column!r} puts this row in {split}, but "
                f"data.{split} gives that split too. Unset data.{split} or data.split_column."
            )
    if "train" not in found:
        raise UserError(
            f"{rows[0].where}: the column {column!r} puts neither this row nor any other in train."
        )
    return found


def _meanings(rows: Sequence[Row], column: str) -> dict[str, str]:
    """The split that each value stands for, or "". For true and false, the name says which."""
    values = {row.split for row in rows}
    flags = [row for row in rows if row.split.casefold() in _TRUTH]
    if 2 * len(flags) <= len(rows):
        return {value: split_named(value) for value in values}
    # Any other word, such as the `not` of `not_test`, could turn the meaning round.
    if not (marked := split_named(column.casefold().removeprefix("is").removeprefix("in"))):
        raise UserError(
            f"{flags[0].where}: the name {column!r} does not say which split {flags[0].split!r} "
            "stands for. Rename the column is_test or is_train, or write train, dev and test in it."
        )
    splits = {True: marked, False: "test" if marked == "train" else "train", None: ""}
    return {value: splits[_TRUTH.get(value.casefold())] for value in values}


def split_at_random(
    splits: Splits, columns: Columns, origin: Origin, sound: bool, seed: int
) -> list[str]:
    """Cut the splits that are missing from `train`."""
    notes, rows = straddling_groups(splits), splits["train"]
    groups = dict(zip(map(id, rows), group_numbers(rows).tolist(), strict=True))
    label = attrgetter("label") if sound else None
    unit, together = "distinct texts", ""
    if columns.group:
        unit = "groups by data.group_column"
        together = f" Rows that share a value of {columns.group!r} stay together."
    elif columns.is_minimal_pair:
        unit, together = "pairs", " The two rows of a pair stay together."
    cut = fill_missing_splits(splits, lambda row: groups[id(row)], origin, seed, label, unit)
    return notes + (cut if sound else [note + together for note in cut])


def folds_for_small(splits: Splits, most: int) -> int | None:
    """How many folds suit a table. None if it is large, or already has held-out rows."""
    if splits.keys() & {"dev", "test"} or len(splits["train"]) >= SMALL_TABLE:
        return None
    groups = int(group_numbers(splits["train"]).max()) + 1
    return min(most, groups) if groups >= MIN_FOLDS else None


def stratified_folds(rows: Sequence[Row], count: int, origin: Origin, seed: int) -> list[Fold]:
    """Test on each fold in turn, with a dev share cut from the others."""
    groups, random = group_numbers(rows), np.random.default_rng([seed, count])
    too_few = UserError(
        f"data.folds: {origin} has too few distinct texts or groups ({groups.max() + 1:,}) for "
        f"{count} folds, each with a train, a dev and a test split."
    )
    if groups.max() + 1 < count:
        raise too_few
    tested_in = equal_parts(groups, [row.label for row in rows], count, random)
    folds = []
    for fold in range(count):
        test, others = np.flatnonzero(tested_in == fold), np.flatnonzero(tested_in != fold)
        if len(np.unique(groups[others])) < 2:
            raise too_few
        folds.append(fold_of(rows, groups, test, others, random))
    return folds


def fold_of(
    rows: Sequence[Row],
    groups: np.ndarray,
    test: np.ndarray,
    others: np.ndarray,
    random: np.random.Generator,
) -> Fold:
    """Cut dev from `others`. Both they and `test` index `rows` and their `groups` [rows]."""
    labels = [rows[index].label for index in others.tolist()]
    parts = hold_out(numbered(groups[others].tolist()), labels, [HELD_OUT_SHARE], random)
    return {"train": others[parts == 1], "dev": others[parts == 0], "test": test}


def keep_sample(splits: Splits, limit: int, seed: int) -> list[str]:
    """Cut each split to a stratified sample of its groups."""
    sizes = []
    for split, rows in splits.items():
        if len(rows) > limit:
            labels, random = [row.label for row in rows], np.random.default_rng([seed, 1])
            chosen = sample_groups(group_numbers(rows), labels, limit, random)
            splits[split] = [rows[index] for index in chosen]
            sizes.append(f"{len(chosen):,} of {len(rows):,} {split.removeprefix(TRANSFER)} rows")
    if not sizes:
        return []
    return [f"data.limit keeps a stratified sample (data.seed={seed}): {', '.join(sizes)}."]


def keep_first(splits: Splits, limit: int, origin: Origin) -> list[str]:
    """Cut each split to its first rows, which in a sorted table are not like the rest."""
    notes = []
    for split in SPLITS:
        rows = splits.get(split, [])
        classes = [row.label for row in rows if isinstance(row.label, str)]
        if (left := len(set(classes[:limit]))) < (count := len(set(classes))):
            notes.append(
                f"data.limit={limit} keeps the first rows, and in {split} those have {left:,} of "
                f"its {count:,} classes."
            )
            if split == "train" and left == 1:
                raise UserError(f"{notes[0]} Shuffle the rows of {origin}, or raise data.limit.")
    splits |= {split: rows[:limit] for split, rows in splits.items()}
    return notes[:1]


def unseen_groups(splits: Splits, trained_on: Sequence[Row]) -> Splits:
    """A transfer file may be about the very groups that the probe has learned by heart."""
    seen = {row.group for row in trained_on} - {""}
    return {
        split.replace(TRANSFER, UNSEEN, 1): unseen
        for split, rows in splits.items()
        if split.startswith(TRANSFER)
        and 0 < len(unseen := [row for row in rows if row.group not in seen]) < len(rows)
    }
