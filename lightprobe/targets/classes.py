"""One of several classes."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from datamodules.vectors.examples import NO_TARGET
from lightprobe.outcome import Baseline
from lightprobe.targets.base import Data, Target
from probes import ClassifierProbe, Member, ProbeBank


class Classes(Target[Data]):
    def outputs(self, data: Data) -> int:
        return len(data.classes)

    def probe(self, members: Sequence[Member], data: Data) -> ProbeBank:
        return ClassifierProbe(members)

    def baselines(self, data: Data, head: int, split: str) -> list[Baseline]:
        train, test = (data.real_labels(name, head) for name in ("train", split))
        guess = commonest(train[(train != NO_TARGET) & (train < len(data.classes))])
        return [Baseline("majority", "accuracy", float((test[test != NO_TARGET] == guess).mean()))]

    def trivial_loss(self, data: Data, head: int) -> float:
        return math.log2(len(data.classes))

    def decode(self, outputs: Tensor, classes: Sequence[str]) -> list[str]:
        return [classes[index] for index in outputs.argmax(-1)]


def commonest(labels: np.ndarray) -> int:
    """Classes are numbered in sorted order, so a tie goes to the first in the alphabet."""
    values, counts = np.unique(labels, return_counts=True)
    return int(values[counts.argmax()])
