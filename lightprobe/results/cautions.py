"""Reading a result as a reviewer would, and saying in plain words what weakens it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from lightprobe import registry
from lightprobe.metrics import Metric
from lightprobe.results.definitions import Definitions

LOW_SELECTIVITY = 0.1
MANY_UNKNOWN = 0.05
MUCH_REPEATED = 0.02
FEW_TEST_ITEMS = 30
SIZES = ("sentences", "words", "examples", "edges", "pairs", "positives")
"""A split's name and one of these make a count of size. Every other count is of something lost."""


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
    repeated: float = 0
    """The share of this test that also occurs in training."""
    expected_counts: Sequence[str] = ()

    def is_clearly_better(self, interval: Sequence[float], than: float) -> bool:
        return all(self.headline.sign * (end - than) > 0 for end in interval)


Rule = Callable[[Evidence], Iterable[str]]
"""Gives a message for each fault that it finds."""


def warnings_for(
    results: dict[str, Any], flags: set[str], repeated: Sequence[float], expected: Sequence[str]
) -> list[dict[str, str]]:
    headline, share = (
        Definitions.stored_in(results).metric(results["headline"]),
        fmean(repeated or [0]),
    )
    tests = {"": Evidence(results, "test", results, headline, frozenset(flags), share, expected)}
    for split, scores in results["other_tests"].items():
        if split.startswith("transfer:") and headline.name in scores["metrics"]:
            tests[f"On {split.partition(':')[2]}: "] = Evidence(results, split, scores, headline)
    return [
        {"code": code, "message": opening + message}
        for opening, evidence in tests.items()
        for code, rule in registry.WARNINGS.items()
        for message in registry.load_target(rule)(evidence)
    ]


def warnings_by_code(cells: Sequence[Mapping[str, Any]]) -> list[dict[int, str]]:
    """For each kind of warning, its message by the place of each cell that has it."""
    warned: dict[str, dict[int, str]] = {}
    for index, cell in enumerate(cells):
        for warning in cell["warnings"]:
            warned.setdefault(warning["code"], {}).setdefault(index, warning["message"])
    return list(warned.values())


def best_baseline(scores: Mapping[str, Any], metric: Metric) -> tuple[str, float] | None:
    """The name and score of the hardest trivial guess to beat."""
    rivals = [
        (key, scores["baselines"][key]) for key in scores["baselines_of"].get(metric.name, [])
    ]
    return max(rivals, key=lambda rival: metric.sign * rival[1], default=None)


def not_above_baseline(test: Evidence) -> Iterator[str]:
    name, best = test.headline.name, best_baseline(test.scores, test.headline)
    value = test.scores["metrics"][name]
    interval = test.scores["intervals"].get(name, [value])
    if best and not test.is_clearly_better(interval, than=best[1]):
        yield (
            f"The {name} of {value:.3f} is not clearly better than the {best[0]} baseline's "
            f"{best[1]:.3f}, which needs no model."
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


def small_test_set(test: Evidence) -> Iterator[str]:
    counts, split = test.results["counts"], test.split
    unit = next(unit for unit in ("sentences", "examples", "words") if f"{split}_{unit}" in counts)
    if (size := counts[f"{split}_{unit}"]) < FEW_TEST_ITEMS:
        yield (
            f"The test set has only {size} {unit}, so the score is rough and its interval too "
            "narrow. Bring more data, or a larger data.test of your own."
        )


def unknown_words(test: Evidence) -> Iterator[str]:
    counts = test.results["counts"]
    read = "list" if "list_words" in counts else test.split
    unknown = counts.get(f"{read}_unknown_words", 0) / max(counts.get(f"{read}_words", 0), 1)
    if unknown > MANY_UNKNOWN:
        yield f"The model does not know {unknown:.0%} of the words, and cannot tell them apart."


def skipped_or_replaced(test: Evidence) -> Iterator[str]:
    lost = describe_lost(test.results["counts"], test.results["other_tests"], test.expected_counts)
    if lost and test.split == "test":
        yield lost


def not_converged(test: Evidence) -> Iterator[str]:
    if "unconverged" in test.flags:
        epochs = test.results["config"]["trainer"]["max_epochs"]
        yield (
            f"The probe was still improving at epoch {epochs}, so the score may be too low. "
            "Raise trainer.max_epochs."
        )


def test_in_training(test: Evidence) -> Iterator[str]:
    if test.repeated > MUCH_REPEATED:
        yield (
            f"{test.repeated:.0%} of the test data also occurs in training, so memory alone earns "
            "part of the score."
        )


def describe_lost(
    counts: Mapping[str, int], other_splits: Iterable[str], expected: Sequence[str]
) -> str:
    """Empty if nothing was."""
    splits = ("train", "dev", "test", "list", *other_splits)
    ordinary = {f"{split}_{unit}" for split in splits for unit in (*SIZES, *expected)}
    lost = [
        f"{name.replace('_', ' ')} {count:,}"
        for name, count in counts.items()
        if count and name not in ordinary
    ]
    return f"Skipped or replaced: {'; '.join(lost)}." if lost else ""
