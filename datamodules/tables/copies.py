"""Rows that repeat another's text, and keeping those off both sides of a given split."""

import json
from collections import Counter
from collections.abc import Hashable, Iterable
from unicodedata import normalize

from datamodules.splitting import TRANSFER
from datamodules.tables.rows import Row
from lightprobe.core.errors import UserError

END_PUNCTUATION = ".!?,;:。、।؟"


def plain_text(row: Row) -> Hashable:
    """Equal for copies: texts that are equal up to case, white space and end punctuation."""
    if row.chat:
        return tuple(
            tuple((key, _plain(str(value))) for key, value in sorted(message.items()))
            for message in json.loads(row.chat)
        )
    return tuple(map(_plain, row.pair)) if row.pair else _plain(row.text)


def _plain(text: str) -> str:
    letters = "".join(normalize("NFKC", text).casefold().split())
    return letters.rstrip(END_PUNCTUATION) or letters


def _question(row: Row) -> Hashable:
    """Rows about different parts of one text are related, but neither is a copy of the other."""
    if row.span == (0, len(row.text)) and not row.second_span:
        return plain_text(row)
    parts = (row.text[slice(*span)] for span in (row.span, row.second_span) if span)
    return plain_text(row), *map(_plain, parts)


def _without(rows: Iterable[Row], known: set[Hashable]) -> list[Row]:
    return [row for row in rows if _question(row) not in known]


def drop_copies(splits: dict[str, list[Row]], counts: Counter[str]) -> list[str]:
    """In place, among the splits that the user gave. The test stays whole.

    A dev split of nothing but copies is removed, so that one is cut from the training rows.
    """
    notes = []
    for split, other in (("train", "test"), ("dev", "test"), ("dev", "train")):
        if split not in splits or other not in splits:
            continue
        rows = splits[split]
        splits[split] = _without(rows, set(map(_question, splits[other])))
        if not splits["train"]:
            raise UserError(
                f"{rows[0].where}: this training row is a copy of a test row, as are all the "
                "others. Give a test of other rows, or give none and it is cut from the table."
            )
        if dropped := len(rows) - len(splits[split]):
            counts[f"{split}_copies_of_{other}"] = dropped
            notes.append(
                f"{dropped:,} of {len(rows):,} {split} rows are copies of {other} rows, and were "
                "dropped."
            )
        if not splits[split]:
            del splits[split]
    return notes


def drop_transfer_copies(
    splits: dict[str, list[Row]], trained_on: Iterable[Row], counts: Counter[str]
) -> list[str]:
    """In place. Here training stays whole, since a further test must not change the probe.

    A file of nothing but copies, such as the table in capitals, is a question of its own and stays.
    """
    notes, transfers = [], [split for split in splits if split.startswith(TRANSFER)]
    known = set(map(_question, trained_on)) if transfers else set()
    for split in transfers:
        rows = splits[split]
        if 0 < len(kept := _without(rows, known)) < len(rows):
            splits[split] = kept
            counts[f"{split}_copies_of_train"] = dropped = len(rows) - len(kept)
            notes.append(
                f"{dropped:,} of {len(rows):,} rows of {split.removeprefix(TRANSFER)} are copies "
                "of training rows, and are not scored."
            )
    return notes
