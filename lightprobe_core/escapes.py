"""Users' text stays text in a terminal: its escape codes are spelt out, and never obeyed."""

from typing import Any
from unicodedata import category

from rich.console import Console
from rich.text import Text


def spelt_out(text: str) -> str:
    """With control characters as Python writes them. Tabs and line feeds stay."""
    return "".join(
        repr(mark)[1:-1] if category(mark) in ("Cc", "Cs") and mark not in "\t\n" else mark
        for mark in text
    )


class TextConsole(Console):
    """Every string that it prints, alone or in a table, is spelt out."""

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(spelt_out(text), **options)
