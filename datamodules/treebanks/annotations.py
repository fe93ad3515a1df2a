"""What a sentence is labelled with: a tag for each word, spans of words, or a tree."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from datamodules.formats.conllu import Sentence
from lightprobe_core.errors import UserError

UNLABELLED = "_"

Annotation = Callable[[Sentence], Sequence[str]]
"""One label for each word of a sentence. `_` leaves a word out."""


def feature(name: str) -> Annotation:
    """The value of one morphological feature, such as Number, on the words that have it."""
    return lambda sentence: [features_of(feats).get(name, UNLABELLED) for feats in sentence.feats]


def features_of(feats: str) -> dict[str, str]:
    return dict(pair.split("=", 1) for pair in feats.split("|") if "=" in pair)


def relations(sentence: Sentence) -> list[str]:
    """Universal relations, without subtypes. The root has no head, and so no label."""
    pairs = zip(sentence.heads, sentence.deprels, strict=True)
    return [UNLABELLED if head == "0" else deprel.partition(":")[0] for head, deprel in pairs]


OUTSIDE = "O"

Span = tuple[int, int, str]
"""A half-open range of words, and its type."""

_TAG = re.compile(r"([BIMELSU])(?:[-_](.+))?")


def fits_scheme(tag: str) -> bool:
    """Whether it is a tag of BIO, IOB1, BIOES, BILOU or BMES."""
    return tag == OUTSIDE or bool(_TAG.fullmatch(tag))


def marks_spans(tags: Collection[str]) -> bool:
    """Bare letters, such as S and O for subject and object, need a B and an I among them."""
    has_types = any(len(tag) > 1 for tag in tags)
    return all(map(fits_scheme, tags)) and (has_types or {"B", "I"} <= set(tags))


def spans_of(tags: Sequence[str]) -> set[Span]:
    """As conlleval reads them: an `I-` that continues nothing opens a span."""
    spans: list[Span] = []
    open_type = None
    for index, tag in enumerate(tags):
        if not (match := _TAG.fullmatch(tag)):
            open_type = None
            continue
        place, kind = match[1], match[2] or ""
        start = spans.pop()[0] if place in "IMEL" and kind == open_type else index
        spans.append((start, index + 1, kind))
        open_type = kind if place in "BIM" else None
    return set(spans)


@dataclass(frozen=True)
class Tree:
    heads: list[int]
    """Each word's head, counted from 0. The root's is -1."""
    top_down: list[int]
    """The words in an order that puts every head before its dependents."""

    @cached_property
    def depths(self) -> np.ndarray:
        """[n]: edges from the root."""
        depths = [0] * len(self.heads)
        for word in self.top_down[1:]:
            depths[word] = depths[self.heads[word]] + 1
        return np.array(depths)

    @cached_property
    def distances(self) -> np.ndarray:
        """[n, n]: edges between each two words."""
        rank = np.argsort(self.top_down)
        distances = np.zeros((len(rank), len(rank)), dtype=np.int16)
        # Every path from a word to one placed before it leads through its head.
        for placed, word in enumerate(self.top_down[1:], start=1):
            row = distances[rank[self.heads[word]], :placed] + 1
            distances[placed, :placed] = distances[:placed, placed] = row
        return distances[rank][:, rank]


def read_tree(sentence: Sentence) -> Tree:
    """The sentence's tree, or an error that names the line which keeps it from being one."""
    count = len(sentence.words)
    dependents: list[list[int]] = [[] for _ in range(count + 1)]
    for word, head in enumerate(sentence.heads):
        if not (head.isdecimal() and len(head) < 10 and int(head) <= count):
            raise UserError(
                f"{sentence.where(word)}: HEAD is {head[:40]!r}, and a tree task needs a number "
                f"from 0 to {count}."
            )
        dependents[int(head)].append(word)
    if len(dependents[0]) > 1:
        raise UserError(f"{sentence.where(dependents[0][1])}: a second root (HEAD 0).")
    top_down = dependents[0]
    for word in top_down:
        top_down.extend(dependents[word + 1])
    if len(top_down) < count:
        lost = min(set(range(count)).difference(top_down))
        raise UserError(f"{sentence.where(lost)}: the HEADs form a cycle and reach no root.")
    return Tree([int(head) - 1 for head in sentence.heads], top_down)
