"""Surplus description length and sample complexity (Whitney et al. 2020)."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import probes
from lightprobe.metrics import Metric
from lightprobe.outcome import Outcome
from lightprobe.scores.base import Score
from lightprobe.scores.curve import LossCurve, loss_curve

if TYPE_CHECKING:
    from lightprobe.running.fit import Fit


class SurplusLength(Score):
    description = "surplus description length and sample complexity (Whitney et al. 2020)"
    metrics = (
        Metric("sdl_bits", lower_is_better=True, unit="bits", adds_over_heads=True, shown="in_run"),
        Metric("sample_complexity", lower_is_better=True, shown="in_run"),
    )
    curves = LossCurve.curves
    keys = ("trainer.sdl_threshold",)
    needs_classes = needs_portions = True
    measures_effort = True

    def measure(self, fit: Fit) -> Iterator[Outcome]:
        for member, trivial in enumerate(fit.trivial_losses):
            sizes = [0, *(portion.targets[member] for portion in fit.portions)]
            losses = [trivial, *(portion.test_loss[member] for portion in fit.portions)]
            bits, targets, is_bound = probes.surplus(
                sizes, losses, self.config.trainer.sdl_threshold
            )
            metrics = {"sdl_bits": bits, "sample_complexity": targets}
            yield Outcome(
                metrics,
                lower_bounds=[*metrics] * is_bound,
                curves={"curve": loss_curve(fit, member)},
            )
