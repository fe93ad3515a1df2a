"""Reading a result as a reviewer would, and saying in plain words what weakens it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from lightprobe.registry import TWINS

LOW_SELECTIVITY = 0.1
MANY_UNKNOWN = 0.05
MUCH_REPEATED = 0.02
FEW_TEST_ITEMS = 30
LOWER_IS_BETTER = {"mse", "dibs", "curve_sum", "online_bits", "variational_bits", "sdl_bits"}
SIZES = ("sentences", "words", "examples", "edges", "pairs", "positives")
"""A split's name and one of these make a count of size. Every other count is of something lost."""


def warnings_for(
    results: dict[str, Any], flags: set[str], repeated: Sequence[float], expected: Sequence[str]
) -> list[dict[str, str]]:
    found = [*_on_score(results), *_on_split(results, "test"), *_on_counts(results, expected)]
    for split, test in results["other_tests"].items():
        if split.startswith("transfer:") and results["headline"] in test["metrics"]:
            own = [*_on_score(test | {"headline": results["headline"]}), *_on_split(results, split)]
            found += [(code, f"On {split.partition(':')[2]}: {text}") for code, text in own]
    if "unconverged" in flags:
        epochs = results["config"]["trainer"]["max_epochs"]
        advice = "so the score may be too low. Raise trainer.max_epochs."
        found.append(
            ("not_converged", f"The probe was still improving at epoch {epochs}, {advice}")
        )
    if repeated and (share := fmean(repeated)) > MUCH_REPEATED:
        found.append(
            (
                "test_in_training",
                f"{share:.0%} of the test data also occurs in training, so memory alone earns "
                "part of the score.",
            )
        )
    return [{"code": code, "message": message} for code, message in found]


def warnings_by_code(cells: Sequence[Mapping[str, Any]]) -> list[dict[int, str]]:
    """For each kind of warning, its message by the place of each cell that has it."""
    warned: dict[str, dict[int, str]] = {}
    for index, cell in enumerate(cells):
        for warning in cell["warnings"]:
            warned.setdefault(warning["code"], {}).setdefault(index, warning["message"])
    return list(warned.values())


def best_baseline(results: dict[str, Any], metric: str | None = None) -> tuple[str, float] | None:
    """The name and score of the hardest trivial guess to beat, by default on the headline."""
    metric = metric or results["headline"]
    rivals = [(key, results["baselines"][key]) for key in results["baselines_of"].get(metric, [])]
    sign = -1 if metric in LOWER_IS_BETTER else 1
    return max(rivals, key=lambda rival: sign * rival[1], default=None)


def _on_score(results: dict[str, Any]) -> Iterator[tuple[str, str]]:
    name = results["headline"]
    value, sign = results["metrics"][name], -1 if name in LOWER_IS_BETTER else 1
    worst = min(sign * end for end in results["intervals"].get(name, [value]))
    best = best_baseline(results)
    if best and worst <= sign * best[1]:
        yield (
            "not_above_baseline",
            f"The {name} of {value:.3f} is not clearly better than the {best[0]} baseline's "
            f"{best[1]:.3f}, which needs no model.",
        )
    for twin in TWINS:
        control = results["controls"].get(twin)
        if not control or not control["difference"]:
            continue
        if min(sign * end for end in control["difference"]["interval"]) <= 0:
            yield (
                "not_above_random",
                f"The {name} of {value:.3f} is not clearly better than the {twin} twin's "
                f"{control['metrics'][name]:.3f}, so this score does not show what pretraining "
                "added. Codelengths may still tell the two apart.",
            )
    if (selectivity := results["metrics"].get("selectivity", 1)) < LOW_SELECTIVITY:
        yield (
            "low_selectivity",
            f"Selectivity is only {selectivity:.3f}: the probe learns arbitrary labels of words "
            "almost as well as the real ones. Try a smaller probe, or weight decay.",
        )


def _on_split(results: dict[str, Any], split: str) -> Iterator[tuple[str, str]]:
    counts = results["counts"]
    unit = next(unit for unit in ("sentences", "examples", "words") if f"{split}_{unit}" in counts)
    if (size := counts[f"{split}_{unit}"]) < FEW_TEST_ITEMS:
        yield (
            "small_test_set",
            f"The test set has only {size} {unit}, so the score is rough and its interval too "
            "narrow. Bring more data, or a larger data.test of your own.",
        )
    read = "list" if "list_words" in counts else split
    unknown = counts.get(f"{read}_unknown_words", 0) / max(counts.get(f"{read}_words", 0), 1)
    if unknown > MANY_UNKNOWN:
        yield (
            "unknown_words",
            f"The model does not know {unknown:.0%} of the words, and cannot tell them apart.",
        )


def _on_counts(results: dict[str, Any], expected: Sequence[str]) -> Iterator[tuple[str, str]]:
    if message := skipped_or_replaced(results["counts"], results["other_tests"], expected):
        yield "skipped_or_replaced", message


def skipped_or_replaced(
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
