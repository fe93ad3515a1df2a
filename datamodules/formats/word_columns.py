"""Files with a word and its tags on each line, and a blank line after each sentence."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path

from datamodules.formats.delimited import USUAL_NAME, Line
from datamodules.formats.sheets import positions
from lightprobe_core.errors import UserError, each_line

NEW_DOCUMENT = "-DOCSTART-"

_ALL_QUOTED = re.compile(r'("([^"\t]|"")*"(\t|$))*')
_ID = re.compile(r"\d{1,9}")
_SETTING = re.compile(r"#+ ?[\w. -]+ = ")
_REMARK = re.compile(r"#( |#|$|\S+=)")


@dataclass(frozen=True)
class WordColumns:
    names: list[str]
    """From a header, or else the positions."""
    sentences: list[list[Line]]

    def column(self, index: int) -> list[str]:
        return [fields[index] for lines in self.sentences for _, fields in lines]

    @property
    def is_numbered(self) -> bool:
        """Whether the first column counts the words, in each sentence or through the file."""
        firsts = [[fields[0] for _, fields in lines] for lines in self.sentences]
        if len(self.names) < 2 or not all(map(_ID.fullmatch, self.column(0))):
            return False
        return all(
            int(later) == int(earlier) + 1 for ids in firsts for earlier, later in pairwise(ids)
        )


def read_word_columns(path: Path, lines: Sequence[str], asked: Sequence[str]) -> WordColumns:
    """`asked` are names that would make the first line a header.

    A word may begin with `#`, as a hashtag does. So a comment comes before a sentence's first word.
    """
    if all(map(_ALL_QUOTED.fullmatch, lines)):
        lines = ["\t".join(row) for row in csv.reader(lines, delimiter="\t")]
    filled = [line for line in lines if line.strip(" \t") and not line.startswith("#")]
    tabs = 2 * sum("\t" in line.strip() for line in filled) > len(filled)
    widths = Counter(len(_fields(line, tabs)) for line in filled)
    width = max(widths, key=widths.__getitem__, default=0)
    sentences = list(_sentences(lines, tabs, width))

    def check(line: Line) -> None:
        if len(line[1]) != width:
            raise UserError(
                f"{path}, line {line[0]}: {len(line[1])} columns, where other lines have {width}. "
                "Expected a word and its tag on each line, and a blank line after each sentence."
            )

    each_line(check, chain.from_iterable(sentences))
    names = positions(width)
    if sentences and _is_header(sentences[0][0][1], asked):
        _, names = sentences[0].pop(0)
    if not any(sentences):
        raise UserError(f"{path} holds no sentences.")
    return WordColumns(names, list(filter(None, sentences)))


def _fields(line: str, tabs: bool) -> list[str]:
    """Only a plain space separates: a word may be, or hold, any other."""
    if tabs and "\t" in line:
        return [field.strip(" ") for field in line.rstrip(" \t").split("\t")]
    return re.split(r"[ \t]+", line.strip(" \t"))


def _sentences(lines: Sequence[str], tabs: bool, width: int) -> Iterator[list[Line]]:
    words: list[Line] = []
    for number, line in enumerate(lines, start=1):
        fields = _fields(line, tabs)
        if not line.strip() or fields[0] == NEW_DOCUMENT:
            yield from [words] if words else []
            words = []
        elif words or not _is_comment(line, tabs, len(fields) == width):
            words.append((number, fields))
    yield from [words] if words else []


def _is_comment(line: str, tabs: bool, fits: bool) -> bool:
    if fits and (not tabs or "\t" in line):
        return bool(_SETTING.match(line))
    return bool(_REMARK.match(line) or line.startswith("#\t"))


def _is_header(fields: Sequence[str], asked: Sequence[str]) -> bool:
    named = {name.casefold() for name in asked if not name.isdecimal()}
    is_named = len(named) > 1 and named <= {field.casefold() for field in fields}
    return is_named or sum(1 for field in fields if USUAL_NAME.fullmatch(field)) > 1
