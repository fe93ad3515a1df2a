"""Means over a test set with their intervals, all from the same draws, so that they are paired."""

from collections.abc import Mapping

import numpy as np
import torch
from torchmetrics import MetricCollection

from lightprobe.interventions.base import Measured
from probes.metrics.intervals import interval, paired_difference, resample
from probes.metrics.summed import Ratio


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
