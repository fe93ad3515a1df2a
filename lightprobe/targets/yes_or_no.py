"""A question with two answers, on which training is balanced."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from datamodules.base import ProbeDataModule
from datamodules.splitting import TUNING
from datamodules.vectors.examples import NO_TARGET
from lightprobe.config.schema import Config
from lightprobe.outcome import Baseline, Point
from lightprobe.targets.base import Target
from probes import BinaryProbe, Member, ProbeBank


class YesOrNo(Target[ProbeDataModule]):
    def __init__(self, headline: str) -> None:
        self.headline = headline

    def outputs(self, data: ProbeDataModule) -> int:
        return 1

    def probe(self, members: Sequence[Member], data: ProbeDataModule) -> BinaryProbe:
        return BinaryProbe(members)

    def baselines(self, data: ProbeDataModule, head: int, split: str) -> list[Baseline]:
        labels, sampled = data.real_labels(split, head), data.splits[split].weights
        weights = np.where(labels, labels != NO_TARGET, 1 if sampled is None else sampled)
        yes = float(np.average(labels, weights=weights))
        no = 1 - yes
        return [
            Baseline("always_yes", "f1_positive", 2 * yes / (1 + yes)),
            Baseline("chance", "average_precision", yes),
            Baseline("always_no", "f1_weighted", no * 2 * no / (1 + no)),
            Baseline("coin", "f1_macro", yes / (2 * yes + 1) + no / (2 * no + 1)),
            Baseline("majority", "accuracy", max(yes, no)),
            Baseline("chance_auroc", "auroc", 0.5),
        ]

    def trivial_loss(self, data: ProbeDataModule, head: int) -> float:
        return 1

    def decode(self, outputs: Tensor, classes: Sequence[str]) -> list[bool]:
        return (outputs.squeeze(-1) > 0).tolist()


class RareYes(YesOrNo):
    """Its test is not balanced, so one half is the wrong threshold, and dev gives a better."""

    def calibrate(self, bank: ProbeBank, data: ProbeDataModule, config: Config) -> dict[int, Point]:
        if not (TUNING in data.splits and isinstance(bank, BinaryProbe)):
            return {}
        bank.tune_thresholds(data.evaluation[TUNING])
        return {member: {"tuned_threshold": own} for member, own in bank.thresholds.items()}

    def misleading_on(self, split: str) -> Sequence[str]:
        return ["f1_tuned"] * (split == "balanced")

    def baselines(self, data: ProbeDataModule, head: int, split: str) -> list[Baseline]:
        always_yes, *others = super().baselines(data, head, split)
        return [always_yes, *others, always_yes._replace(metric="f1_tuned")]
