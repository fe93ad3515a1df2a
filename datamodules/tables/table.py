"""A table that has been read and split."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from datamodules.tables.folds import Fold
from datamodules.tables.rows import Row

WHOLE = "table"
"""The name of the part that holds all the rows of a cross-validation."""


@dataclass(frozen=True)
class Table:
    splits: dict[str, list[Row]]
    """Under cross-validation, those of one fold."""
    files: dict[str, str]
    """The SHA-256 of each file read, uncompressed."""
    notes: list[str]
    counts: Counter[str]
    heads: tuple[str, ...] = ("",)
    """The label columns, if there are several."""
    rows: Sequence[Row] = ()
    """All that `folds` index."""
    folds: Sequence[Fold] = ()
    fold_number: int = 0
    own_transfers: Sequence[str] = ()
    """Under cross-validation, the transfer tests that are this very table. They have no split."""

    @property
    def fold(self) -> Fold:
        """Where this fold's splits lie in `rows`. Empty without cross-validation."""
        return self.folds[self.fold_number] if self.folds else {}

    @property
    def parts(self) -> dict[str, Sequence[Row]]:
        """What a model reads: the rows of all the folds as one, and each other split apart."""
        apart = {split: rows for split, rows in self.splits.items() if split not in self.fold}
        return {WHOLE: self.rows, **apart} if self.folds else {**apart}

    def later_folds(self) -> list["Table"]:
        """Only the first fold carries the transfer files and the counts of skipped rows."""
        return [
            replace(self, splits=rows_of(fold, self.rows), counts=Counter(), fold_number=number)
            for number, fold in enumerate(self.folds[1:], start=1)
        ]

    def final_fold(self, holds_out_dev: bool) -> "Table":
        """The first fold, to train on every row, or on all but its dev rows.

        Its `test` is trained on too, so only its transfer tests are held out.
        """
        first = self.folds[0]
        train = np.setdiff1d(np.arange(len(self.rows)), first["dev"] if holds_out_dev else [])
        fold = first | {"train": train}
        return replace(
            self,
            splits=self.splits | rows_of(fold, self.rows),
            folds=[*self.folds, fold],
            fold_number=len(self.folds),
        )


def rows_of(fold: Fold, rows: Sequence[Row]) -> dict[str, list[Row]]:
    return {split: [rows[index] for index in indices] for split, indices in fold.items()}
