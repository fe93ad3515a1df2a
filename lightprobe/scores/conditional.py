"""The test loss from layer 0 alone, less that from layer 0 with the layer (Hewitt et al. 2021)."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from lightprobe.metrics import Metric
from lightprobe.outcome import Outcome, outcomes_of
from lightprobe.scores.base import Score

if TYPE_CHECKING:
    from lightprobe.fitting.fit import Fit, Probe


class ConditionalInformation(Score):
    description = "information conditional on layer 0 (Hewitt et al. 2021)"
    metrics = (Metric("conditional_information", unit="bits"),)
    needs_classes = needs_embeddings = True
    further_fits = 1

    def measure(self, fit: Fit) -> list[Outcome]:
        from torchmetrics import MetricCollection

        from probes.metrics.summed import Ratio

        readers: dict[tuple[Probe, tuple[int, ...]], int] = {}
        pairs = []
        for probe in fit.probes:
            assert probe.embeddings is not None
            alone = (replace(probe, source=probe.embeddings), (probe.embeddings,))
            joined = (probe, (probe.embeddings, probe.source))
            pairs.append([readers.setdefault(key, len(readers)) for key in (alone, joined)])
        bank = fit.fitter.solve([fit.fitter.member(*reader) for reader in readers], "conditional")
        batches = fit.data.test_loss_batches()
        groups, bits, scored = bank.to(fit.data.device).measure_words(batches)
        gains = [MetricCollection({"conditional_information": Ratio()}) for _ in pairs]
        for gain, (first, second) in zip(gains, pairs, strict=True):
            gain.update(groups, bits[first] - bits[second], scored[first])
        return outcomes_of(gains, batches.examples.group_count, fit.fitter.fold)
