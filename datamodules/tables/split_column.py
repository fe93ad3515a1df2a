"""The splits that a column of the training file gives."""

import re
from collections.abc import Collection
from functools import lru_cache
from unicodedata import normalize

from datamodules.splitting import SPLITS
from datamodules.tables.rows import Row
from lightprobe.core.errors import UserError

DEFAULT = "split"

_SPELLINGS = {
    "train": "train training trn tr",
    "dev": "dev devel development val valid validate validation va",
    "test": "test testing tst te holdout heldout",
}
_SPLIT_OF = {word: split for split, words in _SPELLINGS.items() for word in words.split()}
_TRUTH = dict.fromkeys(["true", "t", "yes", "y", "1", "1.0"], True)
_TRUTH |= dict.fromkeys(["false", "f", "no", "n", "0", "0.0"], False)
_FILLERS = {"is", "in", "for", "use", "set", "split", "data", "row", "flag", "mask"}


def split_by_column(splits: dict[str, list[Row]], column: str) -> list[str]:
    """Move rows out of `train` in place, and return a note of the sizes."""
    rows = splits["train"]
    meanings = _meanings(rows, column)
    if unknown := [row for row in rows if _plain(row.split) not in meanings]:
        raise UserError(
            f"{unknown[0].where}: {unknown[0].split[:60]!r} in the column {column!r} names no "
            f"split (rows like it: {len(unknown):,} of {len(rows):,}). Write train, dev or test."
        )
    found: dict[str, list[Row]] = {}
    for row in rows:
        found.setdefault(meanings[_plain(row.split)], []).append(row)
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
    splits |= found
    sizes = ", ".join(f"{len(found[split]):,} {split}" for split in SPLITS if split in found)
    return [f"The column {column!r} gives the splits: {sizes}."]


def names_splits(values: Collection[str]) -> bool:
    """Whether all of a column's distinct values do, and not all the same one."""
    named = {_SPLIT_OF.get(_plain(value)) for value in values} if len(values) < 20 else {None}
    return None not in named and len(named) > 1


def split_by_default_column(splits: dict[str, list[Row]], column: str = DEFAULT) -> list[str]:
    """Nobody asked for this column, so it yields to given files, and may hold something else."""
    rows = splits["train"]
    named = [_SPLIT_OF[value] for row in rows if (value := _plain(row.split)) in _SPLIT_OF]
    if 2 * len(named) <= len(rows) and len(set(named)) < 2:
        return [f"The column {column!r} is not used, as most of its values name no split."]
    if "train" not in named and len(named) == len(rows):
        return [f"The column {column!r} is not used, as it puts no row in train."]
    if given := [split for split in SPLITS[1:] if split in splits and split in named]:
        return [
            f"The column {column!r} is not used, as data.{given[0]} is given. So the rows that it "
            f"puts in {given[0]} count as training data."
        ]
    if odd := next((row for row in rows if _plain(row.split) not in _SPLIT_OF), None):
        return [
            f"The column {column!r} is not used, as {odd.split!r} at {odd.where} names no split. "
            "Correct or remove such rows to use it."
        ]
    return split_by_column(splits, column)


def _meanings(rows: Collection[Row], column: str) -> dict[str, str]:
    """The split that each value stands for. For true and false, the column's name says which."""
    flags = [row for row in rows if _plain(row.split) in _TRUTH]
    if 2 * len(flags) <= len(rows):
        return _SPLIT_OF
    # Any other word, such as the `not` of `not_test`, could turn the meaning round.
    words = map(str.lower, re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", column))
    if not (marked := _SPLIT_OF.get("".join(word for word in words if word not in _FILLERS))):
        raise UserError(
            f"{flags[0].where}: the name {column!r} does not say which split {flags[0].split!r} "
            "stands for. Rename the column is_test or is_train, or write train, dev and test in it."
        )
    other = "test" if marked == "train" else "train"
    return {value: marked if truth else other for value, truth in _TRUTH.items()}


@lru_cache(maxsize=1000)
def _plain(value: str) -> str:
    folded = normalize("NFKC", value).casefold()
    return re.sub(r"(?<=[a-z])[-_. ]", "", folded).removesuffix("set")
