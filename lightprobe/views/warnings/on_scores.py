"""Scores that do not show what they seem to."""

from collections.abc import Iterator

from lightprobe.config import registry
from lightprobe.views.warnings.evidence import Evidence, best_baseline

LOW_SELECTIVITY = 0.1


def reversed_ranking(test: Evidence) -> Iterator[str]:
    if _is_reversed(test):
        cause = ""
        if test.split == "test":
            cause = " Rows that belong together may lie in different splits: see data.group_column."
        yield (
            f"The probe is reversed: an auroc of {test.scores['metrics']['auroc']:.3f} ranks the "
            f"classes the wrong way round.{cause}"
        )


def no_headline(test: Evidence) -> Iterator[str]:
    if (name := test.headline.name) != test.results["headline"]:
        yield (
            f"There is no {test.results['headline']}, as when all rows have one label, so tables "
            f"and figures of it leave this test out. Its {name} is "
            f"{test.scores['metrics'][name]:.3f}."
        )


def not_above_baseline(test: Evidence) -> Iterator[str]:
    if test.headline.name != test.results["headline"]:
        return
    name, best = test.headline.name, best_baseline(test.scores, test.headline)
    value = test.scores["metrics"][name]
    interval = test.scores["intervals"].get(name, [value])
    if name == "auroc" and value == 0.5:
        yield "Nothing was found: the auroc is exactly that of giving every example one score."
    elif best and not (test.is_clearly_better(interval, than=best[1]) or _is_reversed(test)):
        yield (
            f"The {name} of {value:.3f} is not clearly better than the {best[0]} baseline's "
            f"{best[1]:.3f}, which needs no model."
        )


def not_above_text(test: Evidence) -> Iterator[str]:
    name, rival = test.headline.name, test.scores.get("text_only", {})
    gap = rival.get("difference")
    has_score_to_explain = not (_is_reversed(test) or any(not_above_baseline(test)))
    if gap and has_score_to_explain and not test.is_clearly_better(gap["interval"], than=0):
        yield (
            f"The {name} of {test.scores['metrics'][name]:.3f} is not clearly better than the "
            f"text-only baseline's {rival['metrics'][name]:.3f}, so words and characters alone "
            "may explain it."
        )


def not_above_random(test: Evidence) -> Iterator[str]:
    name = test.headline.name
    for twin in registry.TWINS:
        control = test.scores["controls"].get(twin, {})
        if (gap := control.get("difference")) and not test.is_clearly_better(
            gap["interval"], than=0
        ):
            yield (
                f"The {name} of {test.scores['metrics'][name]:.3f} is not clearly better than the "
                f"{twin} twin's {control['metrics'][name]:.3f}, so this score does not show what "
                "pretraining added. Codelengths may still tell the two apart."
            )


def low_selectivity(test: Evidence) -> Iterator[str]:
    if (selectivity := test.scores["metrics"].get("selectivity", 1)) < LOW_SELECTIVITY:
        yield (
            f"Selectivity is only {selectivity:.3f}: the probe learns arbitrary labels of words "
            "almost as well as the real ones. Try a smaller probe, or weight decay."
        )


def _is_reversed(test: Evidence) -> bool:
    return test.scores["intervals"].get("auroc", [1])[-1] < 0.5
