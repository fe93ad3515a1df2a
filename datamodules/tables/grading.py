"""Whether a reply holds a gold answer: as whole words, with case and punctuation ignored."""

import re
from collections.abc import Iterable
from unicodedata import category, normalize

from datamodules.tables.rows import UNSPACED

# A number's sign and decimal point are no punctuation: -5 and 5.5 do not hold 5.
_NUMBER = re.compile(r"((?<![\w.])-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)*)")
_UNSPACED = re.compile(f"[{UNSPACED}]")


def is_correct(reply: str, answers: Iterable[str]) -> bool:
    """Punctuation may part words or not, so "France's" holds France, and "U.S.A." holds USA."""
    spellings = [f" {words_of(reply, mark)} " for mark in (" ", "")]
    wanted = {words_of(answer, mark) for answer in answers for mark in (" ", "")} - {""}
    return any(f" {words} " in spelling for words in wanted for spelling in spellings)


def words_of(text: str, mark: str = " ") -> str:
    """In lower case, with one space between each two, and `mark` in place of punctuation."""
    parts = _NUMBER.split(normalize("NFKC", text).casefold().replace("\N{MINUS SIGN}", "-"))
    parts[::2] = ["".join(_plain(character, mark) for character in part) for part in parts[::2]]
    parts[1::2] = [re.sub(r",|\.0+$", "", number) for number in parts[1::2]]
    return " ".join("".join(parts).split())


def _plain(character: str, mark: str) -> str:
    """A symbol is a word of its own. So is each character of a script that has no spaces."""
    kind = category(character)[0]
    if kind == "P":
        return mark
    return f" {character} " if kind == "S" or _UNSPACED.match(character) else character
