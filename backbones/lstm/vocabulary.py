"""The words of an LSTM, stored one to a line with the line number as the id."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

from lightprobe.core.errors import UserError
from lightprobe.core.lines import read_lines
from lightprobe.core.storage import atomic_write

UNKNOWN = "<unk>"
END = "<eos>"


class Vocabulary:
    """Words and their ids. The two special symbols are not words, and so are not in `ids`."""

    def __init__(self, tokens: Sequence[str]) -> None:
        self.tokens = tokens
        self.ids = {token: index for index, token in enumerate(tokens)}
        self.unknown = self.ids.pop(UNKNOWN)
        self.end = self.ids.pop(END)

    def __len__(self) -> int:
        return len(self.tokens)

    @classmethod
    def from_text(cls, lines: Iterable[list[str]], min_count: int, max_size: int) -> Self:
        """The commonest words of a text, in order of frequency."""
        counts = Counter(word for line in lines for word in line)
        del counts[UNKNOWN], counts[END]
        words = [word for word, count in counts.most_common(max_size - 2) if count >= min_count]
        return cls([UNKNOWN, END, *words])

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a `vocab.txt`."""
        lines = read_lines(path, encoding_option="iconv --from-code")
        tokens = [line.strip(" \t") for _, line in lines]
        while tokens and not tokens[-1]:
            tokens.pop()
        for symbol in (UNKNOWN, END):
            if symbol not in tokens:
                raise UserError(f"{path} has no line {symbol}. It must hold one word per line.")
        return cls(tokens)

    def write(self, path: Path) -> None:
        """Write a `vocab.txt`."""
        with atomic_write(path) as partial:
            partial.write_text("".join(f"{token}\n" for token in self.tokens), encoding="utf-8")

    def look_up(self, words: Iterable[str]) -> list[int]:
        """The id of each word, or that of `<unk>`."""
        return [self.ids.get(word, self.unknown) for word in words]
