"""What is known of one probe after training, and how its predictions are written down."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor, nn
    from torchmetrics import MetricCollection

    from probes.metrics.folds import HeldOut


Point = dict[str, float]
Row = dict[str, object]


class Baseline(NamedTuple):
    """What a trivial guess scores on one metric."""

    name: str
    metric: str
    value: float


class Leak(NamedTuple):
    """How much of a test split training holds too, as shares of it."""

    copies: float = 0
    near_duplicates: float = 0
    """Texts that differ from a training text by a word or two, such as the `example`."""
    example: str = ""


class ScoredTexts(NamedTuple):
    """What a monitor made of some texts. The tensors are [texts]."""

    log_odds: Tensor
    is_positive: Tensor
    lengths: Tensor
    unit: str
    """Of the lengths."""


@dataclass
class Outcome:
    """The numbers and curves of one probe, as a score yields them.

    Its test, its solver and each score make one, and they add up to the probe's result. A score
    sets `metrics`, by name, and may set `baselines`, `curves`, `lower_bounds` and `lists`.
    """

    metrics: dict[str, float] = field(default_factory=dict)
    resampled: dict[str, np.ndarray] = field(default_factory=dict)
    baselines: list[Baseline] = field(default_factory=list)
    curves: dict[str, list[Point]] = field(default_factory=dict)
    """A point's first entry is its place on the curve."""
    training: Point = field(default_factory=dict)
    lower_bounds: list[str] = field(default_factory=list)
    """The metrics whose true values may be higher."""
    flags: set[str] = field(default_factory=set)
    other_tests: dict[str, Outcome] = field(default_factory=dict)
    predictions: Mapping[str, Tensor] = field(default_factory=dict)
    network: nn.Module | None = None
    units: dict[str, int] = field(default_factory=dict)
    """By metric, how many independent parts of the test set it rests on."""
    states: list[tuple[MetricCollection, int]] = field(default_factory=list)
    """The torchmetrics behind `resampled`, each with its count of groups, for pooling folds."""
    lists: dict[str, list[Row]] = field(default_factory=dict)
    """Findings that are no numbers, as JSON. Those of the first fold are stored and shown."""
    held_out: HeldOut | None = None
    """A fold's test scores, where they set the thresholds of the other fits."""
    scored: dict[str, ScoredTexts] = field(default_factory=dict)
    """A monitor's scores by split, kept until the thresholds of all the folds are known."""

    def add(self, other: Outcome) -> None:
        self.metrics |= other.metrics
        self.resampled |= other.resampled
        self.baselines += other.baselines
        self.curves |= other.curves
        self.training |= other.training
        self.lower_bounds += other.lower_bounds
        self.flags |= other.flags
        self.units |= other.units
        self.states += other.states
        self.lists |= other.lists
        self.scored |= other.scored

    def drop(self, metrics: Sequence[str]) -> None:
        self.baselines = [guess for guess in self.baselines if guess.metric not in metrics]
        for name in metrics:
            for by_metric in (self.metrics, self.resampled, self.units):
                by_metric.pop(name, None)

    def trim(self, keep_network: bool, keep_states: bool) -> None:
        """Let go of what is large, and would otherwise be held until the last fold ends."""
        self.network = self.network if keep_network else None
        self.states = self.states if keep_states else []
        for other in self.other_tests.values():
            other.states = []


def outcomes_of(tests: Sequence[MetricCollection], groups: int, fold: int = 0) -> list[Outcome]:
    """The scores of several probes on one test set of `groups`, with their bootstrap resamples."""
    # Configs are checked before torch loads.
    from probes.metrics.intervals import resample
    from probes.metrics.summed import SummedMetric, scores_of

    outcomes = []
    for metrics, resampled in zip(tests, resample(tests, groups, fold), strict=True):
        scores = scores_of(metrics)
        kept = {name: values for name, values in resampled.items() if name in scores}
        units = {
            name: metric.units(groups)
            for name, metric in metrics.items()
            if isinstance(metric, SummedMetric)
        }
        units = {name: units.get(name, groups) for name in kept}
        outcomes.append(Outcome(scores, kept, units=units, states=[(metrics, groups)]))
    return outcomes


Record = dict[str, object]
"""A line of `predictions.jsonl`."""


def rounded(probabilities: Tensor) -> list[float]:
    """[n], for a record. Significant digits, since the smallest still rank the surest answers."""
    return [float(f"{value:.5g}") for value in probabilities.tolist()]


def token_record(
    string: str, spans: Sequence[tuple[int, int]], scores: Tensor, weights: Tensor | None = None
) -> Record:
    """Each token's start and end in `shown`, its score, and any weight. Tensors are [tokens]."""
    columns = [rounded(column) for column in (scores, weights) if column is not None]
    tokens = [[*span, *numbers] for span, *numbers in zip(spans, *columns, strict=True)]
    return {"shown": string, "tokens": tokens}
