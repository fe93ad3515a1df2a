"""What a rule for warnings is given, and the rules that judge a test's score.

A study applies these rules again to its nested score, so they live with the stored results. The
other rules are in `views/warnings/rules.py`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from lightprobe.config import registry
from lightprobe.metrics import Metric, rounded, written
from lightprobe.outcome import Leak
from lightprobe.store.definitions import Definitions
from lightprobe.store.result import Caution, Result, Rival, TestScores


@dataclass(frozen=True)
class Evidence:
    """What a warning's rule judges: the test split of a run, or one of its transfer tests."""

    results: Result
    """The whole of `results.json`."""
    split: str
    """`test`, or this test's name in `other_tests`."""
    scores: TestScores
    """This test's `metrics`, `intervals`, `baselines` and `controls`."""
    headline: Metric
    """The metric that leads the result."""
    flags: frozenset[str] = frozenset()
    """What the solver noticed."""
    leak: Leak = field(default_factory=Leak)
    expected_counts: Sequence[str] = ()

    def shown(self, value: float | Rival | None = None) -> str:
        """This test's headline, or a value to set beside it, to the digits of its interval."""
        name = self.headline.name
        if not isinstance(value, int | float):
            value = (self.scores if value is None else value).metrics[name]
        return rounded(value, *self.scores.interval(name))

    def is_clearly_better(self, interval: Sequence[float], than: float) -> bool:
        """Whether both ends of an interval of the headline are better than this score."""
        return all(self.headline.sign * (end - than) > 0 for end in interval)


def warnings_on_score(result: Result) -> list[Caution]:
    """A result's warnings, with those that judge its test's score worked out again."""
    test = Evidence(result, "test", result, Definitions.stored_in(result).metric(result.headline))
    codes = ["reversed_ranking"]
    codes += ["not_above_baseline", "not_above_text", "not_above_rival", "not_above_random"]
    judged = [
        Caution(code=code, message=message)
        for code in codes
        for message in registry.load_target(registry.WARNINGS[code])(test)
    ]
    return judged + [other for other in result.warnings if other.test or other.code not in codes]


def reversed_ranking(test: Evidence) -> Iterator[str]:
    if _is_reversed(test):
        cause = ""
        if test.split == "test" and not test.results.config.data.source_column:
            cause = " Rows that belong together may lie in different splits: see data.group_column."
        auroc = rounded(test.scores.metrics["auroc"], *test.scores.interval("auroc"))
        yield (
            f"The probe is reversed: an AUROC of {auroc} ranks the classes the wrong way "
            f"round.{cause}"
        )


def no_headline(test: Evidence) -> Iterator[str]:
    if test.headline.name != (name := test.results.headline):
        yield (
            f"There is no {written(name)}, as when all rows have one label, so tables and figures "
            f"of it leave this test out. Its {test.headline.title} is {test.shown()}."
        )


def not_above_baseline(test: Evidence) -> Iterator[str]:
    if test.headline.name != test.results.headline:
        return
    name, best = test.headline.name, test.scores.best_baseline(test.headline)
    value, interval = test.scores.metrics[name], test.scores.interval(name)
    if name == "auroc" and value == 0.5:
        yield "Nothing was found: the AUROC is exactly that of giving every example one score."
    elif best and not (test.is_clearly_better(interval, than=best[1]) or _is_reversed(test)):
        yield (
            f"{_the_score(test)} is not clearly better than the {best[0]} baseline's "
            f"{test.shown(best[1])}, which needs no model."
        )


def not_above_text(test: Evidence) -> Iterator[str]:
    rival = test.scores.text_only
    if rival and _has_score_to_explain(test) and _fails_to_beat(test, rival):
        yield (
            f"{_the_score(test)} is not clearly better than the "
            f"text-only baseline's {test.shown(rival)}, so words and characters alone "
            "may explain it."
        )


def not_above_rival(test: Evidence) -> Iterator[str]:
    """A probe that found nothing is told of a baseline only if that one is clearly better."""
    unbeaten = []
    for baseline, rival in test.scores.other_baselines.items():
        if not (rival.difference and _fails_to_beat(test, rival)):
            continue
        is_behind = test.is_clearly_better([-end for end in rival.difference.interval], than=0)
        if is_behind or _has_score_to_explain(test):
            verdict = "clearly worse" if is_behind else "not clearly better"
            unbeaten.append(f"{verdict} than the {baseline} baseline's {test.shown(rival)}")
    if unbeaten:
        yield (
            f"{_the_score(test)} is {', and '.join(unbeaten)}, so as "
            "much can be had without a probe."
        )


def not_above_random(test: Evidence) -> Iterator[str]:
    for twin in registry.TWINS:
        if (control := test.scores.controls.get(twin)) and _fails_to_beat(test, control):
            yield (
                f"{_the_score(test)} is not clearly better than the "
                f"{twin} twin's {test.shown(control)}, so this score does not show what "
                "pretraining added. Codelengths may still tell the two apart."
            )


def _the_score(test: Evidence) -> str:
    return f"The {test.headline.title} of {test.shown()}"


def _has_score_to_explain(test: Evidence) -> bool:
    return not (_is_reversed(test) or any(not_above_baseline(test)))


def _fails_to_beat(test: Evidence, rival: Rival) -> bool:
    """Whether their gap was measured, and is not clearly in the probe's favour."""
    gap = rival.difference
    return gap is not None and not test.is_clearly_better(gap.interval, than=0)


def _is_reversed(test: Evidence) -> bool:
    return test.scores.intervals.get("auroc", [1])[-1] < 0.5
