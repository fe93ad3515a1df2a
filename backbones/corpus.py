"""Plain text to words, for pretraining."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from lightprobe_core.lines import read_lines

# WikiText writes `1 @,@ 000`, `well @-@ known` and `don 't`, which no treebank does.
_WIKITEXT_GAP = re.compile(r" @([-,.])@ |(?<=n) (?='t\b)")
_EMOJI = "\U0001f000-\U0001faff"


@dataclass(frozen=True)
class Corpus:
    """The words of each line that has any. Every pass reads the file again."""

    path: Path
    encoding: str = "utf-8"
    tokenized: bool = False
    """Whether to split at whitespace only."""

    def __iter__(self) -> Iterator[list[str]]:
        split = str.split if self.tokenized else split_words
        for _, line in read_lines(self.path, self.encoding, "--encoding"):
            if words := split(line):
                yield words


def split_words(line: str) -> list[str]:
    """Split punctuation and English clitics from words, much as the English treebanks do."""
    return _word_pattern().findall(_WIKITEXT_GAP.sub(r"\1", line))


def word_spans(text: str) -> list[tuple[int, int]]:
    """The half-open character range of each word of running text."""
    return [match.span() for match in _word_pattern().finditer(text)]


@cache
def _word_pattern() -> re.Pattern[str]:
    # Letters are defined by exclusion, because `\w` would cut words at combining marks.
    marks = "".join(c for c in map(chr, range(0x10000)) if unicodedata.category(c)[0] in "PS")
    letter = rf"[^\s{re.escape(marks)}{_EMOJI}]"
    return re.compile(
        rf"""
          <unk> | <eos>
        | (?:[A-Za-z]\.){{2,}} | (?:Mrs?|Ms|Dr|St|Jr)\.    # U.S.  Mr.
        | \d+(?:[.,:]\d+)+                                 # 1,000.5  9:30
        | [A-Za-z]+(?=n['’]t\b) | n['’]t\b                 # do n't
        | ['’](?:s|m|d|re|ve|ll)\b                         # it 's
        | {letter}+
        | \.+ | -+ | \S
        """,
        re.VERBOSE,
    )
