"""Related rows, which must stay together in a split, a fold and a draw of the bootstrap.

Copies of a text are related, as are rows that share a key and texts that are each other's nearest
neighbours. Across splits that the user gave, nothing can be moved, so copies are dropped.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import starmap
from operator import attrgetter

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from datamodules.splitting import SPLITS, TRANSFER
from datamodules.stratifying import numbered
from datamodules.tables.columns import Columns
from datamodules.tables.neighbours import LARGEST_FAMILY, families
from datamodules.tables.row_reader import LARGEST_SHARE
from datamodules.tables.rows import Row, Splits, folded, plain_text
from lightprobe_core.errors import UserError

EXPLAINED_SHARE = 0.75
"""Keys that make this share of the neighbours' links are the table's groups, as if they were named.

Some texts are each other's nearest in any table, and such links would only chain the true groups.
"""


def group_numbers(rows: Sequence[Row]) -> np.ndarray:
    """[rows]: one number for each set of related rows, counted from 0 in order of appearance.

    Rows that `link_related` has not seen are related by the very same text, or by `Row.group`.
    """
    if all(row.related is not None for row in rows):
        return numbered(map(attrgetter("related"), rows))
    return _joined(numbered(map(attrgetter("identity"), rows)), (row.group for row in rows))


def links_across_sources(rows: Sequence[Row]) -> tuple[np.ndarray, np.ndarray]:
    """[rows] twice: a number for each set of copies and named groups, and for all related rows.

    `link_related` searches each source alone, and so misses the links between them.
    """
    links = _joined(numbered(map(_question, rows)), (row.group for row in rows))
    return links, _joined(group_numbers(rows), links.tolist())


def link_related(splits: Splits, columns: Columns) -> list[str]:
    """Set `Row.related` in place, and say what was linked.

    Each split is searched alone, so that a test's groups do not depend on what was trained on.
    """
    notes, start = [], 0
    found: dict[str, tuple[list[int], Counter[str]]] = {}
    for split, rows in splits.items():
        groups, causes, remarks = _related(rows, columns)
        numbers = (start + groups).tolist()
        splits[split] = [replace(row, related=n) for row, n in zip(rows, numbers, strict=True)]
        start += len(rows)
        name = split.removeprefix(TRANSFER) if split.startswith(TRANSFER) else "the table"
        sizes, linked = found.setdefault(name, ([], Counter()))
        sizes += np.bincount(groups).tolist()
        linked.update(causes)
        notes += remarks
    return [
        f"Related rows stay together: the {sum(sizes):,} rows of {name} make {len(sizes):,} groups "
        f"of up to {max(sizes):,}. Linked: {'; '.join(starmap(_counted, linked.items()))}."
        for name, (sizes, linked) in found.items()
        if linked
    ] + notes


def _counted(cause: str, count: int) -> str:
    return f"{count:,} {cause}" if count else cause


def _related(rows: Sequence[Row], columns: Columns) -> tuple[np.ndarray, dict[str, int], list[str]]:
    """The groups [rows], what linked any rows, and notes on what was not allowed to.

    Each cause has the number of texts that it linked, or 0 for a column.
    """
    groups = texts = numbered(map(plain_text, rows))
    causes = {"copies of a text": count} if (count := _linked(texts)) else {}
    if (joined := _joined(groups, (row.group for row in rows))).max() < groups.max():
        groups = joined
        named = f"the rows with one {columns.group!r}" if columns.group else "each minimal pair"
        causes[named] = 0
    if not columns.finds_groups:
        return groups, causes, []
    links: dict[str, Sequence[Hashable]] = {}
    for name in dict.fromkeys(name for row in rows for name, _ in row.keys):
        values = [dict(row.keys)[name] for row in rows]
        if not _names_the_classes(values, rows):
            links[f"the rows with one {name!r}"] = values
    distinct = [rows[index].text for index in np.unique(texts, return_index=True)[1]]
    family = families(distinct, min(LARGEST_FAMILY, int(LARGEST_SHARE * len(distinct))))
    neighbours = "texts that are each other's nearest neighbours"
    links[neighbours] = [*family[texts]]
    remarks, unkeyed = [], groups
    for cause, keys in links.items():
        joined, count = _joined(groups, keys), _linked(family) if cause == neighbours else 0
        if cause == neighbours:
            left, found = groups.max() - joined.max(), unkeyed.max() - _joined(unkeyed, keys).max()
            if left <= (1 - EXPLAINED_SHARE) * found:
                continue
        # Two kinds of link, such as a user's id and a product's, can chain the whole table.
        largest = np.bincount(joined).max()
        if largest > max(LARGEST_SHARE * len(rows), 2 * LARGEST_FAMILY, np.bincount(groups).max()):
            remarks.append(
                f"Not linked, as that would make one group of {largest:,} rows: "
                f"{_counted(cause, count)}. data.group_column names the one column to go by."
            )
        elif joined.max() < groups.max():
            groups = joined
            causes[cause] = count
    return groups, causes, remarks


def _linked(groups: np.ndarray) -> int:
    return int((np.bincount(groups)[groups] > 1).sum())


def _names_the_classes(values: Sequence[str], rows: Sequence[Row]) -> bool:
    """As `intent_id` may. Kept together, such rows would be tested on classes never trained on."""
    if not isinstance(rows[0].label, str):
        return False
    pairs = {(row.label, value) for row, value in zip(rows, values, strict=True)}
    values_by_class = Counter(label for label, _ in pairs)
    return 2 * sum(count == 1 for count in values_by_class.values()) > len(values_by_class)


def _joined(groups: np.ndarray, keys: Iterable[Hashable]) -> np.ndarray:
    """[rows]: `groups`, merged wherever rows share a key other than ""."""
    # A graph of groups, in which each row links its own to that of its key's first row.
    first_groups: dict[Hashable, int] = {}
    firsts = [
        group if key == "" else first_groups.setdefault(key, group)
        for key, group in zip(keys, groups.tolist(), strict=True)
    ]
    links = coo_array((np.ones(len(groups)), (groups, firsts)), shape=(len(groups), len(groups)))
    return numbered(connected_components(links, directed=False)[1][groups].tolist())


def straddling_groups(splits: Splits) -> list[str]:
    """A note if the splits that the user gave cut through groups."""
    homes: dict[str, str] = {}
    strays: dict[str, str] = {}
    for split in SPLITS:
        for row in splits.get(split, ()):
            if row.group and (home := homes.setdefault(row.group, split)) != split:
                strays.setdefault(
                    row.group, f"{row.group[:80]!r} in {home} and {split} ({row.where})"
                )
    if not strays:
        return []
    return [
        f"The given splits cut through {len(strays):,} of {len(homes):,} groups, such as "
        f"{next(iter(strays.values()))}. That can raise or lower the score."
    ]


def drop_copies(splits: Splits, counts: Counter[str]) -> list[str]:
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
    splits: Splits, trained_on: Sequence[Row], counts: Counter[str]
) -> list[str]:
    """In place. Here training stays whole, since a further test must not change the probe.

    A file of nothing but copies, such as the table in capitals, is a question of its own and stays.
    But one of the very rows that were trained on, labels and all, is removed.
    """
    notes, transfers = [], [split for split in splits if split.startswith(TRANSFER)]
    known = set(map(_question, trained_on)) if transfers else set()
    exact = attrgetter("identity", "span", "second_span", "label")
    for split in transfers:
        rows = splits[split]
        others = _without(rows, known)
        if not (others or set(map(exact, rows)) <= set(map(exact, trained_on))):
            continue
        if dropped := len(rows) - len(others):
            counts[f"{split}_copies_of_train"] = dropped
            notes.append(
                f"{dropped:,} of {len(rows):,} rows of {split.removeprefix(TRANSFER)} are copies "
                "of training rows, and are not scored."
            )
        splits[split] = others
        if not others:
            del splits[split]
    return notes


def _question(row: Row) -> Hashable:
    """Rows about different parts of one text are related, but neither is a copy of the other."""
    if row.span == (0, len(row.text)) and not row.second_span:
        return plain_text(row)
    parts = (row.text[slice(*span)] for span in (row.span, row.second_span) if span)
    return plain_text(row), *map(folded, parts)


def _without(rows: Iterable[Row], known: set[Hashable]) -> list[Row]:
    return [row for row in rows if _question(row) not in known]
