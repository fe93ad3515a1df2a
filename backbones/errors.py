"""Other code's failures, as messages for the user."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lightprobe_core.errors import UserError

__all__ = ["UserError", "cause_of", "writing_to"]


def cause_of(error: BaseException) -> str:
    """The first line of its message, or else its type."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def writing_to(out: Path) -> Iterator[None]:
    """Within this, a failure of the file system is a `UserError` that names `out`."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write to {out}: {error.strerror or error}.") from None
