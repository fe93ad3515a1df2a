"""What a result's names mean. It is stored with them, so that no view needs a run's plugins."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Self, TypeVar

from lightprobe.config import registry
from lightprobe.metrics import Curve, Metric, written
from lightprobe.store.result import Result, StoredDefinitions

Kind = TypeVar("Kind", Metric, Curve)


@dataclass(frozen=True)
class Definitions:
    metrics: dict[str, Metric]
    curves: dict[str, Curve]
    tasks: dict[str, str]
    scores: dict[str, str]
    """Their descriptions."""

    @classmethod
    def registered(cls, task: str, score_names: Sequence[str]) -> Self:
        scores = registry.scores_of(score_names)
        entry = registry.TASKS.get(task)
        return cls(
            registry.METRICS
            | {metric.name: metric for score in scores.values() for metric in score.metrics},
            {curve.name: curve for score in scores.values() for curve in score.curves},
            {task: entry.description if entry else task},
            {name: score.description or name for name, score in scores.items()},
        )

    @classmethod
    def stored_in(cls, *results: Result) -> Self:
        """All that these results define."""
        defined = cls({}, {}, {}, {})
        for stored in (result.definitions for result in results):
            defined.metrics.update(_typed(Metric, stored.metrics))
            defined.curves.update(_typed(Curve, stored.curves))
            defined.tasks.update(stored.tasks)
            defined.scores.update(stored.scores)
        hidden = [_passed_over(metric, results) for metric in defined.metrics.values()]
        for name in filter(None, hidden):
            defined.metrics[name] = replace(defined.metrics[name], shown="nowhere")
            if not any(curve.detail_of == name for curve in defined.curves.values()):
                defined.curves.pop(name, None)
        return defined

    def to_store(
        self, metrics: Container[str], curves: Container[str], loss_unit: str
    ) -> StoredDefinitions:
        """Of the metrics and curves, only those that are named."""
        return StoredDefinitions(
            metrics={name: asdict(self.metrics[name]) for name in self.metrics if name in metrics},
            curves={name: asdict(self.curves[name]) for name in self.curves if name in curves},
            tasks=self.tasks,
            scores=self.scores,
            loss_unit=loss_unit,
        )

    def metric(self, name: str) -> Metric:
        """One that nothing describes is a mean, of which more is better."""
        return self.metrics.get(name) or Metric(name, shown="in_run")

    def shown(self, *places: str) -> list[Metric]:
        return [metric for metric in self.metrics.values() if metric.shown in places]

    def direction(self, names: Iterable[str]) -> str:
        """A sentence for a table of these metrics, or nothing if higher is better for all."""
        lower = [
            metric.label or written(metric.name)
            for metric in map(self.metric, dict.fromkeys(names))
            if metric.lower_is_better and metric.shown != "nowhere"
        ]
        return f"Lower is better for: {', '.join(lower)}." if lower else ""


def _passed_over(metric: Metric, results: Sequence[Result]) -> str | None:
    """Which of a metric and its `may_repeat` is not shown for these results, if either."""
    name, plain = metric.name, metric.may_repeat
    if not plain:
        return None
    scores = [result.metrics for result in results]
    if all(score[name] == score.get(plain) for score in scores if name in score):
        return name
    is_replaced = [
        name in result.metrics and result.is_sound for result in results if plain in result.metrics
    ]
    return plain if is_replaced and all(is_replaced) else None


def _typed(kind: type[Kind], stored: Mapping[str, Mapping[str, Any]]) -> dict[str, Kind]:
    """A later release may store more fields."""
    known = {field.name for field in fields(kind)}
    return {
        name: kind(**{key: entry[key] for key in known & entry.keys()})
        for name, entry in stored.items()
    }
