"""Gold trees: checking HEAD columns, and the depths and distances that they imply."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from datamodules.formats.conllu import Sentence
from lightprobe.core.errors import UserError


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
