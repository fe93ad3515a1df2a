"""The user's own labelled texts: a table with a text and a label in each row."""

import warnings
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from datamodules.formats.bulk import without_collection
from datamodules.formats.sheets import MissingColumns, Sheet
from datamodules.formats.table_files import (
    Given,
    Origin,
    digest_of,
    lines_of,
    origin_of,
    read_sheet,
    sheet_of,
)
from datamodules.splitting import SPLITS, origins_by_split
from datamodules.tables.columns import Columns, Names, is_key
from datamodules.tables.copies import drop_copies, drop_transfer_copies
from datamodules.tables.cutting import (
    MIN_FOLDS,
    cross_validate,
    cut_splits,
    folds_for_small,
    keep_first,
    keep_sample,
    take_column_splits,
    unseen_groups,
)
from datamodules.tables.groups import link_related
from datamodules.tables.label_types import LabelType
from datamodules.tables.row_reader import RowReader
from datamodules.tables.rows import Row
from datamodules.tables.spellings import read_labels
from datamodules.tables.table import Table
from lightprobe.core.errors import UserError, each

_last: dict[Hashable, Table] = {}
"""The last table that was loaded, by its files and options."""


def load_table(
    train: Given,
    dev: Given | None = None,
    test: Given | None = None,
    *,
    transfer: Sequence[str] = (),
    text_column: Names = "text",
    label_column: Names = "label",
    span_column: Names = "span",
    minimal_pair: Names | None = None,
    group_column: str | int | None = None,
    split_column: str | int | None = None,
    label_type: LabelType = "auto",
    folds: int | None = None,
    folds_if_small: bool = False,
    sound: bool = True,
    limit: int | None = None,
    seed: int = 0,
    encoding: str = "utf-8",
) -> Table:
    """Read files, or tables in memory. A missing dev or test split is cut from `train` by `seed`.

    A column is a name or a position from 1. Two text columns are a pair. The two columns of
    `minimal_pair` give a row each, labelled 1 and 0. A label is about the whole text, unless the
    columns `span`, or `start` and `end`, mark a part. A second span column, or `start2` and `end2`,
    marks another.
    Several label columns are several quantities. Each file of `transfer` is a further test split.

    Related rows are never cut apart: copies of a text, and those that share a value of
    `group_column`. If that is None, key columns and nearest neighbours link rows instead.
    `limit` keeps a sample of each split. `folds` cross-validates over `train`, and gives the first
    fold. With `folds_if_small`, only a table of under 2,000 rows and no dev or test of its own is.

    Without `sound`, as under `protocol=paper`, only the very same text and `group_column` link
    rows, no copy is dropped, cuts are not stratified, `limit` keeps the first rows, and a column
    named `split` must be asked for.
    """
    must_fold = folds is not None and not folds_if_small
    if folds is not None and folds < 2:
        raise UserError(f"data.folds must be at least 2, not {folds}.")
    if must_fold:
        _refuse_given_splits(dev=dev, test=test, split_column=split_column or None)
    columns = replace(
        Columns.of(text_column, label_column, span_column, minimal_pair),
        group=str(group_column or ""),
        finds_groups=sound and group_column is None,
        split=str(split_column or ""),
        guess_split=sound and split_column is None and not must_fold,
    )
    if len(columns.labels) > 1 and label_type == "classes":
        raise UserError("data.label_type is classes, but several label columns must be numbers.")
    if columns.is_minimal_pair and label_type == "numbers":
        raise UserError("data.label_type is numbers, but data.minimal_pair makes two classes.")
    paths = origins_by_split(train, dev, test, transfer)
    options = columns, label_type, folds, folds_if_small, sound, limit, seed, encoding
    if not all(isinstance(own, Path) for own in paths.values()):
        return _load(paths, *options)
    # Planning and each job load the table, and the related rows of a large one are dear to find.
    table = _last.get(key := (*paths.items(), options))
    if table is None or list(table.files.values()) != list(map(digest_of, paths.values())):
        _last.clear()
        table = _last[key] = _load(paths, *options)
    splits = {split: list(rows) for split, rows in table.splits.items()}
    return replace(table, splits=splits, notes=list(table.notes), counts=table.counts.copy())


@without_collection()
def _load(
    paths: Mapping[str, Origin],
    columns: Columns,
    label_type: LabelType,
    folds: int | None,
    folds_if_small: bool,
    sound: bool,
    limit: int | None,
    seed: int,
    encoding: str,
) -> Table:
    heads = columns.labels if len(columns.labels) > 1 else ("",)
    table = Table({}, {}, [], Counter(), heads)
    splits, notes, digests, copies = table.splits, table.notes, {}, []
    split_by, are_classes = "", columns.is_minimal_pair

    def read(split: str) -> None:
        nonlocal split_by, are_classes
        origin = paths[split]
        digests[split] = table.files[f"{split}/{origin.name}"] = digest_of(origin)
        if sound and split not in SPLITS and digests[split] == digests.get("train"):
            copies.append(split)
            return
        own = columns if split == "train" else replace(columns, split="", guess_split=False)
        sheet, own = _read_with_keys(origin, own, encoding)
        (own if split in SPLITS else replace(own, group="")).check(origin, sheet)
        reader = RowReader(sheet, own)
        if not (rows := reader.rows()):
            raise UserError(f"No row of {origin} has both a text and a label.")
        splits[split] = rows
        table.counts.update(reader.counts)
        notes.extend(reader.notes)
        if split == "train":
            notes.extend(own.unused(sheet))
            split_by = own.split_in(sheet)
            are_classes |= len(heads) == 1 and any(x in sheet.class_names for x in own.labels)

    each(read, paths)
    _check_spans(splits)
    if columns.is_minimal_pair:
        notes.append("The column {!r} is class 1, and {!r} is class 0.".format(*columns.texts))
    label_type = "classes" if are_classes and label_type == "auto" else label_type
    notes += read_labels(splits, table.counts, columns.labels or ("",), label_type, sound)
    notes += take_column_splits(splits, columns, split_by)
    if sound:
        notes += drop_copies(splits, table.counts)
        notes += link_related(splits, columns)
    origin = paths["train"]
    if folds and folds_if_small:
        folds = folds_for_small(splits, folds)
    if not folds:
        notes += cut_splits(splits, columns, origin, sound, seed)
    if limit is not None:
        notes += keep_sample(splits, limit, seed) if sound else keep_first(splits, limit, origin)
    if sound:
        trained_on = [*splits["train"], *splits.get("dev", ())]
        notes += drop_transfer_copies(splits, trained_on, table.counts)
    if folds:
        if folds_if_small:  # A limit may have left fewer groups than folds.
            folds = folds_for_small(splits, folds) or MIN_FOLDS
        table = cross_validate(table, folds, copies, origin, seed)
    else:
        splits |= dict.fromkeys(copies, splits["test"])
    notes += [
        f"The transfer file {paths[split].name} is the training file, so the held-out test rows "
        f"{'of all the folds ' if folds else ''}stand for it."
        for split in copies
    ]
    names = [split for split in [*SPLITS, *paths] if split not in table.own_transfers]
    kept = {split: table.splits[split] for split in names}
    seen = table.rows if sound and folds else [*kept["train"], *kept["dev"]]
    return replace(table, splits=kept | unseen_groups(kept, seen))


def _read_with_keys(origin: Origin, columns: Columns, encoding: str) -> tuple[Sheet, Columns]:
    """The columns gain those that are plainly keys, which only the header can name."""
    lines = lines_of(origin, encoding)
    sheet = sheet_of(origin, lines, columns.wanted)
    if not (names := columns.named_like_keys(sheet)):
        return sheet, columns
    sheet = sheet_of(origin, lines, replace(columns, keys=names).wanted)
    return sheet, replace(columns, keys=tuple(name for name in names if is_key(sheet, name)))


def read_unlabelled(
    source: Given,
    *,
    text_column: Names = "text",
    label_column: Names = "label",
    span_column: Names = "span",
    minimal_pair: Names | None = None,
    encoding: str = "utf-8",
    parses_chats: bool = True,
) -> list[Row]:
    """Every row in order, each with an empty label. One without a text is refused.

    The columns are those of `load_table`, and the label's need not be there. A minimal pair gives
    two rows, unless the table has a column `text` instead. `MissingColumns` says that it has none.
    """
    origin = origin_of(source)
    digest_of(origin)
    columns = Columns.of(text_column, label_column, span_column, minimal_pair)
    columns = replace(columns, needs_labels=False, parses_chats=parses_chats)
    try:
        sheet = read_sheet(origin, columns.wanted, encoding)
    except MissingColumns:
        if not columns.is_minimal_pair:
            raise
        return read_unlabelled(
            origin, span_column=span_column, encoding=encoding, parses_chats=parses_chats
        )
    reader = RowReader(sheet, columns)
    for note in reader.notes:
        warnings.warn(note, stacklevel=2)
    return reader.rows()


def _check_spans(splits: Mapping[str, Sequence[Row]]) -> None:
    firsts = {rows[0].second_span is None: rows[0] for rows in splits.values()}
    if len(firsts) > 1:
        raise UserError(
            f"{firsts[False].where} marks two spans, and {firsts[True].where} does not. A probe "
            "reads the same number in every file."
        )


def _refuse_given_splits(**given: object) -> None:
    if keys := [f"data.{key}" for key, value in given.items() if value is not None]:
        raise UserError(
            f"data.cross_validate makes its own splits, so it cannot go with {' or '.join(keys)}."
        )
