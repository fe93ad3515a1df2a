"""How the outcomes of several subtasks or folds become one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import TypeVar

import numpy as np

from lightprobe.outcome import Baseline, Outcome, Point, outcomes_of
from lightprobe.store.definitions import Definitions
from probes.metrics.folds import pool

CHOICES = ("penalty", "threshold", "threshold_negatives", "tuned_threshold")
"""A mean of these is none that any probe has, so they are the saved probe's first subtask's."""

Key = TypeVar("Key")
Value = TypeVar("Value")
Number = TypeVar("Number", float, np.ndarray)


def merge(outcomes: Sequence[Outcome], defined: Definitions, of_subtasks: bool = False) -> Outcome:
    """The mean, apart from what the definitions say adds up over subtasks or is a ratio."""
    if len(outcomes) == 1:
        return outcomes[0]

    def adds(metric: str) -> bool:
        return of_subtasks and defined.metric(metric).adds_over_heads

    def curve(name: str, lines: list[list[Point]]) -> list[Point]:
        summed = (
            defined.curves[name].adds_over_heads if of_subtasks and name in defined.curves else ()
        )
        places = _gather({next(iter(point.values())): point for point in line} for line in lines)
        return [
            _combined(points, summed.__contains__) | {next(iter(points[0])): place}
            for place, points in sorted(places.items())
        ]

    baselines = _combined(
        map(_baselines_by_key, outcomes),
        lambda key: adds(key[1]),
    )
    tests = _gather(outcome.other_tests for outcome in outcomes)
    result = Outcome(
        _combined((outcome.metrics for outcome in outcomes), adds),
        _combined((outcome.resampled for outcome in outcomes), adds),
        [Baseline(*key, value) for key, value in baselines.items()],
        {
            name: curve(name, lines)
            for name, lines in _gather(part.curves for part in outcomes).items()
        },
        {
            name: fmean(values)
            for name, values in _gather(part.training for part in outcomes).items()
        },
        list(dict.fromkeys(name for outcome in outcomes for name in outcome.lower_bounds)),
        set().union(*(outcome.flags for outcome in outcomes)),
        {name: merge(parts, defined, of_subtasks) for name, parts in tests.items()},
    )
    for name, lists in _gather(outcome.lists for outcome in outcomes).items():
        result.lists[name] = [row for rows in lists for row in rows] if of_subtasks else lists[0]
    first = outcomes[0].training
    result.training |= {name: first[name] for name in CHOICES if name in first}
    units = _gather(outcome.units for outcome in outcomes).items()
    result.units = {name: max(counts) if of_subtasks else sum(counts) for name, counts in units}
    for name in result.metrics:
        if (ratio := defined.metric(name).ratio_of) and (below := result.metrics[ratio[1]]):
            above = next(guess.value for guess in result.baselines if guess.name == ratio[0])
            result.metrics[name] = above / below
    return result


def pooled(folds: Sequence[Outcome], defined: Definitions) -> Outcome:
    """One subtask's folds, with their tests scored as one, since a fold may be too small."""
    result = merge(folds, defined)
    rows = [len(next(iter(fold.predictions.values()))) for fold in folds]
    weighted = _gather(
        {key: (value, size) for key, value in _baselines_by_key(fold).items()}
        for fold, size in zip(folds, rows, strict=True)
    )
    result.baselines = [
        guess._replace(value=fmean(*zip(*weighted[guess.name, guess.metric], strict=True)))
        if any(guess.metric in fold.resampled for fold in folds)
        else guess
        for guess in result.baselines
    ]
    for states in zip(*(fold.states for fold in folds), strict=True):
        metrics, groups = pool(states)
        [whole] = outcomes_of([metrics], groups)
        result.add(whole)
    return result


def _baselines_by_key(outcome: Outcome) -> dict[tuple[str, str], float]:
    return {(name, metric): value for name, metric, value in outcome.baselines}


def _combined(
    parts: Iterable[Mapping[Key, Number]], adds: Callable[[Key], bool]
) -> dict[Key, Number]:
    return {
        key: sum(values[1:], values[0]) / (1 if adds(key) else len(values))
        for key, values in _gather(parts).items()
    }


def _gather(parts: Iterable[Mapping[Key, Value]]) -> dict[Key, list[Value]]:
    gathered: dict[Key, list[Value]] = {}
    for part in parts:
        for key, value in part.items():
            gathered.setdefault(key, []).append(value)
    return gathered
