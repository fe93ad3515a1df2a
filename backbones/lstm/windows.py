"""A stream of word ids, cut into windows for truncated backpropagation through time."""

import math
from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader

from backbones.corpus import Corpus
from backbones.lstm.vocabulary import END, Vocabulary
from lightprobe.core.errors import UserError

PADDING = -100
WINDOWS_PER_PASSAGE = 4
SENTENCE_ENDS = (".", "!", "?", "。")


class Window(NamedTuple):
    """One step of training or evaluation."""

    inputs: Tensor
    """[time, batch]"""
    targets: Tensor
    """[time, batch]: the next word, or `PADDING`."""
    continues: bool
    """Whether each column goes on where the last window stopped, and so takes over its state."""


def read_stream(corpus: Corpus, vocabulary: Vocabulary) -> Tensor:
    """[tokens]: the ids of a text, with `<eos>` first and after each line."""
    ids = vocabulary.ids | {END: vocabulary.end}
    stream = array("q", [vocabulary.end])
    for words in corpus:
        stream.extend([ids.get(word, vocabulary.unknown) for word in words])
        if words[-1] != END:
            stream.append(vocabulary.end)
    if len(stream) == 1:
        raise UserError(f"{corpus.path} holds no words.")
    return torch.frombuffer(stream, dtype=torch.int64)


class TrainingWindows:
    """Passages of a few windows each, shuffled by torch's generator at every pass.

    A passage begins with a sentence and a zero state, because that is how a probe will read the
    model. One endless stream would show it a zero state only once per epoch.
    """

    def __init__(self, stream: Tensor, vocabulary: Vocabulary, batch_size: int, bptt: int) -> None:
        self.stream, self.batch_size, self.bptt = stream, batch_size, bptt
        self.length = min(WINDOWS_PER_PASSAGE * bptt, len(stream) - 1)
        ends = [vocabulary.end, *(vocabulary.ids.get(end, -1) for end in SENTENCE_ENDS)]
        is_end = np.isin(stream.numpy(), ends)
        sentences = np.flatnonzero(is_end[:-1] & ~is_end[1:]) + 1
        self.starts = torch.tensor(_passage_starts(sentences, len(stream), self.length))

    def __len__(self) -> int:
        return math.ceil(len(self.starts) / self.batch_size) * math.ceil(self.length / self.bptt)

    def __iter__(self) -> Iterator[Window]:
        # This is a generator, so the shuffle waits for the first step: after the epoch's seeding.
        for starts in self.starts[torch.randperm(len(self.starts))].split(self.batch_size):
            positions = starts + torch.arange(self.length)[:, None]
            yield from _cut(self.stream[positions], self.stream[positions + 1], self.bptt)


def evaluation_windows(stream: Tensor, batch_size: int, bptt: int) -> DataLoader:
    """Unbroken columns of text, in which every token but the first is a target exactly once."""
    padding = -(len(stream) - 1) % batch_size
    inputs = F.pad(stream[:-1], (0, padding)).view(batch_size, -1).T
    targets = F.pad(stream[1:], (0, padding), value=PADDING).view(batch_size, -1).T
    windows: Any = list(_cut(inputs, targets, bptt))
    return DataLoader(windows, batch_size=None)


def _passage_starts(sentences: np.ndarray, tokens: int, length: int) -> list[int]:
    """Cover the stream. Each passage goes back to the sentence that the one before cut short."""
    last = tokens - 1 - length
    starts = [min(1, last)]
    while starts[-1] < last:
        end = starts[-1] + length
        begun = sentences[: np.searchsorted(sentences, end, side="right")]
        start = int(begun[-1]) if len(begun) and begun[-1] > starts[-1] else end
        starts.append(min(start, last))
    return starts


def _cut(inputs: Tensor, targets: Tensor, bptt: int) -> Iterator[Window]:
    for start in range(0, len(inputs), bptt):
        yield Window(inputs[start : start + bptt], targets[start : start + bptt], start > 0)
