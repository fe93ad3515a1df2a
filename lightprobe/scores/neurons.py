"""The score from the best 1, 2, 4, ... units alone, beside that from as many random ones."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lightprobe.config import registry
from lightprobe.config.schema import Config
from lightprobe.metrics import HEADLINE, Curve
from lightprobe.outcome import Outcome
from lightprobe.scores.base import Score
from lightprobe_core.errors import UserError

if TYPE_CHECKING:
    from lightprobe.fitting.fit import Fit


class FewNeurons(Score):
    needs_words = True
    description = (
        "the test score of exact linear probes on the 1, 2, 4, ... units whose variance the "
        "training labels explain best, and on as many random units"
    )
    curves = (
        Curve(
            "neurons",
            "Few units: the best ones alone",
            "units",
            "units",
            "score",
            HEADLINE,
            trivial="random",
            trivial_label="random units",
        ),
    )
    further_fits = 9

    @classmethod
    def check(cls, config: Config) -> None:
        if registry.task_entry(config.task).is_structural:
            raise UserError(
                f"scores: neurons ranks units by each word's label, and task={config.task} asks "
                "about trees."
            )
        if registry.probe_entry(config.probe.kind).pools_tokens:
            raise UserError(
                f"scores: neurons needs one vector for each label, which probe.kind="
                f"{config.probe.kind} does not read."
            )
        if config.headline not in (None, "auto", *registry.METRICS.keys() - {"selectivity"}):
            raise UserError(
                f"scores: neurons gives the headline for a few units, and one test does not give "
                f"{config.headline}. Choose another headline."
            )

    def measure(self, fit: Fit) -> list[Outcome]:
        from lightprobe.scores.unit_fits import measure_units

        return measure_units(fit)
