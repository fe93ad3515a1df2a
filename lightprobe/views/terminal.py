"""Results as short tables on standard output."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from lightprobe.store.definitions import Definitions
from lightprobe.store.older import describe_older
from lightprobe.store.places import describe_place
from lightprobe.views.effects import interventions_in
from lightprobe.views.lists import shown_lists
from lightprobe.views.twins import describe_twin
from lightprobe.views.warnings.evidence import Note


def plain_console() -> Console:
    """Users' names and labels are shown as they are, never as markup."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200  # A log should not have its numbers folded.
    return console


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


def table_of(columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> Table:
    """Columns with nothing in them are left out."""
    kept = [n for n in range(len(columns)) if any(row[n] != "" for row in rows)]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for n in kept:
        table.add_column(columns[n], overflow="fold")
    for row in rows:
        table.add_row(*(number(row[n]) for n in kept))
    return table


def show_results(results: Mapping[str, Any], console: Console) -> None:
    config, defined = results["config"], Definitions.stored_in(results)
    console.print(
        f"\n{config['task']} from {config['backbone']['name']}, "
        f"{describe_place(results)}, {config['protocol']} protocol\n"
    )
    console.print(_scores_table(results, defined))
    if meaning := describe_twin(results, defined):
        console.print(f"\n{meaning}", style="bold", soft_wrap=True)
    if results["definitions"]["loss_unit"] != "bits":  # Each quantity is a result of its own.
        for name, scores in results["heads"].items():
            console.print(f"\n{name}\n")
            console.print(_scores_table(scores | {"headline": results["headline"]}, defined))
    for name, scores in results["other_tests"].items():
        title = name.removeprefix("transfer:").replace(
            "unseen:", "the groups unseen in training of ", 1
        )
        console.print(f"\nTested on {title}\n")
        console.print(_scores_table(scores | {"headline": results["headline"]}, defined))
    for name, kind in interventions_in(results).items():
        console.print(f"\n{kind.doing.capitalize()}\n")
        console.print(_effects_table(measured := results["interventions"][name]))
        console.print(f"\n{kind.finding(measured)}", soft_wrap=True)
    for title, rows in shown_lists(results):
        console.print(f"\n{title}\n")
        console.print(table_of(list(rows[0]), [list(row.values()) for row in rows]))
    console.print()
    if direction := defined.direction(results["metrics"]):
        console.print(direction, soft_wrap=True)
    if "recall_at_fpr" in results["metrics"]:
        rate = config["data"]["false_positive_rate"]
        count = f"{results['training']['threshold_negatives']:,.0f}"
        is_by_folds = results["folds"] and config["protocol"] == "sound"
        whose = "the other folds'" if is_by_folds else count
        console.print(
            f"recall_at_fpr and false_positive_rate take {results['classes'][1]!r} as positive, at "
            f"a threshold that was set on {whose} "
            f"negatives for a rate of at most {rate * 100:g}%.",
            soft_wrap=True,
        )
    if older := describe_older(results):
        console.print(older, style="yellow", soft_wrap=True)
    warnings = [warning["message"] for warning in results["warnings"]]
    show_cautions([*warnings, *map(Note, results["notes"])], console)


def show_cautions(messages: Iterable[str], console: Console) -> None:
    for message in filter(None, messages):
        if isinstance(message, Note):
            console.print(f"Note: {message}", soft_wrap=True)
        else:
            console.print(f"Warning: {message}", style="yellow", soft_wrap=True)


def _effects_table(measured: Mapping[str, Any]) -> Table:
    """A row for each strength, or else for each number."""
    if rows := measured.get("strengths"):
        keys = [key for key in rows[0]["intervals"] if not key.startswith("above")]
        shown = [[f"{row['strength']:g}", *(row[key] for key in keys)] for row in rows]
        return table_of(["strength", *keys], shown)
    names = [key for key in measured if key in measured["intervals"] or key == "rank"]
    return table_of(
        ["measure", "value", "95% interval"],
        [
            [key, measured[key], " to ".join(map(number, measured["intervals"].get(key, [])))]
            for key in names
        ],
    )


def _scores_table(scores: Mapping[str, Any], defined: Definitions) -> Table:
    controls = scores.get("controls", {})

    def shown(own: Mapping[str, Any], name: str) -> str:
        bound = "at least " if name in own["lower_bounds"] else ""
        return bound + number(own["metrics"][name]) if name in own["metrics"] else ""

    names = sorted(
        (
            x
            for x in scores["metrics"]
            if x == scores["headline"] or defined.metric(x).shown != "nowhere"
        ),
        key=lambda name: (name != scores["headline"], name not in scores["intervals"]),
    )
    rows = [
        [
            defined.metric(name).title,
            shown(scores, name),
            " to ".join(map(number, scores["intervals"].get(name, []))),
            scores.get("spread", {}).get(name, ""),
            "\n".join(
                f"{number(scores['baselines'][baseline])} {baseline}"
                for baseline in scores["baselines_of"].get(name, [])
            ),
            *(shown(control, name) for control in controls.values()),
        ]
        for name in names
    ]
    return table_of(["score", "value", "95% interval", "sd of folds", "baseline", *controls], rows)
