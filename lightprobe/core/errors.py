"""The exception that stands for a user's mistakes, and gathering several into it."""

from collections.abc import Callable, Iterable
from typing import TypeVar

MAX_MISTAKES = 20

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
