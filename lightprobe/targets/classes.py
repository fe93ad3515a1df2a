"""One of several classes."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from datamodules.vectors.examples import NO_TARGET
from lightprobe.config.schema import Config
from lightprobe.inference.positive import has_positive
from lightprobe.outcome import Baseline, Point
from lightprobe.targets.base import Data, Target
from probes import ClassifierProbe, Member, ProbeBank
from probes.modules.classifier import MAX_RANKED_CLASSES


class Classes(Target[Data]):
    def outputs(self, data: Data) -> int:
        return len(data.classes)

    def probe(self, members: Sequence[Member], data: Data) -> ProbeBank:
        return ClassifierProbe(members)

    def baselines(self, data: Data, head: int, split: str) -> list[Baseline]:
        train, test = (data.real_labels(name, head) for name in ("train", split))
        size, test = len(data.classes), test[test != NO_TARGET]
        counts = np.bincount(train[train != NO_TARGET], minlength=size)[:size]
        share = float((test == counts.argmax()).mean())
        # A label that training never saw costs a probe what the uniform code would.
        bits = -np.log2(np.append((counts + 0.5) / (counts + 0.5).sum(), 1 / size))
        return [
            Baseline("majority", "accuracy", share),
            Baseline("majority_f1", "f1_macro", 2 * share / (1 + share) / len(np.unique(test))),
            Baseline("frequencies", "log_loss", float(bits[test].mean())),
            *[Baseline("chance", "auroc", 0.5)] * (size <= MAX_RANKED_CLASSES),
        ]

    def best_headline(self, classes: Sequence[str]) -> str:
        return "auroc" if len(classes) == 2 else self.headline

    def calibrate(self, bank: ProbeBank, data: Data, config: Config) -> dict[int, Point]:
        if not (isinstance(bank, ClassifierProbe) and has_positive(config, data.classes)):
            return {}
        rate, is_paper = config.data.false_positive_rate, config.protocol == "paper"
        counts = bank.set_thresholds(data.val_dataloader(), rate, in_sample=is_paper)
        found: dict[int, Point] = {
            member: {"threshold_negatives": count} for member, count in counts.items()
        }
        for member, threshold in bank.thresholds.items():
            found[member]["threshold"] = threshold.log_odds
        return found

    def trivial_loss(self, data: Data, head: int) -> float:
        return math.log2(len(data.classes))

    def decode(self, outputs: Tensor, classes: Sequence[str]) -> list[str]:
        return [classes[index] for index in outputs.argmax(-1)]


def commonest(labels: np.ndarray) -> int:
    """A tie goes to the first class."""
    values, counts = np.unique(labels, return_counts=True)
    return int(values[counts.argmax()])
