"""What is known of a metric or a curve, so that every table, figure and warning treats it alike."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

HEADLINE = "{headline}"
"""In a curve's `y_label`, it stands for the name of the metric that leads."""
RATE = "{rate}"
"""In a curve's `x_label`, it stands for the learning rate."""
ACRONYMS = ("auroc", "las", "mse", "r2", "uas", "uuas")
MAX_PLACES = 6


def written(name: str) -> str:
    """A metric's name as a reader writes it."""
    return name.upper() if name in ACRONYMS else name


def number(value: Any) -> str:
    if not isinstance(value, float):
        return f"{value:,}" if type(value) is int else str(value)
    if 0 < abs(value) < 0.001:
        return f"{value:.2g}"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.{4 if abs(value) < 10 else 2}f}"


def places_for(low: float, high: float) -> int | None:
    """The decimal places that give an interval's width two digits. None if it has next to none."""
    if not 10 ** (1 - MAX_PLACES) <= high - low < math.inf:
        return None
    return max(1 - math.floor(math.log10(high - low) + 1e-9), 0)


def rounded(value: float, low: float, high: float) -> str:
    """To the digits that this interval bears out. NaN is left out."""
    if math.isnan(value):
        return ""
    places = places_for(low, high)
    return number(float(value)) if places is None else f"{value:z,.{places}f}"


@dataclass(frozen=True)
class Metric:
    """One number of a result. By default, it is averaged over folds and subtasks."""

    name: str
    label: str = ""
    """How tables name it. By default, by `name`."""
    lower_is_better: bool = False
    unit: str = ""
    adds_over_heads: bool = False
    """Whether it and its baselines are summed over subtasks, as a codelength is."""
    ratio_of: tuple[str, str] | None = None
    """If it is a baseline over a metric, their names. It is worked out again from their means."""
    shown: Literal["everywhere", "in_report", "in_run", "nowhere"] = "everywhere"
    """`in_run` is a run's own table, `in_report` adds the report's, and `everywhere` a study's."""
    may_repeat: str = ""
    """The paper's form of this metric. Views show only that one where the two are equal, and
    under `sound` only this one where they differ."""

    @property
    def title(self) -> str:
        label = self.label or written(self.name)
        return label if self.unit in label else f"{label} ({self.unit})"

    @property
    def sign(self) -> int:
        """Times this, the higher of two values is the better."""
        return -1 if self.lower_is_better else 1


@dataclass(frozen=True)
class Curve:
    """A list of points in a result. `x` and `y` are keys of a point."""

    name: str
    title: str
    x: str
    x_label: str
    y: str = "test_loss"
    y_label: str = ""
    """By default, the test loss in its unit."""
    trivial: str = ""
    """What a trivial guess gets: a key of each point, or a baseline that sums over the points."""
    adds_over_heads: tuple[str, ...] = ()
    detail_of: str = ""
    """The curve in whose panel this one is a thin line."""
    trivial_label: str = "trivial guess"
    is_logarithmic: bool = True
    """Whether the x axis is."""

    def line(self, points: Sequence[Mapping[str, float]]) -> tuple[list[float], list[float]]:
        drawn = [point for point in points if self.y in point]
        return [point[self.x] for point in drawn], [point[self.y] for point in drawn]


_HIGHER = "accuracy auroc uuas root_accuracy spearman average_precision recall recall_at_fpr r2"
TEST_METRICS = (
    *(Metric(name, shown="in_run") for name in _HIGHER.split()),
    *(Metric(name, shown="in_run") for name in ("las", "relation_accuracy")),
    Metric("uas"),
    *(Metric(f"f1_{kind}", shown="in_run") for kind in ("positive", "macro", "weighted", "tuned")),
    *(Metric(f"span_{kind}", shown="in_run") for kind in ("f1", "precision", "recall")),
    Metric("mse", lower_is_better=True, shown="in_run"),
    Metric("log_loss", lower_is_better=True, unit="bits", shown="in_run"),
    Metric("false_positive_rate", lower_is_better=True, shown="in_run"),
    *(Metric(f"{name}_buried", shown="in_report") for name in ("auroc", "recall")),
    *(
        Metric(f"false_positive_rate_{texts}", lower_is_better=True, shown="in_report")
        for texts in ("buried", "background")
    ),
    Metric("selectivity"),
)
"""Of those that a test gives, the ones that may lead."""
