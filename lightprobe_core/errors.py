"""The exception that stands for a user's mistakes, and gathering several into it."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import TypeVar

MAX_MISTAKES = 20
MAX_LISTED = 3
"""A mistake that occurs more often gets one message, with a count."""
MAX_COUNTED = 100_000

_PARTICULARS = re.compile(r"""(?<!\w)(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|\d+""")

Item = TypeVar("Item")
Result = TypeVar("Result")


class UserError(ValueError):
    """Something that the user can put right. The command line prints it and exits with 2.

    Each argument is one mistake.
    """

    def __str__(self) -> str:
        return "\n".join(map(str, self.args))


class FormatError(UserError):
    """A stored file is of a format that this release does not know. It need not be damaged."""


def each(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """`map`, but it goes on after a mistake, so that one error can name them all."""
    results, mistakes = [], dict[str, None]()
    try:
        for item in items:
            try:
                results.append(work(item))
            except UserError as error:
                mistakes |= dict.fromkeys(error.args)
            if len(mistakes) >= MAX_MISTAKES:
                mistakes["There may be more mistakes after these."] = None
                break
    except UserError as error:  # From reading the items.
        mistakes |= dict.fromkeys(error.args)
    if mistakes:
        raise UserError(*mistakes)
    return results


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
    if mistakes := [*(message for alike in listed.values() for message in alike), *last]:
        raise UserError(*mistakes)
    return results
