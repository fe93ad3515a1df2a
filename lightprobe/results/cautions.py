"""Reading a result as a reviewer would, and saying in plain words what weakens it."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from lightprobe.registry import TWINS

LOW_SELECTIVITY = 0.1
MANY_UNKNOWN = 0.05
MUCH_REPEATED = 0.02
LOWER_IS_BETTER = {"mse", "dibs", "curve_sum", "online_bits", "variational_bits", "sdl_bits"}
SIZES = ("sentences", "words", "examples", "edges", "pairs", "positives")
"""A split's name and one of these make a count of size. Every other count is of something lost."""


def warnings_for(
    results: dict[str, Any], flags: set[str], repeated: Sequence[float], expected: Sequence[str]
) -> list[dict[str, str]]:
    found = [*_on_score(results), *_on_counts(results, expected)]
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


def _on_score(results: dict[str, Any]) -> Iterator[tuple[str, str]]:
    name = results["headline"]
    value, sign = results["metrics"][name], -1 if name in LOWER_IS_BETTER else 1
    worst = min(sign * end for end in results["intervals"].get(name, [value]))
    rivals = {key: results["baselines"][key] for key in results["baselines_of"].get(name, [])}
    best = max(rivals, key=lambda key: sign * rivals[key], default=None)
    if best and worst <= sign * rivals[best]:
        yield (
            "not_above_baseline",
            f"The {name} of {value:.3f} is not clearly better than the {best} baseline's "
            f"{rivals[best]:.3f}, which needs no model.",
        )
    for twin in TWINS:
        control = results["controls"].get(twin)
        if not control or not control["difference"]:
            continue
        if min(sign * end for end in control["difference"]["interval"]) <= 0:
            yield (
                "not_above_random",
                f"The {name} of {value:.3f} is not clearly better than the {twin} twin's "
                f"{control['metrics'][name]:.3f}, so it shows nothing that those weights learned.",
            )
    if (selectivity := results["metrics"].get("selectivity", 1)) < LOW_SELECTIVITY:
        yield (
            "low_selectivity",
            f"Selectivity is only {selectivity:.3f}: the probe learns arbitrary labels of words "
            "almost as well as the real ones. Try a smaller probe, or weight decay.",
        )


def _on_counts(results: dict[str, Any], expected: Sequence[str]) -> Iterator[tuple[str, str]]:
    counts, splits = results["counts"], ("train", "dev", "test", "list", *results["other_tests"])
    ordinary = {f"{split}_{unit}" for split in splits for unit in (*SIZES, *expected)}
    unknown = counts.get("test_unknown_words", 0) / max(counts.get("test_words", 0), 1)
    if "list_words" in counts:
        unknown = counts.get("list_unknown_words", 0) / counts["list_words"]
    if unknown > MANY_UNKNOWN:
        yield (
            "unknown_words",
            f"The model does not know {unknown:.0%} of the words, and cannot tell them apart.",
        )
    lost = [
        f"{name.replace('_', ' ')} {count:,}"
        for name, count in counts.items()
        if count and name not in ordinary
    ]
    if lost:
        yield "skipped_or_replaced", f"Skipped or replaced: {'; '.join(lost)}."
