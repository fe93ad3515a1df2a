"""Choosing a layer under cross-validation, where one fold's dev rows are another's test rows."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from lightprobe.results.terminal import number

Cell = Mapping[str, Any]


def optimism(best: Cell, candidates: Sequence[Cell]) -> float | None:
    """How much of `best`'s headline is lost if each fold picks a candidate by its own dev split."""
    name = best["headline"]
    if len(candidates) < 2 or not all(_has_folds_of(best, cell) for cell in candidates):
        return None
    gaps, weights = [], []
    for own, *others in zip(best["folds"], *(cell["folds"] for cell in candidates), strict=True):
        chosen = min(others, key=lambda fold: fold["training"]["dev_loss"])
        if name in own["metrics"]:
            gaps.append(own["metrics"][name] - chosen["metrics"][name])
            weights.append(max(own["units"].values()))
    return fmean(gaps, weights) if gaps else None


def _has_folds_of(best: Cell, cell: Cell) -> bool:
    """The first release stored no fold's dev loss."""
    is_same = cell["provenance"]["test_set"] == best["provenance"]["test_set"]
    return is_same and bool(cell["folds"]) and "training" in cell["folds"][0]


def describe_nested(best: Cell, candidates: Sequence[Cell]) -> str:
    """A sentence with the score to report, or nothing where there are no folds or no choice."""
    if (gap := optimism(best, candidates)) is None:
        return ""
    name = best["headline"]
    value = best["metrics"][name] - gap
    # Having no resamples, it borrows the interval of the cell that scores most like it.
    like = min(candidates, key=lambda cell: abs(cell["metrics"][name] - value))
    low, high = like["intervals"].get(name, [value] * 2)
    low, high = min(low, value), max(high, value)
    return (
        "Under cross-validation, test rows have a say in which layer is best, which can flatter "
        f"it. With each fold choosing by its own dev split, the {name} is "
        f"{number(value)} (about {number(low)} to {number(high)}). "
        "Report that."
    )
