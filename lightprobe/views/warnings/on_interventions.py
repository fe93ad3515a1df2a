"""Edits that do not show that the model uses a label."""

from collections.abc import Iterator, Mapping
from typing import Any

from lightprobe.interventions.erase import is_still_read
from lightprobe.views.effects import interventions_in
from lightprobe.views.warnings.evidence import Evidence


def not_above_control(test: Evidence) -> Iterator[str]:
    for name, kind in interventions_in(test.scores).items():
        measured = test.scores["interventions"][name]
        if measured["verdict"] == "reversed":
            yield kind.finding(measured)
        elif measured["verdict"] != "used":
            yield (
                f'By {kind.doing}, the verdict is "{measured["verdict"]}", so this run does not '
                f"show that the model uses the label. {measured['reason']}"
            )


def label_not_erased(test: Evidence) -> Iterator[str]:
    erase: Mapping[str, Any] = test.scores.get("interventions", {}).get("erase", {})
    if is_still_read(erase):
        yield (
            f"After erasing, a fresh linear probe still gets {erase['fresh_metric']} "
            f"{erase['fresh_score']:.3f}, where a constant gets {erase['fresh_constant']:.3f}. The "
            "damage may understate how much the model relies on the label."
        )
