"""Edits that do not show that the model uses a label."""

from collections.abc import Iterator, Mapping
from typing import Any

from lightprobe.results.cautions import Evidence
from lightprobe.results.effects import interventions_in

LEFT_AFTER_ERASING = 0.02
"""Of accuracy or R2, above a constant's."""


def not_above_control(test: Evidence) -> Iterator[str]:
    for name, kind in interventions_in(test.scores).items():
        own = test.scores["interventions"][name]
        if own["verdict"] == "reversed":
            yield kind.finding(own)
        elif own["verdict"] != "used":
            yield (
                f"The effect of {kind.doing}, {own[kind.effect]:z.3g} bits, is not clearly above "
                f"what a meaningless edit does (the control gives {own[kind.control]:z.3g}). "
                "So this run does not show that the model uses the label."
            )


def label_not_erased(test: Evidence) -> Iterator[str]:
    own: Mapping[str, Any] = test.scores.get("interventions", {}).get("erase", {})
    if own.get("fresh_score", 0) > own.get("fresh_constant", 0) + LEFT_AFTER_ERASING:
        yield (
            f"After erasing, a fresh linear probe still gets {own['fresh_metric']} "
            f"{own['fresh_score']:.3f}, where a constant gets {own['fresh_constant']:.3f}. The "
            "damage may understate how much the model relies on the label."
        )
