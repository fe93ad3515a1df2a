"""What is known of one probe after training, and how several probes merge into one result."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torchmetrics import MetricCollection

from lightprobe.saved_probe import SavedProbe
from probes.metrics.bootstrap import resample

Point = dict[str, float]


class Baseline(NamedTuple):
    """What a trivial guess scores on one metric."""

    name: str
    metric: str
    value: float


@dataclass
class Outcome:
    metrics: dict[str, float] = field(default_factory=dict)
    resampled: dict[str, np.ndarray] = field(default_factory=dict)
    baselines: list[Baseline] = field(default_factory=list)
    curves: dict[str, list[Point]] = field(default_factory=dict)
    """A point's first entry is its place on the curve."""
    training: Point = field(default_factory=dict)
    flags: set[str] = field(default_factory=set)
    other_tests: dict[str, "Outcome"] = field(default_factory=dict)

    def add_scores(self, metrics: MetricCollection, groups: int, fold: int = 0) -> Self:
        scores = {name: float(x) for name, x in metrics.compute().items() if not x.isnan()}
        [resampled] = resample([metrics], groups, fold)
        self.metrics |= scores
        self.resampled |= {name: x for name, x in resampled.items() if name in scores}
        return self


@dataclass
class CellRun:
    """Everything that running a cell produced."""

    outcomes: dict[str | None, list[dict[str, Outcome]]] = field(default_factory=dict)
    """By control, None being the real thing; then by fold; then by head."""
    counts: Counter[str] = field(default_factory=Counter)
    test_sets: list[str] = field(default_factory=list)
    """A digest for each fold. Two cells with the same can be compared in pairs."""
    predictions: list[dict[str, Any]] = field(default_factory=list)
    repeated: list[float] = field(default_factory=list)
    """For each fold, the share of the test data that also occurs in training."""
    probe: SavedProbe | None = None
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))


def merge(outcomes: Sequence[Outcome], add_bits: bool = False) -> Outcome:
    """The mean over folds or heads. The heads of one task share a message, so their bits add."""

    def combine(name: str, values: list[Any]) -> Any:
        return sum(values) / (1 if add_bits and name.endswith("bits") else len(values))

    def merged(parts: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
        return {name: combine(name, values) for name, values in _gather(parts).items()}

    def curve(lines: list[list[Point]]) -> list[Point]:
        places = _gather({next(iter(point.values())): point for point in line} for line in lines)
        return [
            merged(points) | {next(iter(points[0])): place}
            for place, points in sorted(places.items())
        ]

    if len(outcomes) == 1:
        return outcomes[0]
    baselines = _gather({(b.name, b.metric): b.value for b in o.baselines} for o in outcomes)
    tests = _gather(outcome.other_tests for outcome in outcomes)
    result = Outcome(
        merged(outcome.metrics for outcome in outcomes),
        merged(outcome.resampled for outcome in outcomes),
        [Baseline(name, metric, combine(name, x)) for (name, metric), x in baselines.items()],
        {name: curve(lines) for name, lines in _gather(o.curves for o in outcomes).items()},
        {name: fmean(values) for name, values in _gather(o.training for o in outcomes).items()},
        set().union(*(outcome.flags for outcome in outcomes)),
        {name: merge(parts, add_bits) for name, parts in tests.items()},
    )
    uniform = next((b.value for b in result.baselines if b.name == "uniform_bits"), 0)
    for ratio, bits in (
        ("compression", "online_bits"),
        ("variational_compression", "variational_bits"),
    ):
        if result.metrics.get(bits):
            result.metrics[ratio] = uniform / result.metrics[bits]
    return result


def _gather(parts: Iterable[Mapping[Any, Any]]) -> dict[Any, list[Any]]:
    gathered: dict[Any, list[Any]] = {}
    for part in parts:
        for key, value in part.items():
            gathered.setdefault(key, []).append(value)
    return gathered
