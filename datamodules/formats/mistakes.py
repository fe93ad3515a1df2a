"""Gathering the mistakes in a file, of which many are often one mistake repeated."""

import re
from collections import Counter
from collections.abc import Callable, Iterable

from lightprobe.core.errors import MAX_MISTAKES, Item, Result, UserError

MAX_LISTED = 3
"""A mistake that occurs more often gets one message, with a count."""
MAX_COUNTED = 100_000

_PARTICULARS = re.compile(r"""(?<!\w)(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|\d+""")


def each_line(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """As `each`, but messages that differ only in numbers and quoted values are one mistake."""
    results, last = [], list[str]()
    listed, counts = dict[str, list[str]](), Counter[str]()
    try:
        for item in items:
            try:
                results.append(work(item))
            except UserError as error:
                counts[kind := _PARTICULARS.sub("", str(error))] += 1
                if counts[kind] <= MAX_LISTED:
                    listed.setdefault(kind, []).append(str(error))
                if len(counts) >= MAX_MISTAKES or counts[kind] >= MAX_COUNTED:
                    last = ["There may be more mistakes after these."]
                    break
    except UserError as error:  # From reading the items.
        last = list(error.args)
    for kind, count in counts.items():
        if count > MAX_LISTED:
            listed[kind] = [f"{listed[kind][0]} This mistake occurs {count:,} times."]
    if mistakes := [*(message for own in listed.values() for message in own), *last]:
        raise UserError(*mistakes)
    return results
