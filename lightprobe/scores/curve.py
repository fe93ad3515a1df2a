"""What the DIBS report calls MDL: the summed test loss of a fresh fit to each portion."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from lightprobe.metrics import Curve, Metric
from lightprobe.outcome import Baseline, Outcome, Point
from lightprobe.scores.base import Score

if TYPE_CHECKING:
    from lightprobe.running.fit import Fit


class LossCurve(Score):
    description = "the summed test loss of fits to growing portions of the data"
    metrics = (Metric("curve_sum", "MDL curve sum", lower_is_better=True, shown="in_report"),)
    curves = (
        Curve(
            "curve",
            "MDL: loss of a fit to each portion",
            "examples",
            "training examples",
            trivial="trivial_curve_sum",
        ),
    )
    needs_portions = True
    measures_effort = True

    def measure(self, fit: Fit) -> Iterator[Outcome]:
        for member, trivial in enumerate(fit.trivial_losses):
            points = loss_curve(fit, member)
            yield Outcome(
                {"curve_sum": math.fsum(point["test_loss"] for point in points)},
                baselines=[Baseline("trivial_curve_sum", "curve_sum", len(points) * trivial)],
                curves={"curve": points},
            )


def loss_curve(fit: Fit, member: int) -> list[Point]:
    return [own.place(member) | {"test_loss": own.test_loss[member]} for own in fit.portions]
