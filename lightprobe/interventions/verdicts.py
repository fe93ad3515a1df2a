"""Means with paired intervals, and the rules that turn an edit's numbers into a verdict."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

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


class Estimate(NamedTuple):
    value: float
    interval: Interval


class Means:
    """Means over a test set. Their intervals come from the same draws, so they are paired.

    `groups` [items] says what the bootstrap draws. NaN leaves an item out of one of the `values`.
    """

    def __init__(self, groups: np.ndarray, values: Mapping[Any, np.ndarray]) -> None:
        _, groups = np.unique(groups, return_inverse=True)
        count = int(groups.max()) + 1
        self._means: dict[Hashable, float] = {}
        self._units: dict[Hashable, int] = {}
        ratios = []
        for name, items in values.items():
            sums = np.bincount(groups, np.nan_to_num(items))
            sizes = np.bincount(groups, ~np.isnan(items))
            if sizes.any():
                self._means[name] = float(sums.sum() / sizes.sum())
                self._units[name] = int(np.count_nonzero(sizes))
                ratios.append(MetricCollection({"mean": Ratio()}))
                ratios[-1].update(torch.arange(count), *map(torch.from_numpy, (sums, sizes)))
        drawn = (scores["mean"] for scores in resample(ratios, count))
        self._resampled = dict(zip(self._means, drawn, strict=True))

    def __getitem__(self, name: Hashable) -> Estimate:
        return Estimate(self._means[name], interval(self._resampled[name], self._units[name]))

    def get(self, name: Hashable) -> Estimate | None:
        """None if the mean has no item."""
        return self[name] if name in self._means else None

    def difference(self, first: Hashable, second: Hashable) -> Estimate:
        """How far one mean lies above another."""
        value = self._means[first] - self._means[second]
        both = self._resampled[first], self._resampled[second]
        return Estimate(value, paired_difference(value, *both, self._units[first]).interval)


def as_json(estimates: Mapping[str, Estimate | None]) -> Measured:
    """Each value under its key, and all the intervals under `intervals`."""
    values = {key: found.value if found else None for key, found in estimates.items()}
    return values | {
        "intervals": {key: found.interval for key, found in estimates.items() if found}
    }


def in_bits(measured: Mapping[str, Any], key: str) -> str:
    """A number with its interval. Small ones get the places that they need."""
    size = abs(measured[key])
    places = 2 if size >= 1 else 3 if size >= 0.01 else 4
    low, high = measured["intervals"][key]
    return f"{measured[key]:z.{places}f} bits ({low:z.{places}f} to {high:z.{places}f})"
