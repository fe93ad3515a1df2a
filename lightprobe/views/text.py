"""Stored interventions as columns and as sentences."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from lightprobe.config import registry
from lightprobe.interventions.base import Intervention, Measured

Cell = Mapping[str, Any]


def interventions_in(*cells: Cell) -> dict[str, type[Intervention]]:
    return registry.interventions_of({name for c in cells for name in c.get("interventions", {})})


def effect_columns(results: Cell) -> dict[str, Any]:
    """`erase.damage_bits`, and after an `@` the same for one class or strength."""
    row: dict[str, Any] = {}
    for name, measured in results.get("interventions", {}).items():
        parts = {"": measured} | {f"@{k}": x for k, x in measured.get("by_class", {}).items()}
        parts |= {f"@{own['strength']:g}": own for own in measured.get("strengths", [])}
        for part, own in parts.items():
            row |= {f"{name}.{key}{part}{end}": value for key, end, value in _numbers(own)}
    return row


def _numbers(measured: Measured) -> Iterator[tuple[str, str, Any]]:
    for key, value in measured.items():
        if isinstance(value, int | float | str) and key != "strength":
            yield key, "", value
        for end, bound in zip(("_low", "_high"), measured["intervals"].get(key, ()), strict=False):
            yield key, end, bound


def describe_layers(name: str, cells: Sequence[Cell]) -> str:
    """Where an intervention found use, over cells that differ only in their layer."""
    kind = interventions_in(*cells)[name]
    found = {cell["provenance"]["layer"]: cell["interventions"][name] for cell in cells}
    layers: dict[str, list[int]] = {}
    for layer in sorted(found):
        layers.setdefault(found[layer]["verdict"], []).append(layer)
    text = f"By {kind.doing}, the verdict is "
    text += "; ".join(f'"{verdict}" at {_runs(own)}' for verdict, own in layers.items())
    if used := layers.get("used"):
        top = max(used, key=lambda layer: found[layer][kind.effect])
        text += f". Where it is used, the effect is largest at layer {top}"
        text += f", with {found[top][kind.effect]:.3g} bits"
    return f"{text}."


def _runs(layers: Sequence[int]) -> str:
    """Such as "layers 0 to 3, 5"."""
    runs = [[x for _, x in run] for _, run in groupby(enumerate(layers), lambda x: x[1] - x[0])]
    names = (f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
    return f"layer{'s' * (len(layers) > 1)} {', '.join(names)}"


MAX_SHOWN_ROWS = 30


def shown_lists(results: Mapping[str, Any]) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """Each one's title, and its first rows. A list within a row becomes one text."""
    for name, rows in results.get("lists", {}).items():
        title = name.replace("_", " ").capitalize()
        if len(rows) > MAX_SHOWN_ROWS:
            title += f" (the first {MAX_SHOWN_ROWS} of {len(rows):,} in results.json)"
        yield title, [{k: _flat(x) for k, x in row.items()} for row in rows[:MAX_SHOWN_ROWS]]


def _flat(value: Any) -> Any:
    if type(value) is int:  # It names something, and takes no thousands' comma.
        return str(value)
    return " ".join(" · ".join(map(str, value)).split()) if isinstance(value, list) else value


def number(value: Any) -> str:
    if not isinstance(value, float):
        return f"{value:,}" if type(value) is int else str(value)
    if 0 < abs(value) < 0.001:
        return f"{value:.2g}"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.{4 if abs(value) < 10 else 2}f}"


def with_deviation(mean: float, deviation: float, places: int | None = None) -> str:
    """Both to the same place. What is NaN is left out."""
    if math.isnan(mean):
        return ""
    shown = [number(float(mean)), number(float(deviation))]
    if places is not None or abs(mean) >= 0.001:
        places = len(shown[0].partition(".")[2]) if places is None else places
        shown = [f"{value:,.{places}f}" for value in (mean, deviation)]
    return shown[0] if math.isnan(deviation) else " ± ".join(shown)
