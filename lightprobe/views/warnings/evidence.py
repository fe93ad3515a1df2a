"""Reading a result as a reviewer would, and saying in plain words what weakens it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from statistics import fmean
from typing import Any, Self

from datamodules.splitting import TRANSFER
from lightprobe.config import registry
from lightprobe.metrics import Metric
from lightprobe.store.definitions import Definitions
from lightprobe.tasks.base import Leak

ON_THE_SCORE = ("reversed_ranking", "not_above_baseline", "not_above_text", "not_above_random")


@dataclass(frozen=True)
class Evidence:
    """What a rule judges: the test split of a run, or one of its transfer tests."""

    results: Mapping[str, Any]
    """The whole of `results.json`."""
    split: str
    scores: Mapping[str, Any]
    """This test's `metrics`, `intervals`, `baselines` and `controls`."""
    headline: Metric
    flags: frozenset[str] = frozenset()
    """What the solver noticed."""
    leak: Leak = field(default_factory=Leak)
    expected_counts: Sequence[str] = ()

    def is_clearly_better(self, interval: Sequence[float], than: float) -> bool:
        return all(self.headline.sign * (end - than) > 0 for end in interval)


class Note(str):
    """A rule's message that is worth knowing, but changes no conclusion."""

    def __new__(cls, message: str) -> Self:
        return super().__new__(cls, message)


Rule = Callable[[Evidence], Iterable[str]]
"""Gives a message for each fault that it finds. One that is no `Note` is a warning."""


def cautions_for(
    results: Mapping[str, Any],
    flags: set[str],
    leaks: Sequence[Mapping[str, Leak]],
    expected: Sequence[str],
) -> tuple[list[dict[str, str]], list[str]]:
    """The warnings and the notes. Those of a transfer test name it."""

    def leak(split: str) -> Leak:
        found = [fold[split] for fold in leaks if split in fold] or [Leak()]
        example = max(found, key=lambda own: own.near_duplicates).example
        return Leak(
            fmean(own.copies for own in found), fmean(own.near_duplicates for own in found), example
        )

    defined = Definitions.stored_in(results)
    headline = defined.metric(results["headline"])
    tests = [Evidence(results, "test", results, headline, frozenset(flags), leak("test"), expected)]
    tests += [
        Evidence(results, split, scores, own, leak=leak(split))
        for split, scores in results["other_tests"].items()
        if split.startswith(TRANSFER) and scores["metrics"]
        if not _repeats_the_test(scores, results)
        # A file of one class has no AUROC, so its first score stands in.
        for own in [
            headline
            if headline.name in scores["metrics"]
            else defined.metric(next(iter(scores["metrics"])))
        ]
    ]
    warnings, notes = [], []
    for test, (code, rule) in product(tests, registry.WARNINGS.items()):
        about = {} if test.split == "test" else {"test": test.split}
        opening = f"On {test.split.removeprefix(TRANSFER)}: " if about else ""
        for message in registry.load_target(rule)(test):
            if isinstance(message, Note):
                notes.append(opening + message)
            else:
                warnings.append({"code": code, "message": opening + message, **about})
    return warnings, notes


def warnings_on_score(results: Mapping[str, Any]) -> list[dict[str, str]]:
    """The results' warnings, with those that judge the test's score worked out again."""
    headline = Definitions.stored_in(results).metric(results["headline"])
    test = Evidence(results, "test", results, headline)
    rules = {code: rule for code, rule in registry.WARNINGS.items() if code in ON_THE_SCORE}
    found = [
        {"code": code, "message": message}
        for code, rule in rules.items()
        for message in registry.load_target(rule)(test)
    ]
    return found + [x for x in results["warnings"] if "test" in x or x["code"] not in rules]


def _repeats_the_test(scores: Mapping[str, Any], results: Mapping[str, Any]) -> bool:
    """As the training file does among the transfer files. It would repeat the warnings too."""
    return bool(scores["intervals"] == results["intervals"])


def warning_kind(warning: Mapping[str, str]) -> str:
    """Its code, and after an `@` the transfer test that it is about."""
    test = warning.get("test", "").removeprefix(TRANSFER)
    return f"{warning['code']}@{test}" if test else warning["code"]


def warnings_by_kind(cells: Sequence[Mapping[str, Any]]) -> dict[str, dict[int, str]]:
    """For each kind of warning, its message by the place of each cell that has it."""
    warned: dict[str, dict[int, str]] = {}
    for index, cell in enumerate(cells):
        for warning in cell["warnings"]:
            warned.setdefault(warning_kind(warning), {}).setdefault(index, warning["message"])
    return warned


def best_baseline(scores: Mapping[str, Any], metric: Metric) -> tuple[str, float] | None:
    """The name and score of the hardest trivial guess to beat. The text-only model is no guess."""
    names = [name for name in scores["baselines_of"].get(metric.name, []) if name != "text_only"]
    rivals = [(name, scores["baselines"][name]) for name in names]
    return max(rivals, key=lambda rival: metric.sign * rival[1], default=None)
