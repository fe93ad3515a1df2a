"""The direct iteration-based score: the test loss, summed over 11 points of one fit."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import probes
from lightprobe.config.schema import Config
from lightprobe.core.errors import UserError
from lightprobe.metrics import Curve, Metric
from lightprobe.outcome import Baseline, Outcome
from lightprobe.scores.base import Score
from probes.effort.formulas import PORTIONS, dibs_steps, dibs_terms

if TYPE_CHECKING:
    from lightning.pytorch import Callback

    from lightprobe.solvers.fitting import Fit


class Dibs(Score):
    description = (
        "DIBS, the summed test loss at 11 portions of one fit (from the report 'LSTMs challenge "
        "Transformers' DIBS', University of Amsterdam)"
    )
    metrics = (Metric("dibs", "DIBS", lower_is_better=True),)
    curves = (
        Curve(
            "dibs", "DIBS: loss during one fit", "step", "training steps", trivial="trivial_dibs"
        ),
        Curve("steps", "DIBS: loss at every step", "step", "training steps", detail_of="dibs"),
    )
    keys = ("trainer.dibs_every_step",)
    needs_steps = True

    @classmethod
    def check(cls, config: Config) -> None:
        if config.trainer.max_epochs > 1000 * config.trainer.patience:
            raise UserError(
                "trainer.max_epochs may be at most 1,000 times trainer.patience, or training could "
                "stop before the first point of DIBS."
            )

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.recorder = probes.DibsRecorder(config.trainer.dibs_every_step)

    def callbacks(self) -> list[Callback]:
        return [self.recorder]

    def measure(self, fit: Fit) -> Iterator[Outcome]:
        planned = self.recorder.planned_steps
        for losses, trivial in zip(self.recorder.losses, fit.trivial_losses, strict=True):
            terms = dibs_terms(losses, planned)
            points = [
                {"portion": float(share), "step": n, "test_loss": term, "reached": int(n in losses)}
                for share, n, term in zip(PORTIONS, dibs_steps(planned), terms, strict=True)
            ]
            steps = [{"step": step, "test_loss": loss} for step, loss in losses.items()]
            yield Outcome(
                {"dibs": math.fsum(terms)},
                baselines=[Baseline("trivial_dibs", "dibs", len(terms) * trivial)],
                curves={"dibs": points} | ({"steps": steps} if self.recorder.every_step else {}),
                training={"planned_steps": planned},
            )
