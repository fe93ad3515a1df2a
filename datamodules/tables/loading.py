"""The user's own labelled texts: a table with a text and a label in each row."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

from datamodules.formats.table_files import Record, read_sheet
from datamodules.splitting import SPLITS, TRANSFER, UNSEEN, fill_missing_splits
from datamodules.tables.columns import Columns
from datamodules.tables.folds import stratified_folds
from datamodules.tables.groups import group_numbers, straddling_groups
from datamodules.tables.label_types import LabelType, convert_labels
from datamodules.tables.rows import MARKS, Row, find_span
from datamodules.tables.split_column import DEFAULT, split_by_column, split_by_default_column
from datamodules.tables.table import Table, rows_of
from lightprobe.core.errors import UserError, each
from lightprobe.core.lines import content_digest

# Several labels are always numbers, so none of these can be the name of a class.
_NO_NUMBER = {"", "na", "n/a", "#n/a", "nan", "null", "none"}


def load_table(
    train: str | Path,
    dev: str | Path | None = None,
    test: str | Path | None = None,
    *,
    transfer: Sequence[str] = (),
    text_column: str = "text",
    label_column: str | Sequence[str] = "label",
    span_column: str = "span",
    group_column: str | None = None,
    split_column: str | None = None,
    label_type: LabelType = "auto",
    folds: int | None = None,
    sound: bool = False,
    limit: int | None = None,
    seed: int = 0,
    encoding: str = "utf-8",
) -> Table:
    """Read CSV, TSV or JSON Lines. A missing dev or test split is cut from `train` with `seed`.

    A label is about the whole text, unless the columns `span`, or `start` and `end`, mark a part.
    Several label columns are several quantities. Each file of `transfer` is a further test split.
    Rows that share a text, or a value of `group_column`, are never cut apart.

    `folds` cross-validates over `train`, or its first `limit` rows, and gives the first fold.
    `sound` stratifies the cuts, uses a column named `split` unless `split_column` is "", and leaves
    only the test rows in a transfer file that is the training file.
    """
    heads = (label_column,) if isinstance(label_column, str) else tuple(label_column)
    if len(heads) > 1 and label_type == "classes":
        raise UserError("data.label_type is classes, but several label columns must be numbers.")
    if folds is not None:
        _check_folds(folds, dev=dev, test=test, split_column=split_column)
    guess = sound and split_column is None and not folds
    columns = Columns(
        text_column, heads, span_column, group_column or "", split_column or "", guess
    )
    given = dict(zip(SPLITS, (train, dev, test), strict=True))
    given |= {TRANSFER + name: name for name in transfer}
    paths = {split: Path(path).expanduser() for split, path in given.items() if path is not None}
    table = Table({}, {}, [], Counter(), heads if len(heads) > 1 else ("",))
    splits, notes, digests, copies = table.splits, table.notes, {}, []

    def read(split: str) -> None:
        path = paths[split]
        digests[split] = table.files[f"{split}/{path.name}"] = content_digest(path)
        if sound and split not in SPLITS and digests[split] == digests.get("train"):
            copies.append(split)
        elif split == "train":
            splits[split], found = _read_rows(path, columns, encoding, table.counts)
            notes.extend(columns.unused(found))
        else:
            own = replace(columns, split="", guess_split=False)
            splits[split], _ = _read_rows(path, own, encoding, table.counts, split not in SPLITS)

    each(read, paths)
    notes += convert_labels(splits, heads, label_type)
    if folds:
        table = _cross_validate(table, folds, copies, paths["train"], limit, seed)
    else:
        notes += _cut(splits, columns, paths["train"], sound, seed)
        splits |= dict.fromkeys(copies, splits["test"])
    notes += [
        f"The transfer file {paths[split].name} is the training file, so the held-out test rows "
        f"{'of the first fold ' * bool(folds)}stand for it."
        for split in copies
    ]
    kept = {split: table.splits[split][:limit] for split in given}
    return replace(table, splits=kept | _unseen_groups(kept))


def _unseen_groups(splits: dict[str, list[Row]]) -> dict[str, list[Row]]:
    """A transfer file may be about the very groups that the probe has learned by heart."""
    seen = {row.group for split in ("train", "dev") for row in splits[split]} - {""}
    return {
        split.replace(TRANSFER, UNSEEN, 1): unseen
        for split, rows in splits.items()
        if split.startswith(TRANSFER)
        and 0 < len(unseen := [row for row in rows if row.group not in seen]) < len(rows)
    }


def _check_folds(folds: int, **given: str | Path | None) -> None:
    if folds < 2:
        raise UserError(f"data.folds must be at least 2, not {folds}.")
    if keys := [f"data.{key}" for key, value in given.items() if value]:
        raise UserError(
            f"data.cross_validate makes its own splits, so it cannot go with {' or '.join(keys)}."
        )


def _read_rows(
    path: Path, columns: Columns, encoding: str, counts: Counter[str], is_transfer: bool = False
) -> tuple[list[Row], list[str]]:
    """The rows, and the names of all the file's columns."""
    wanted, rows = columns.wanted, []
    sheet = read_sheet(path, wanted, encoding)
    (replace(columns, group="") if is_transfer else columns).check(path, sheet.columns)
    split_column = DEFAULT if wanted.guessed else columns.split
    taken = {columns.text, *columns.labels}
    mark_columns = {name: name for name in MARKS if name not in taken}
    if columns.span != "span":
        mark_columns["span"] = columns.span
    several = len(columns.labels) > 1

    def add(record: Record) -> None:
        number, fields = record
        raw, where = fields[columns.text], f"{path}, line {number}"
        text, labels = raw.strip(), tuple(fields.get(name, "").strip() for name in columns.labels)
        lacks = any(label.casefold() in _NO_NUMBER if several else not label for label in labels)
        if not text or lacks:
            counts["rows_without_label" if text else "rows_without_text"] += 1
            return
        marks = {mark: fields.get(name, "") for mark, name in mark_columns.items()}
        start, end = (at - raw.index(text) for at in find_span(raw, marks, where))
        span = max(start, 0), min(end, len(text))
        group, split = (fields.get(name, "").strip() for name in (columns.group, split_column))
        rows.append(Row(text, span, labels if several else labels[0], where, group, split))

    each(add, sheet.records)
    if not rows:
        raise UserError(f"No row of {path} has both a text and a label.")
    return rows, sheet.columns


def _cut(
    splits: dict[str, list[Row]], columns: Columns, origin: Path, sound: bool, seed: int
) -> list[str]:
    """Complete `splits` in place, first by the split column and then at random."""
    notes = []
    if columns.split:
        notes += split_by_column(splits, columns.split)
    elif any(row.split for row in splits["train"]):
        notes += split_by_default_column(splits)
    notes += straddling_groups(splits)
    pool = splits["train"]
    groups = dict(zip((row.text for row in pool), group_numbers(pool).tolist(), strict=True))
    label = attrgetter("label") if sound else None
    unit = "groups by data.group_column" if columns.group else "distinct texts"
    cut = fill_missing_splits(splits, lambda row: groups[row.text], origin, seed, label, unit)
    together = f" Rows that share a value of {columns.group!r} stay together." * bool(columns.group)
    return notes + [note + together for note in cut]


def _cross_validate(
    table: Table, count: int, copies: Sequence[str], origin: Path, limit: int | None, seed: int
) -> Table:
    """The first fold. The splits in `copies` hold its test rows."""
    rows = table.splits["train"][:limit]
    folds = stratified_folds(rows, count, origin, seed)
    folds[0] |= dict.fromkeys(copies, folds[0]["test"])
    table.notes.append(
        f"Each of {len(rows):,} rows of {origin.name} is tested once, in {count} stratified folds "
        f"(data.seed={seed})."
    )
    return replace(table, splits=table.splits | rows_of(folds[0], rows), rows=rows, folds=folds)
