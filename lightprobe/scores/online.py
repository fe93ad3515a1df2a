"""The online code of Voita and Titov (2020)."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate
from typing import TYPE_CHECKING

import probes
from lightprobe.metrics import Curve, Metric
from lightprobe.outcome import Baseline, Outcome
from lightprobe.scores.base import Score

if TYPE_CHECKING:
    from lightprobe.running.fit import Fit


class OnlineCode(Score):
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
        from probes.effort.prior import prior_bits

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
