"""What a result's names mean. It is stored with them, so that no view needs a run's plugins."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Self, TypeVar

from lightprobe.config import registry
from lightprobe.metrics import Curve, Metric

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
            | {own.name: own for score in scores.values() for own in score.metrics},
            {own.name: own for score in scores.values() for own in score.curves},
            {task: entry.description if entry else task},
            {name: score.description or name for name, score in scores.items()},
        )

    @classmethod
    def stored_in(cls, *cells: Mapping[str, Any]) -> Self:
        def union(key: str) -> dict[str, Any]:
            return {k: x for cell in cells for k, x in cell["definitions"][key].items()}

        metrics, curves = _typed(Metric, union("metrics")), _typed(Curve, union("curves"))
        for name in filter(None, [_passed_over(metric, cells) for metric in metrics.values()]):
            metrics[name] = replace(metrics[name], shown="nowhere")
            if not any(curve.detail_of == name for curve in curves.values()):
                curves.pop(name, None)
        return cls(metrics, curves, union("tasks"), union("scores"))

    def to_store(self, results: Mapping[str, Any], loss_unit: str) -> dict[str, Any]:
        """Those that these results use."""
        stored = asdict(self)
        for key in ("metrics", "curves"):
            stored[key] = {name: own for name, own in stored[key].items() if name in results[key]}
        return stored | {"loss_unit": loss_unit}

    def metric(self, name: str) -> Metric:
        """One that nothing describes is a mean, of which more is better."""
        return self.metrics.get(name) or Metric(name, shown="in_run")

    def shown(self, *places: str) -> list[Metric]:
        return [metric for metric in self.metrics.values() if metric.shown in places]

    def direction(self, names: Iterable[str]) -> str:
        """A sentence for a table of these metrics, or nothing if higher is better for all."""
        shown = [own for own in map(self.metric, dict.fromkeys(names)) if own.shown != "nowhere"]
        lower = [own.label or own.name for own in shown if own.lower_is_better]
        return f"Lower is better for: {', '.join(lower)}." if lower else ""


def _passed_over(metric: Metric, cells: Sequence[Mapping[str, Any]]) -> str | None:
    """Which of a metric and its `may_repeat` is not shown for these cells, if either."""
    name, plain = metric.name, metric.may_repeat
    if not plain:
        return None
    scores = [cell["metrics"] for cell in cells]
    if all(score[name] == score.get(plain) for score in scores if name in score):
        return name
    is_replaced = [
        name in cell["metrics"] and cell["config"]["protocol"] == "sound"
        for cell in cells
        if plain in cell["metrics"]
    ]
    return plain if is_replaced and all(is_replaced) else None


def _typed(kind: type[Kind], stored: Mapping[str, Mapping[str, Any]]) -> dict[str, Kind]:
    """A later release may store more fields."""
    known = {field.name for field in fields(kind)}
    return {
        name: kind(**{k: x for k, x in own.items() if k in known}) for name, own in stored.items()
    }
