"""Minimum description length: four ways to price the labels, given the vectors.

The first three share one fresh fit to each portion of the training data.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from typing import TYPE_CHECKING

import probes
from lightprobe.metrics import Curve, Metric
from lightprobe.outcome import Baseline, Outcome, Point
from lightprobe.scores.base import Score
from lightprobe_core.errors import UserError

if TYPE_CHECKING:
    from lightprobe.fitting.fit import Fit


class LossCurve(Score):
    """What the DIBS report calls MDL."""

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
    return [
        portion.place(member) | {"test_loss": portion.test_loss[member]} for portion in fit.portions
    ]


class OnlineLength(Score):
    description = "the online codelength in bits (Voita and Titov 2020)"
    metrics = (
        Metric("online_bits", "MDL online bits", True, "bits", adds_over_heads=True),
        Metric(
            "compression",
            "MDL compression",
            ratio_of=("uniform_bits", "online_bits"),
            shown="in_report",
        ),
        Metric(
            "compression_over_prior",
            "MDL compression over the prior",
            ratio_of=("prior_bits", "online_bits"),
            shown="in_report",
        ),
    )
    curves = (
        Curve(
            *("online", "MDL: online code", "examples", "training examples sent"),
            y="total_bits",
            y_label="bits so far",
            trivial="uniform_bits",
            adds_over_heads=("block_bits", "total_bits", "uniform_bits"),
        ),
    )
    needs_portions = True
    measures_effort = True

    def measure(self, fit: Fit) -> Iterator[Outcome]:
        from probes.effort.portions import prior_bits

        priors = prior_bits(fit.bank, fit.data)
        for member in range(len(fit.probes)):
            code = probes.online_code_of(fit.portions, member)
            sums = accumulate(code.block_bits), accumulate(code.uniform_block_bits)
            points = [
                portion.place(member)
                | {"block_bits": bits, "total_bits": total, "uniform_bits": uniform}
                for portion, bits, total, uniform in zip(
                    fit.portions, code.block_bits, *sums, strict=True
                )
            ]
            outcome = Outcome(
                {"online_bits": code.bits, "compression": code.compression},
                baselines=[Baseline("uniform_bits", "online_bits", code.uniform_bits)],
                curves={"online": points},
            )
            if priors:
                ratio = priors[member] / code.bits if code.bits else 1.0
                outcome.metrics["compression_over_prior"] = ratio
                outcome.baselines.append(Baseline("prior_bits", "online_bits", priors[member]))
            yield outcome


class SurplusLength(Score):
    description = "surplus description length and sample complexity (Whitney et al. 2020)"
    metrics = (
        Metric("sdl_bits", lower_is_better=True, unit="bits", adds_over_heads=True, shown="in_run"),
        Metric("sample_complexity", lower_is_better=True, shown="in_run"),
    )
    curves = LossCurve.curves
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
                lower_bounds=[*metrics] if is_bound else [],
                curves={"curve": loss_curve(fit, member)},
            )


class VariationalLength(Score):
    """From a further, Bayesian fit."""

    description = "the variational codelength (Voita and Titov 2020)"
    metrics = (
        Metric("variational_bits", "", True, "bits", adds_over_heads=True),
        Metric("variational_model_bits", "", True, "bits", adds_over_heads=True, shown="in_run"),
        Metric(
            "variational_compression", ratio_of=("uniform_bits", "variational_bits"), shown="in_run"
        ),
    )
    needs_classes = needs_steps = True
    measures_effort = True
    further_fits = 1

    def measure(self, fit: Fit) -> Iterator[Outcome]:
        fitter, seed, code = fit.fitter, self.config.seed, probes.VariationalCode()
        try:
            # The prior takes the place of weight decay.
            members = [
                replace(member, network=probes.make_bayesian(member.network, seed), weight_decay=0)
                for member in map(fitter.member, fit.probes)
            ]
        except ValueError as error:
            raise UserError(f"scores: {error}") from None
        epochs = self.config.trainer.variational_epochs
        trainer = fitter.trainer("variational", [code], epochs, validates=False)
        fitter.train(fitter.bank(members), trainer, [code])
        for model, data, uniform in zip(
            code.model_bits, code.data_bits, code.uniform_bits, strict=True
        ):
            metrics = {"variational_bits": model + data, "variational_model_bits": model}
            yield Outcome(
                metrics | {"variational_compression": uniform / (model + data)},
                baselines=[Baseline("uniform_bits", "variational_bits", uniform)],
            )
