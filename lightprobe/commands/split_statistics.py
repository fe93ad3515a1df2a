"""The sizes of a task's splits, and what in them would weaken a score."""

from collections.abc import Iterator, Mapping
from typing import Any

from backbones.base import Pieces
from lightprobe.tasks.base import Preview
from lightprobe.views.warnings.rules import (
    FEW_TEST_ITEMS,
    MANY_UNKNOWN,
    MUCH_REPEATED,
)


def split_row(split: str, preview: Preview, pieces: Pieces | None) -> dict[str, Any]:
    texts, read = preview.texts[split], pieces if preview.tokens is None else None
    sizes = [len(text.words) for text in texts]
    counts = {"words": sum(sizes), "longest": max(sizes)}
    per_word = {
        "subwords per word": f"{sum(map(len, read.of_words)) / sum(sizes):.2f}" if read else ""
    }
    if read and any(text.tokens for own in preview.texts.values() for text in own):
        lengths = [len(text.tokens.ids) if text.tokens else len(text.words) for text in texts]
        counts = {"tokens read": sum(map(len, read.of_words)), "longest": max(lengths)}
        per_word = {}
    compared = split != "train" and "train" in preview.texts
    return {
        "split": split,
        "texts": len(sizes),
        **counts,
        **per_word,
        "unknown": f"{read.counts['unknown_words'] / sum(sizes):.1%}" if read else "",
        "past the window": read.counts["windowed_texts"] if read else "",
        "also in train": f"{_overlap(preview, split):.1%}" if compared else "",
    }


def _overlap(preview: Preview, split: str) -> float:
    """The share of a split's words that lie in texts which training holds too."""
    spell = str.casefold if preview.ignores_case else str
    train, own = (
        [
            text.tokens.ids if text.tokens else (*map(spell, text.words),)
            for text in preview.texts[s]
        ]
        for s in ("train", split)
    )
    known = set(train)
    return sum(len(words) for words in own if words in known) / sum(map(len, own))


def split_warnings(preview: Preview, pieces: Mapping[str, Pieces]) -> Iterator[str]:
    for split, own in pieces.items():
        if (unknown := own.counts["unknown_words"] / len(own.of_words)) > MANY_UNKNOWN:
            yield f"The model does not know {unknown:.0%} of the words in {split}."
    for split in preview.texts:
        if split != "train" and "train" in preview.texts:  # noqa: SIM102
            if (share := _overlap(preview, split)) > MUCH_REPEATED:
                yield f"{share:.0%} of {split} also occurs in train."
    if len(preview.texts.get("test", ())) in range(1, FEW_TEST_ITEMS):
        yield f"The test set has only {len(preview.texts['test'])} texts, so scores will be rough."
