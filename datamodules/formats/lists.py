"""A list that is written as text, in one field of a table."""

import ast
import json
import warnings
from typing import Any


def parse_list(text: str) -> list[Any] | None:
    """JSON, or the Python literal that pandas writes for a list. No code is run."""
    if not text.lstrip().startswith("["):
        return None if text.strip() else []
    for parse in (json.loads, _literal):
        try:
            return found if isinstance(found := parse(text), list) else None
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None


def _literal(text: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # About odd escapes.
        return ast.literal_eval(text.strip())
