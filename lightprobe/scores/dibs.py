"""The direct iteration-based score: the test loss, summed over 11 points of one fit."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import probes
from lightprobe.config.schema import Config
from lightprobe.metrics import RATE, Curve, Metric
from lightprobe.outcome import Baseline, Outcome
from lightprobe.scores.base import Score
from lightprobe_core.errors import UserError
from probes.effort.formulas import PORTIONS, dibs_steps, dibs_terms

if TYPE_CHECKING:
    from lightning.pytorch import Callback

    from lightprobe.fitting.fit import Fit

STEPS = f"training steps, from a rate of {RATE}"


class Dibs(Score):
    description = (
        "DIBS, the summed test loss at 11 portions of one fit (from the report 'LSTMs challenge "
        "Transformers' DIBS', University of Amsterdam)"
    )
    metrics = (
        Metric("dibs", "DIBS", lower_is_better=True),
        Metric("dibs_bits", "DIBS in bits", True, "bits", may_repeat="dibs"),
    )
    curves = (
        Curve("dibs", "DIBS: loss during one fit", "step", STEPS, trivial="trivial_dibs"),
        Curve("steps", "DIBS: loss at every step", "step", STEPS, detail_of="dibs"),
        Curve(
            *("dibs_bits", "DIBS in bits: code during one fit", "step", STEPS),
            y_label="test bits per word",
            trivial="trivial_dibs_bits",
        ),
    )
    needs_steps = True
    measures_effort = True

    @classmethod
    def check(cls, config: Config) -> None:
        if config.trainer.max_epochs > 1000 * config.trainer.patience:
            raise UserError(
                "trainer.max_epochs may be at most 1,000 times trainer.patience, or training could "
                "stop before the first point of DIBS."
            )

    def __init__(self, config: Config) -> None:
        from probes.effort.recorders import DibsBitsRecorder

        super().__init__(config)
        self.recorder = probes.DibsRecorder(config.trainer.dibs_every_step)
        self.in_bits = DibsBitsRecorder()

    def callbacks(self) -> list[Callback]:
        return [self.recorder, self.in_bits]

    def measure(self, fit: Fit) -> Iterator[Outcome]:
        for member, trivial in enumerate(fit.trivial_losses):
            losses = self.recorder.losses[member]
            outcome = self._summed("dibs", losses, trivial)
            if bits := self.in_bits.bits[member]:
                outcome.add(self._summed("dibs_bits", bits, self.in_bits.trivial_bits[member]))
            elif fit.fitter.target.loss_unit == "bits":
                outcome.add(replace(self._summed("dibs_bits", losses, trivial), curves={}))
            if self.recorder.every_step:
                outcome.curves["steps"] = [
                    {"step": step, "test_loss": loss} for step, loss in losses.items()
                ]
            yield outcome

    def _summed(self, name: str, losses: Mapping[int, float], trivial: float) -> Outcome:
        planned = self.recorder.planned_steps
        terms = dibs_terms(losses, planned)
        points = [
            {"portion": float(share), "step": n, "test_loss": term, "reached": int(n in losses)}
            for share, n, term in zip(PORTIONS, dibs_steps(planned), terms, strict=True)
        ]
        return Outcome(
            {name: math.fsum(terms)},
            baselines=[Baseline(f"trivial_{name}", name, len(terms) * trivial)],
            curves={name: points},
            training={"planned_steps": planned},
        )
