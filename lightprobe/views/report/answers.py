"""A classifier's stored predictions, as one answer for each row or word."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from datamodules.treebanks.annotations import UNLABELLED

MAX_TEXT = 160
CONTEXT_WORDS = 6


class Answer(NamedTuple):
    text: str
    """A marked part or a tagged word stands in square brackets."""
    gold: str
    predicted: str
    probability: float
    """Of the predicted class."""

    @property
    def is_right(self) -> bool:
        return self.gold == self.predicted


def answers_of(lines: Iterable[Mapping[str, Any]]) -> Iterator[Answer]:
    """None for records that hold no probability of a class."""
    for line in lines:
        sure = line.get("probability")
        if isinstance(sure, float) and "text" in line:
            yield Answer(
                _marked(line["text"], *line["span"]), line["gold"], line["predicted"], sure
            )
        elif isinstance(sure, list) and "words" in line:
            words = line["words"]
            for n, own in enumerate(zip(line["gold"], line["predicted"], sure, strict=True)):
                if own[0] != UNLABELLED:
                    before, after = (
                        words[max(n - CONTEXT_WORDS, 0) : n],
                        words[n + 1 :][:CONTEXT_WORDS],
                    )
                    yield Answer(" ".join([*before, f"[{words[n]}]", *after]), *own)


def _marked(text: str, start: int, end: int) -> str:
    if (start, end) != (0, len(text)):
        first = max(start - MAX_TEXT // 3, 0)
        text = f"{'…' * (first > 0)}{text[first:start]}[{text[start:end]}]{text[end:]}"
    return text if len(text) <= MAX_TEXT else f"{text[: MAX_TEXT - 1]}…"
