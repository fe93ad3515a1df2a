"""Some texts for the terminal, with what is read and what is labelled lined up under them."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice

from rich.cells import cell_len, set_cell_size

from backbones.base import Backbone, Pieces
from backbones.text import Tokens
from lightprobe.tasks.base import Preview

MAX_SHOWN_WORDS = 40
MAX_SHOWN_CHARACTERS = 30
MAX_SHOWN_RUN = 24
"""Of a longer run of tokens that are all read, or all not, only the ends are shown."""

Column = Sequence[str]


def lined_up(
    preview: Preview, pieces: Mapping[str, Pieces], backbone: Backbone, count: int, width: int
) -> Iterator[str]:
    """Blocks of three lines: words, subwords and labels, or else tokens, marks and labels."""
    split = "train" if "train" in pieces else next(iter(pieces))
    subwords, labels = iter(pieces[split].of_words), iter(preview.labels)
    texts = preview.texts[split]
    is_word_list = all(len(text.words) == 1 and not text.tokens for text in texts)
    by_words: list[list[Column]] = [
        [*zip(text.words, map(" ".join, islice(subwords, n)), next(labels, [""] * n), strict=True)]
        for text in (texts if is_word_list else texts[:count])
        for n in [len(text.words)]
    ]
    if is_word_list:  # A spread of its words, in one row.
        by_words = [list(chain(*by_words[:: max(len(texts) // (4 * count or 1), 1)]))]
    for text, columns in zip(texts[:count], by_words, strict=False):
        if text.tokens and (reader := backbone.token_reader):
            marked = _by_tokens(text.tokens, reader.spell(text.tokens.ids), columns)
            yield from _wrapped(["token   ", "read    ", "label   "], marked, width)
        else:
            titles = ["word    ", "subwords", "label   "]
            yield from _wrapped(titles, columns[:MAX_SHOWN_WORDS], width)


def _by_tokens(tokens: Tokens, spelt: Sequence[str], words: Sequence[Column]) -> list[Column]:
    marks, labels = [""] * len(spelt), [""] * len(spelt)
    for (start, stop), (*_, label) in zip(tokens.of_words, words, strict=True):
        marks[start:stop], labels[start] = ["^"] * (stop - start), label.replace("…", "")
    edges = [n for n in range(len(spelt)) if n == 0 or marks[n] != marks[n - 1]]
    columns: list[Column] = []
    for start, stop in zip(edges, [*edges[1:], len(spelt)], strict=True):
        run = [(spelt[n], marks[n], labels[n]) for n in range(start, stop)]
        if (hidden := len(run) - MAX_SHOWN_RUN) > 1:
            run[MAX_SHOWN_RUN // 2 : -MAX_SHOWN_RUN // 2] = [(f"({hidden} more)", marks[start], "")]
        columns += [(token, mark * max(cell_len(token), 1), label) for token, mark, label in run]
    return columns


def _wrapped(titles: list[str], columns: Sequence[Column], width: int) -> Iterator[str]:
    lines = titles
    for column in columns:
        shown = [repr(x)[1:-1] if not x.isprintable() else x for x in column]
        size = min(max(map(cell_len, shown)), MAX_SHOWN_CHARACTERS)
        if cell_len(lines[0]) + size + 2 > width:
            yield "\n".join(map(str.rstrip, lines))
            lines = [" " * len(title) for title in titles]
        lines = [f"{a}  {set_cell_size(b, size)}" for a, b in zip(lines, shown, strict=True)]
    yield "\n".join(map(str.rstrip, lines))
