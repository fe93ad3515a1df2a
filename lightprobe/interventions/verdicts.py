"""Whether an edit shows that the model uses a label, and by which rule."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from torchmetrics import MetricCollection

from lightprobe.interventions.base import Measured
from probes.metrics.intervals import interval, paired_difference, resample
from probes.metrics.summed import Ratio

Interval = Sequence[float]

TIMES_CHANCE = 2
"""The controls are a few draws, and an interval covers only the test texts. Hence this margin."""
MIN_BITS = 0.001
"""A smaller effect is none."""


class Judgement(NamedTuple):
    verdict: Literal["used", "not used", "unclear", "reversed"]
    reason: str
    """A sentence that gives the rule which decided."""


def judge(
    effect: float, interval: Interval, chance: float, above: Mapping[str, Interval]
) -> Judgement:
    """All in bits. `above` has, by each control's description, the paired interval over it."""
    low, high = interval
    bar = max(TIMES_CHANCE * chance, MIN_BITS)
    origin = "twice chance" if bar > MIN_BITS else "the least that counts"
    clear = f"{bar:.3g} bits ({origin})"
    if low <= 0 and high > bar:
        reason = f"The interval holds both no effect and a clear one, of over {clear}."
        return Judgement("unclear", reason)
    if effect > bar:
        for control, (least, _) in above.items():
            if least <= 0:
                reason = f"The paired interval does not put the effect above that of {control}."
                return Judgement("unclear", reason)
        reason = f"The effect is over {clear}, and its paired interval lies above every control."
        return Judgement("used", reason)
    if high > bar:
        reason = f"The effect is at most {clear}, but its interval does not rule out more."
        return Judgement("unclear", reason)
    if effect > max(chance, MIN_BITS):
        return Judgement("unclear", f"The effect is above chance, but at most {clear}.")
    size = "chance" if effect <= chance else f"{MIN_BITS} bits"
    reason = f"The effect is at most {size}, and its interval rules out one of over {clear}."
    return Judgement("not used", reason)


def judge_either_way(
    effect: float, interval: Interval, chance: float, above: Mapping[str, Interval]
) -> Judgement:
    """For an edit with a direction, where a clear effect against it is an effect too."""
    towards = judge(effect, interval, chance, above)
    below = {control: (-high, -low) for control, (low, high) in above.items()}
    against = judge(-effect, (-interval[1], -interval[0]), chance, below)
    if against.verdict == "not used" or (effect >= 0 and towards.verdict != "not used"):
        return towards
    reason = f"Counted against the direction, {against.reason[0].lower()}{against.reason[1:]}"
    return Judgement("reversed" if against.verdict == "used" else "unclear", reason)


class Estimates:
    """`groups` [items] says what the bootstrap draws. NaN leaves an item out of one mean."""

    def __init__(self, groups: np.ndarray, values: Mapping[str, np.ndarray]) -> None:
        _, groups = np.unique(groups, return_inverse=True)
        count = int(groups.max()) + 1
        self.means: dict[str, float] = {}
        self._units: dict[str, int] = {}
        ratios = []
        for name, own in values.items():
            sums, sizes = (np.bincount(groups, x) for x in (np.nan_to_num(own), ~np.isnan(own)))
            if sizes.any():
                self.means[name] = float(sums.sum() / sizes.sum())
                self._units[name] = int(np.count_nonzero(sizes))
                ratios.append(MetricCollection({"mean": Ratio()}))
                ratios[-1].update(torch.arange(count), *map(torch.from_numpy, (sums, sizes)))
        drawn = (own["mean"] for own in resample(ratios, count))
        self._resampled = dict(zip(self.means, drawn, strict=True))

    def stored(self, keys: Mapping[str, str]) -> Measured:
        """Under each key, the mean that it names, or None if that has no item; and `intervals`."""
        intervals = {
            key: interval(self._resampled[name], self._units[name])
            for key, name in keys.items()
            if name in self.means
        }
        return {key: self.means.get(name) for key, name in keys.items()} | {"intervals": intervals}

    def difference(self, first: str, second: str) -> tuple[float, list[float]]:
        """How far one mean lies above another, and the paired interval of that."""
        value = self.means[first] - self.means[second]
        both = self._resampled[first], self._resampled[second]
        return value, paired_difference(value, *both, self._units[first]).interval

    def add_difference(self, measured: Measured, key: str, first: str, second: str) -> list[float]:
        """Store a `difference`, and return its interval."""
        value, bounds = self.difference(first, second)
        measured[key], measured["intervals"][key] = value, bounds
        return bounds
