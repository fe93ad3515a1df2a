"""One member's metrics, as a test adds batch after batch to them."""

from torch import Tensor
from torchmetrics import MetricCollection

from probes.metrics.summed import SummedMetric

Readings = dict[str, tuple[type[SummedMetric], tuple[Tensor, ...]]]
"""By name, a kind of metric and what one batch updates it with."""


class Tally:
    """Readings join `metrics` only at the end, because a probe's `predict` may update that whole
    collection with one set of fields.
    """

    def __init__(self, metrics: MetricCollection) -> None:
        self.metrics = metrics
        self._further: dict[str, SummedMetric] = {}

    def add(self, readings: Readings) -> None:
        for name, (kind, fields) in readings.items():
            if name not in self._further:
                self._further[name] = kind()
            self._further[name].update(*fields)

    def joined(self) -> MetricCollection:
        """`metrics`, with the readings whose names it does not have already."""
        taken = {*self.metrics.keys(keep_base=True), *self.metrics.compute()}
        self.metrics.add_metrics({k: x for k, x in self._further.items() if k not in taken})
        return self.metrics


def scores_of(metrics: MetricCollection) -> dict[str, float]:
    """A metric with nothing to score, such as Spearman on short sentences, is left out."""
    return {name: float(value) for name, value in metrics.compute().items() if not value.isnan()}
