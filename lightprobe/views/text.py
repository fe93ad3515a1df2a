"""The numbers, lists and sentences that the terminal and the report both show."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from statistics import fmean
from typing import Any

import numpy as np

from datamodules.splitting import SOURCE
from lightprobe.config import registry
from lightprobe.interventions.base import Intervention
from lightprobe.metrics import number, rounded, written
from lightprobe.store.choice import Choice, sign_of, tied_places, transfers_of
from lightprobe.store.result import Effect, Result, describe_place, file_name
from lightprobe_core.escapes import spelt_out

MAX_LIST_ROWS = 30
MAX_NAMED_TIES = 8
MAX_LISTED = 8


def rounded_interval(low: float, high: float) -> str:
    return f"{rounded(low, low, high)} to {rounded(high, low, high)}"


def widest(intervals: Iterable[Sequence[float]]) -> Sequence[float]:
    """It gives a whole column its digits."""
    return max((ends for ends in intervals if ends[0] < ends[1]), key=np.ptp, default=(0, 0))


def with_interval(value: float, low: float, high: float) -> str:
    return f"{rounded(value, low, high)} ({rounded_interval(low, high)})"


def with_deviation(mean: float, deviation: float, places: int | None = None) -> str:
    """Both to the same place. What is NaN is left out."""
    if math.isnan(mean):
        return ""
    shown = [number(float(mean)), number(float(deviation))]
    if places is not None or abs(mean) >= 0.001:
        places = len(shown[0].partition(".")[2]) if places is None else places
        shown = [f"{value:,.{places}f}" for value in (mean, deviation)]
    return shown[0] if math.isnan(deviation) else " ± ".join(shown)


def joined(*parts: str) -> str:
    """Those that are not empty, with commas between."""
    return ", ".join(filter(None, parts))


def listed(items: Iterable[str], word: str = "and", most: int | None = MAX_LISTED) -> str:
    """Such as "a, b and c", with each item once."""
    distinct = list(dict.fromkeys(items))
    if most and len(distinct) > most:
        distinct[most - 1 :] = [f"{len(distinct) - most + 1} others"]
    return f" {word} ".join(filter(None, [", ".join(distinct[:-1]), *distinct[-1:]]))


def printable(text: str) -> str:
    """As `spelt_out`, on one line."""
    return spelt_out(" ".join(text.split()))


def shown_lists(result: Result) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """The title and first rows of each list that a score gave, such as the best units."""
    for name, rows in result.lists.items():
        title = name.replace("_", " ").capitalize()
        if len(rows) > MAX_LIST_ROWS:
            title += f" (the first {MAX_LIST_ROWS} of {len(rows):,} in results.json)"
        yield title, [{key: _flat(row[key]) for key in row} for row in rows[:MAX_LIST_ROWS]]


def _flat(value: Any) -> Any:
    if value is None:
        return ""
    if type(value) is int:  # It names something, and takes no thousands' comma.
        return str(value)
    return " ".join(" · ".join(map(str, value)).split()) if isinstance(value, list) else value


def source_rows(result: Result) -> list[dict[str, Any]]:
    """A row of a table for each held-out source. One of a single class has no AUROC."""
    rows, headline = [], result.headline
    for index, fold in enumerate(result.folds):
        if not fold.test:
            continue
        scores = result.other_tests[fold.test]
        row: dict[str, Any] = {"source": fold.test.removeprefix(SOURCE), "rows": fold.rows}
        if result.nested:
            row["its layer"] = result.nested.layers[index]
        row |= {written(headline): "", "95% interval": ""}
        if headline in scores.metrics:
            ends = scores.interval(headline)
            row[written(headline)] = rounded(scores.metrics[headline], *ends)
            row["95% interval"] = rounded_interval(*ends)
            for name, rival in scores.rivals.items():
                row[name] = rounded(rival.metrics.get(headline, math.nan), *ends)
        if "accuracy" in scores.metrics:
            row["accuracy"] = rounded(scores.metrics["accuracy"], *scores.interval("accuracy"))
        rows.append(row)
    return rows


def hardest_source(result: Result) -> str:
    """Such as "b.csv, with 0.61". Empty if no held-out source has the headline."""
    name = result.headline
    tests = {fold.test: result.other_tests[fold.test] for fold in result.folds if fold.test}
    if not (scored := [test for test in tests if name in tests[test].metrics]):
        return ""
    worst = min(scored, key=lambda test: sign_of(result) * tests[test].metrics[name])
    score = rounded(tests[worst].metrics[name], *tests[worst].interval(name))
    return f"{worst.removeprefix(SOURCE)}, with {score}"


def interventions_in(*results: Result) -> dict[str, type[Intervention]]:
    """Those that reached a verdict."""
    effects = (named for result in results for named in result.interventions.items())
    return registry.interventions_of({name for name, effect in effects if effect.verdict})


def describe_verdicts(name: str, results: Sequence[Result]) -> str:
    """Where an intervention found use, over results that differ only in their layer."""
    intervention = interventions_in(*results)[name]
    effects: dict[Any, Effect] = {
        result.provenance.layer: result.interventions[name] for result in results
    }
    by_verdict: dict[str, list[int]] = {}
    for layer in sorted(effects):
        by_verdict.setdefault(effects[layer].verdict, []).append(layer)
    text = f"By {intervention.doing}, the verdict is "
    text += "; ".join(f'"{verdict}" at {_ranges(layers)}' for verdict, layers in by_verdict.items())
    if used := by_verdict.get("used"):
        top = max(used, key=lambda layer: effects[layer][intervention.effect])
        text += f". Where it is used, the effect is largest at layer {top}"
        text += f", with {effects[top][intervention.effect]:.3g} bits"
    return f"{text}."


def _ranges(layers: Sequence[int]) -> str:
    """Such as "layers 0 to 3, 5"."""
    groups = groupby(enumerate(layers), lambda pair: pair[1] - pair[0])
    runs = [[layer for _, layer in run] for _, run in groups]
    names = (f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
    return f"{'layers' if len(layers) > 1 else 'layer'} {', '.join(names)}"


def describe_choice(choice: Choice) -> Iterator[str]:
    """Sentences on the nested score and on the tied layers, where there are any."""
    saved = choice.saved[0].results
    name, ends = saved.headline, saved.interval(saved.headline)
    if choice.is_led_by_nested:
        alone = fmean(cell.score() for cell in choice.saved)
        yield (
            f"The test {written(name)} is nested: each fold chose its own layer without its test "
            f"rows. Alone, {describe_place(saved)} gets {rounded(alone, *ends)}, which the choice "
            "can flatter."
        )
    elif choice.nested:
        value = fmean(nested.results.metrics[name] for nested in choice.nested)
        yield (
            "Under cross-validation, test rows have a say in which layer is best, which can "
            f"flatter it. With each fold choosing by its own dev split, the {written(name)} "
            f"is {rounded(value, *ends)}."
        )
    if len(choice.tied) < 2:
        return
    places = tied_places(choice).split("; ")
    if len(places) > MAX_NAMED_TIES:
        places[MAX_NAMED_TIES:] = [f"{len(places) - MAX_NAMED_TIES:,} more"]
    if places[0].isdecimal() or places == [describe_place(saved)]:
        yield f"{len(choice.tied)} settings of that layer are tied, within one standard error."
    else:
        kind = "layers " if places[0][0].isdecimal() else ""
        yield f"Tied, within one standard error: {kind}{'; '.join(places)}."
    for test in transfers_of(choice):
        ends = saved.other_tests[test].interval(name)
        low, high = (rounded(end, *ends) for end in choice.range_on(test))
        yield f"On {file_name(test)}, the tied get {written(name)} {low} to {high}."
