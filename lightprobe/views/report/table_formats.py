"""One table as LaTeX, Markdown and CSV. Users' text stays text in each."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from lightprobe.metrics import number
from lightprobe.store.frames import csv_text
from lightprobe.views.text import printable

MAX_TABLES_OF_A_KIND = 8
_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    # At the start of a row, these would be read as options of the `\\` before it.
    "[": "{[}",
    "*": "{*}",
}
_NUMERIC = re.compile(r"[-\d.,±e ]*( to [-\d.,e]+)?")


@dataclass(frozen=True)
class ReportTable:
    name: str
    caption: str
    columns: list[str]
    rows: list[list[str]]
    is_prose: bool = False
    """Whether its cells are sentences, which must wrap."""

    @property
    def numeric(self) -> list[bool]:
        """Which columns align on the right."""
        return [all(map(_NUMERIC.fullmatch, column)) for column in zip(*self.rows, strict=True)]

    def latex(self) -> str:
        header, *body = (
            " & ".join(map(latex_text, row)) + r" \\" for row in (self.columns, *self.rows)
        )
        alignment = "".join("r" if is_numeric else "l" for is_numeric in self.numeric)
        if self.is_prose:
            alignment = rf"p{{{0.8 / len(self.columns):.3f}\linewidth}}" * len(self.columns)
        lines = [
            r"% Needs \usepackage{booktabs}. Scripts other than Latin need XeLaTeX or LuaLaTeX.",
            r"\begin{table*}",
            r"\centering\small",
            rf"\begin{{tabular}}{{{alignment}}}",
            *(r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"),
            rf"\caption{{{latex_text(self.caption)}}}",
            rf"\label{{tab:{self.name}}}",
            r"\end{table*}",
        ]
        return "\n".join(lines) + "\n"

    def markdown(self) -> str:
        header, *body = ([*map(_markdown_text, row)] for row in (self.columns, *self.rows))
        rule = ["---:" if right else "---" for right in self.numeric]
        lines = [f"| {' | '.join(row)} |" for row in (header, rule, *body)]
        return "\n".join([_markdown_text(self.caption), "", *lines]) + "\n"

    def csv(self) -> str:
        return csv_text(pd.DataFrame(self.rows, columns=self.columns))


def table_from(name: str, caption: str, rows: Sequence[dict[str, Any]]) -> Iterator[ReportTable]:
    """Nothing, if there are no rows. Columns with nothing in them are left out."""
    texts = [
        {key: number(value) for key, value in row.items() if pd.notna(value) and value != ""}
        for row in rows
    ]
    filled = {key for row in texts for key in row}
    columns = [key for key in dict.fromkeys(key for row in rows for key in row) if key in filled]
    if rows:
        body = [[row.get(key, "") for key in columns] for row in texts]
        yield ReportTable(name, caption, columns, body)


def latex_text(text: str) -> str:
    return printable(text).translate(str.maketrans(_LATEX))


def _markdown_text(text: str) -> str:
    # An underscore between two letters is never emphasis.
    return re.sub(r"[\\`*\[\]<>|&$~#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))
