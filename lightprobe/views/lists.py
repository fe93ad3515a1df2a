"""The lists that scores give, as the rows of a table."""

from collections.abc import Iterator, Mapping
from typing import Any

MAX_SHOWN_ROWS = 30


def shown_lists(results: Mapping[str, Any]) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """Each one's title, and its first rows. A list within a row becomes one text."""
    for name, rows in results.get("lists", {}).items():
        title = name.replace("_", " ").capitalize()
        if len(rows) > MAX_SHOWN_ROWS:
            title += f" (the first {MAX_SHOWN_ROWS} of {len(rows):,} in results.json)"
        yield title, [{k: _flat(x) for k, x in row.items()} for row in rows[:MAX_SHOWN_ROWS]]


def _flat(value: Any) -> Any:
    if type(value) is int:  # It names something, and takes no thousands' comma.
        return str(value)
    return " ".join(" · ".join(map(str, value)).split()) if isinstance(value, list) else value
