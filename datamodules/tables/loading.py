"""Loading a table of labelled texts, step by step.

`columns` says which column holds what, `row_reader` turns each file into rows, and `labels` makes
their labels classes or quantities. `related` finds the rows that must stay together, and `splits`
divides them.
"""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike

import numpy as np

from datamodules.formats.class_files import ByClass
from datamodules.formats.saved_datasets import saved_splits
from datamodules.formats.sheets import Names, names_of
from datamodules.formats.table_files import Given, Origin, digest_of, is_on_disk, located
from datamodules.splitting import (
    MONITOR_SPLITS,
    SPLITS,
    Fold,
    origins_by_split,
    split_named,
)
from datamodules.tables.columns import Columns, read_columns
from datamodules.tables.composing import Prompt
from datamodules.tables.labels import LabelType, read_labels
from datamodules.tables.related import drop_copies, drop_transfer_copies, link_related
from datamodules.tables.row_reader import RowReader
from datamodules.tables.rows import Label, Row, Splits
from datamodules.tables.sources import source_folds, split_by_source
from datamodules.tables.splits import (
    MIN_FOLDS,
    folds_for_small,
    keep_first,
    keep_sample,
    split_at_random,
    split_by_column,
    stratified_folds,
    unseen_groups,
)
from lightprobe_core.errors import UserError, each
from lightprobe_core.process import without_collection

WHOLE = "table"
"""The name of the part that holds all the rows of a cross-validation."""


@dataclass(frozen=True)
class Table:
    splits: Splits
    """Under cross-validation, those of one fold."""
    files: dict[str, str]
    """The SHA-256 of each file read, uncompressed."""
    notes: list[str]
    counts: Counter[str]
    subtasks: tuple[str, ...] = ("",)
    """The label columns, if there are several."""
    rows: Sequence[Row] = ()
    """All that `folds` index."""
    folds: Sequence[Fold] = ()
    fold_number: int = 0
    self_transfers: Sequence[str] = ()
    """Under cross-validation, the transfer tests that are this very table. They have no split."""
    shares: Mapping[str, Sequence[np.ndarray]] = field(default_factory=dict)
    """With a background: of the splits `buried` and `background`, the rows that each fold tests."""
    originals: Sequence[int] = ()
    """For each of the last `rows`, which only training reads: the row that it copies, or -1."""

    @property
    def fold(self) -> Fold:
        """Where this fold's splits lie in `rows`. Empty without cross-validation."""
        return self.folds[self.fold_number] if self.folds else {}

    @property
    def parts(self) -> dict[str, Sequence[Row]]:
        """What a model reads: the rows of all the folds as one, and each other split apart."""
        apart = {split: rows for split, rows in self.splits.items() if split not in self.fold}
        return {WHOLE: self.rows, **apart} if self.folds else {**apart}

    def also_trained_on(self, added: Sequence[Row], originals: Sequence[int]) -> "Table":
        """`originals` are as the field. A fold trains on a copy only if it does on the original."""
        if not self.folds:
            return replace(self, splits=self.splits | {"train": [*self.splits["train"], *added]})
        table = replace(self, rows=[*self.rows, *added], originals=originals)
        folds = [fold | {"train": table.with_added(fold["train"])} for fold in self.folds]
        return replace(table, folds=folds, splits=self.splits | _rows_of(folds[0], table.rows))

    def with_added(self, train: np.ndarray) -> np.ndarray:
        """These indices of `rows`, then those of the added rows that may train beside them."""
        added = np.flatnonzero(np.isin(self.originals, np.append(train, -1)))
        return np.append(train, len(self.rows) - len(self.originals) + added)

    def later_folds(self) -> list["Table"]:
        """Only the first fold carries the transfer files and the counts of skipped rows."""
        kept = {split: rows for split, rows in self.splits.items() if split in MONITOR_SPLITS}
        return [
            replace(
                self, splits=_rows_of(fold, self.rows) | kept, counts=Counter(), fold_number=number
            )
            for number, fold in enumerate(self.folds[1:], start=1)
        ]

    def final_fold(self, holds_out_dev: bool) -> "Table":
        """The first fold, to train on every row, or on all but its dev rows.

        Its `test` is trained on too, so only its transfer tests are held out.
        """
        first = self.folds[0]
        given = np.arange(len(self.rows) - len(self.originals))
        train = np.setdiff1d(given, first["dev"] if holds_out_dev else [])
        fold = first | {"train": self.with_added(train)}
        return replace(
            self,
            splits=self.splits | _rows_of(fold, self.rows),
            folds=[*self.folds, fold],
            fold_number=len(self.folds),
        )


_last: dict[Hashable, Table] = {}
"""The last table that was loaded, by its files and options."""


def load_table(
    train: Given,
    dev: Given | None = None,
    test: Given | None = None,
    *,
    transfer: Sequence[Given] = (),
    text_column: Names = "text",
    label_column: Names = "label",
    span_column: Names = "span",
    minimal_pair: Names | None = None,
    prompt: str | None = None,
    group_column: str | int | None = None,
    split_column: str | int | None = None,
    source_column: str | int | None = None,
    baseline_column: Names = (),
    ask: str | None = None,
    label_type: LabelType = "auto",
    folds: int | None = None,
    folds_if_small: bool = False,
    sound: bool = True,
    limit: int | None = None,
    seed: int = 0,
    encoding: str = "utf-8",
) -> Table:
    """Read files, or tables in memory, and cut a missing dev or test split from `train` by `seed`.

    Each may also be a mapping from each class to its own file, table or list of texts.

    A column is a name or a position from 1. Two text columns are a pair, or one chat. `prompt`
    makes the text from columns instead. The two columns of `minimal_pair` give a row each, labelled
    1 and 0, after any prompt or text column. A label is about the whole text, unless the columns
    `span`, or `start` and `end`, mark a part. A second span column, or `start2` and `end2`, marks
    another. Several label columns are quantities, or each yes or no. Each of `transfer` is a
    further test split.

    Related rows are never cut apart: copies of a text, and those that share a value of
    `group_column`. If that is None, key columns and nearest neighbours link rows instead.
    `limit` keeps a sample of each split. `folds` cross-validates over `train`, and gives the first
    fold. With `folds_if_small`, only a table of under 2,000 rows and no dev or test of its own is.
    With `source_column`, each of its values is a fold. Rows keep their `baseline_column` scores,
    and what the prompt `ask` makes of them.

    Without `sound`, as under `protocol=paper`, only the very same text and `group_column` link
    rows, no copy is dropped, cuts are not stratified, `limit` keeps the first rows, and a column
    named `split` must be asked for.
    """
    must_fold = folds is not None and not folds_if_small
    if folds is not None and folds < 2:
        raise UserError(f"data.folds must be at least 2, not {folds}.")
    given = {"data.dev": dev, "data.test": test, "data.split_column": split_column or None}
    keys = [key for key, value in given.items() if value is not None]
    if keys and (must_fold or source_column):
        cause = "data.source_column" if source_column else "data.cross_validate"
        raise UserError(f"{cause} makes its own splits, so it cannot go with {' or '.join(keys)}.")
    columns = replace(
        Columns.of(text_column, label_column, span_column, minimal_pair, prompt),
        group=str(group_column or ""),
        finds_groups=sound and group_column is None,
        split=str(split_column or ""),
        finds_split=sound and split_column is None and not (must_fold or source_column),
        source=str(source_column or ""),
        scores=names_of(baseline_column),
        ask=None if ask is None else Prompt.parse(ask, "ask.prompt"),
    )
    if columns.is_minimal_pair and label_type == "numbers":
        raise UserError("data.label_type is numbers, but data.minimal_pair makes two classes.")
    if not (keys or must_fold or source_column):
        train, dev, test = _with_saved_splits(train)
    origins = origins_by_split(train, dev, test, transfer)
    are_by_class = [isinstance(origin, ByClass) for origin in origins.values()]
    if all(are_by_class) and columns.labels not in [("label",), ()]:
        raise UserError("data.label_column has no effect with a file for each class. Remove it.")
    options = columns, label_type, folds, folds_if_small, sound, limit, seed, encoding
    if not all(map(is_on_disk, origins.values())):
        return _load(origins, *options)
    # Planning and each job load the table, and the related rows of a large one are dear to find.
    table = _last.get(request := (*origins.items(), options))
    if table is None or list(table.files.values()) != list(map(digest_of, origins.values())):
        _last.clear()
        table = _last[request] = _load(origins, *options)
    splits = {split: list(rows) for split, rows in table.splits.items()}
    return replace(table, splits=splits, notes=list(table.notes), counts=table.counts.copy())


def _with_saved_splits(train: Given) -> tuple[Given, Given | None, Given | None]:
    """A saved `DatasetDict` brings its own dev and test, if it is plain which those are."""
    saved = saved_splits(located(train)) if isinstance(train, str | PathLike) else {}
    splits = {split_named(name): folder for name, folder in saved.items()}
    if "train" not in splits or "" in splits or len(splits) < len(saved):
        return train, None, None
    return splits["train"], splits.get("dev"), splits.get("test")


@without_collection()
def _load(
    origins: Mapping[str, Origin],
    columns: Columns,
    label_type: LabelType,
    folds: int | None,
    folds_if_small: bool,
    sound: bool,
    limit: int | None,
    seed: int,
    encoding: str,
) -> Table:
    table, split_column, has_classes = _read_files(origins, columns, sound, encoding)
    splits, notes, counts, origin = table.splits, table.notes, table.counts, origins["train"]
    self_transfers = [split for split in origins if split not in splits]

    if has_classes and label_type == "auto":
        label_type = "classes"
    notes += read_labels(splits, counts, columns.labels or ("",), label_type, sound)
    notes += split_by_column(splits, split_column, is_asked_for=bool(columns.split))
    # Like splits that the user gave, sources are each searched and sampled alone.
    sources = split_by_source(splits.pop("train")) if columns.source else {}
    splits |= sources
    if sound:
        notes += drop_copies(splits, counts)
        notes += link_related(splits, columns)

    if sources:
        folds = len(sources)
    elif folds and folds_if_small:
        folds = folds_for_small(splits, folds)
    if not folds:
        notes += split_at_random(splits, columns, origin, sound, seed)
    if limit is not None:
        notes += keep_sample(splits, limit, seed) if sound else keep_first(splits, limit, origin)
    if sources:
        counts.update({f"{source}_examples": len(splits[source]) for source in sources})
        splits["train"] = [row for source in sources for row in splits.pop(source)]
    trained_on = [*splits["train"], *splits.get("dev", ())]
    if sound:
        notes += drop_transfer_copies(splits, trained_on, counts)

    if folds:
        rows = splits["train"]
        if sources:
            cut, remarks = source_folds(rows, sound, counts, seed)
            notes += remarks
        else:
            if folds_if_small:  # A limit may have left fewer groups than folds.
                folds = folds_for_small(splits, folds) or MIN_FOLDS
            cut = stratified_folds(rows, folds, origin, seed)
            notes.append(
                f"Each of {len(rows):,} rows of {origin.name} is tested once, in {folds} "
                f"stratified folds (data.seed={seed})."
            )
        table = replace(table, rows=rows, folds=cut, self_transfers=self_transfers)
        splits |= _rows_of(cut[0], rows)
        if not sound:
            trained_on = [*splits["train"], *splits["dev"]]
    else:
        splits |= dict.fromkeys(self_transfers, splits["test"])
    notes += [
        f"The transfer file {origins[split].name} is the training file, so the held-out test rows "
        f"{'of all the folds ' if folds else ''}stand for it."
        for split in self_transfers
    ]
    ordered = {split: splits[split] for split in [*SPLITS, *origins] if split in splits}
    return replace(table, splits=ordered | unseen_groups(ordered, trained_on))


def _read_files(
    origins: Mapping[str, Origin], columns: Columns, sound: bool, encoding: str
) -> tuple[Table, str, bool]:
    """A split for each file, the column that gives further splits, and whether labels are classes.

    Under `sound`, a transfer file that is the training file gets no split.
    """
    table = Table({}, {}, [], Counter(), columns.labels if len(columns.labels) > 1 else ("",))
    digests, readers = {}, dict[str, RowReader]()

    def read(split: str) -> None:
        origin = origins[split]
        digests[split] = table.files[f"{split}/{origin.name}"] = digest_of(origin)
        if sound and split not in SPLITS and digests[split] == digests.get("train"):
            return
        asked = columns if split == "train" else replace(columns, split="", finds_split=False)
        sheet = read_columns(origin, asked, encoding)
        if split not in SPLITS:
            scores = tuple(name for name in asked.scores if name in sheet)
            ask = None if asked.lacking_for_ask(sheet) else asked.ask
            asked = replace(asked, source="", scores=scores, ask=ask)
        (asked if split in SPLITS else replace(asked, group="")).check(sheet)
        reader = readers[split] = RowReader(sheet, asked)
        if not (rows := reader.rows()):
            raise UserError(f"No row of {origin} has both a text and a label.")
        table.splits[split] = rows
        table.counts.update(reader.counts)
        table.notes.extend(reader.notes)
        if split == "train":
            table.notes.extend(reader.unused_columns())

    each(read, origins)
    known = readers["train"].declared_classes
    for split, reader in readers.items():
        table.splits[split] = _renumbered(table.splits[split], reader.declared_classes, known)
    firsts = {rows[0].second_span is None: rows[0] for rows in table.splits.values()}
    if len(firsts) > 1:
        raise UserError(
            f"{firsts[False].where} marks two spans, and {firsts[True].where} does not. A probe "
            "reads the same number in every file."
        )
    if columns.is_minimal_pair:
        table.notes.append(
            "The column {!r} is class 1, and {!r} is class 0.".format(*columns.texts)
        )
    has_classes = bool(known) or columns.is_minimal_pair or isinstance(origins["train"], ByClass)
    return table, readers["train"].split_column, has_classes


def _renumbered(rows: list[Row], names: Sequence[str], known: Sequence[str]) -> list[Row]:
    """Where a dataset gives training's `known` classes other numbers, their `names` decide."""
    numbers = {name.casefold(): str(number) for number, name in enumerate(known)}
    declared = {str(number): name for number, name in enumerate(names)}
    if all(numbers.get(name.casefold(), label) == label for label, name in declared.items()):
        return rows
    labels: dict[Label, str] = {
        label: numbers.get(name.casefold(), name) for label, name in declared.items()
    }
    return [replace(row, label=labels.get(row.label, row.label)) for row in rows]


def _rows_of(fold: Fold, rows: Sequence[Row]) -> Splits:
    return {split: [rows[index] for index in indices] for split, indices in fold.items()}
