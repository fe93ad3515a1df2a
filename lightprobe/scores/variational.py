"""The variational code of Voita and Titov (2020), from a Bayesian fit of its own."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import probes
from lightprobe.metrics import Metric
from lightprobe.outcome import Baseline, Outcome
from lightprobe.scores.base import Score
from lightprobe_core.errors import UserError

if TYPE_CHECKING:
    from lightprobe.running.fit import Fit


class VariationalLength(Score):
    description = "the variational codelength (Voita and Titov 2020)"
    metrics = (
        Metric("variational_bits", "", True, "bits", adds_over_heads=True),
        Metric("variational_model_bits", "", True, "bits", adds_over_heads=True, shown="in_run"),
        Metric(
            "variational_compression", ratio_of=("uniform_bits", "variational_bits"), shown="in_run"
        ),
    )
    keys = ("trainer.variational_epochs",)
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
        fitter.train(fitter.bank(members), "variational", [code], epochs, validates=False)
        for model, data, uniform in zip(
            code.model_bits, code.data_bits, code.uniform_bits, strict=True
        ):
            metrics = {"variational_bits": model + data, "variational_model_bits": model}
            yield Outcome(
                metrics | {"variational_compression": uniform / (model + data)},
                baselines=[Baseline("uniform_bits", "variational_bits", uniform)],
            )
