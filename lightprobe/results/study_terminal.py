"""A study on standard output: a row for each setting, then what matters most."""

import math
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from rich.console import Console

from datamodules.splitting import TRANSFER
from lightprobe.results.cautions import Note, warning_kind, warnings_by_kind
from lightprobe.results.checkpoints import STEP
from lightprobe.results.definitions import Definitions
from lightprobe.results.effects import describe_layers, interventions_in
from lightprobe.results.frames import CHOSEN_ON_DEV, frame_of, short_names, summarise, telling_keys
from lightprobe.results.nested import describe_nested
from lightprobe.results.older import describe_older
from lightprobe.results.terminal import show_cautions, show_results, table_of, with_deviation

MAX_SHOWN_ROWS = 60

Cells = Sequence[Mapping[str, Any]]


def show_study(cells: Cells, folders: Mapping[str, Path], console: Console) -> None:
    """`folders` are by the cells' ids."""
    frame = frame_of(cells)
    summary, defined = summarise(frame), Definitions.stored_in(*cells)
    keys = telling_keys(summary, summary.columns[: list(summary.columns).index("headline")], [])
    keys += ["method"] * ("method" in summary and "method" not in keys)
    names = [*summary["headline"], *(metric.name for metric in defined.shown("everywhere"))]
    columns = {name: defined.metric(name).title for name in names}
    columns |= {f"control.random.{name}": f"random {title}" for name, title in columns.items()}
    columns |= {
        f"baseline.{name}": name
        for results in cells
        for name in results["baselines_of"].get(results["headline"], [])
    }
    for name, kind in interventions_in(*cells).items():
        columns |= {f"{name}.{kind.effect}": f"{name} (bits)", f"{name}.{kind.control}": "control"}
    is_best = summary.get("best_layer", pd.Series(False, summary.index))
    marks = ["best on dev" * bool(own) for own in is_best]
    rows = summary.assign(mark=marks)
    if STEP in keys and is_best.any() and len(rows) > MAX_SHOWN_ROWS // 2:
        rows = rows[is_best].assign(mark="")  # Or early checkpoints would crowd out the last.
        cut = "Each checkpoint is at its best layer on dev. summary.csv has all layers."
    elif {*CHOSEN_ON_DEV} <= {*keys} and len(rows) > MAX_SHOWN_ROWS:
        ranked = rows.sort_values("dev_loss", kind="stable")
        rows = ranked.drop_duplicates([k for k in keys if k != "backbone.head"]).sort_index()
        cut = "Each layer is at its best head on dev. summary.csv has all heads."
    elif is_best.sum() > 1 and len(rows) > MAX_SHOWN_ROWS:
        rows = rows[is_best].assign(mark="")
        cut = "Each row is at its best layer on dev. summary.csv has all layers."
    _show_rows(rows, keys, columns | {"mark": ""}, console)
    if len(rows) < len(summary):
        console.print(cut)
    if direction := defined.direction(names):
        console.print(direction, soft_wrap=True)
    if summary["seeds"].max() > 1:
        console.print("± is the standard deviation over seeds.")

    best = summary[is_best] if is_best.any() else summary
    if is_best.sum() == 1 and summary["seeds"].max() == 1:
        found = frame.reset_index().merge(best.filter(CHOSEN_ON_DEV))
        winner = cells[found["index"].iloc[0]]
        _show_best(cells, winner, console)
        place = "head" if "backbone.head" in keys else "layer"
        console.print(f"The best {place}'s probe is in {folders[winner['id']]}", soft_wrap=True)
    else:
        _show_transfer(cells, best, keys, console)
        chosen = set(frame.merge(best[keys], on=keys)["cell"]) if keys else set()
        places = {n for n, cell in enumerate(cells) if cell["id"] in chosen or not is_best.any()}
        warned = {k: x for k, x in warnings_by_kind(cells).items() if places & x.keys()}
        for messages in warned.values():
            # A best layer's message is the one that the tables above bear out.
            index = min(places & messages.keys())
            scope = f"in {len(messages):,} of {len(cells):,} cells, such as"
            message = f"Warning {scope} {folders[cells[index]['id']].name}: {messages[index]}"
            console.print(message, style="yellow", soft_wrap=True)
        _show_other_warnings(cells, warned, console)
        notes = dict.fromkeys(note for results in cells for note in results["notes"])
        show_cautions(map(Note, notes), console)
        if is_best.any() and any(cell["folds"] for cell in cells):
            console.print(
                "Under cross-validation, a best layer's score can flatter it. The report's "
                "findings give the score without that.",
                style="yellow",
                soft_wrap=True,
            )
        if older := describe_older(*cells):
            console.print(older, style="yellow", soft_wrap=True)


def _show_rows(
    summary: pd.DataFrame, keys: Sequence[str], columns: Mapping[str, str], console: Console
) -> None:
    def shown(row: Mapping[Any, Any], name: str) -> str:
        if isinstance(row[name], str):
            return row[name]
        deviation = math.nan if name.startswith("baseline.") else row[f"{name}_seed_sd"]
        return with_deviation(row[name], deviation)

    columns = {name: title for name, title in columns.items() if name in summary}
    named = summary.assign(**{key: short_names(summary[key]) for key in keys})
    if STEP in keys:
        named[STEP] = named[STEP].map("{:,.0f}".format, na_action="ignore").fillna("")
    if "backbone.head" in keys:  # Beside a site that has none, pandas makes the heads floats.
        named["backbone.head"] = ["" if pd.isna(x) else int(x) for x in named["backbone.head"]]
    rows = [
        [*(str(row[key]) for key in keys), *(shown(row, name) for name in columns)]
        for row in named.head(MAX_SHOWN_ROWS).to_dict("records")
    ]
    console.print("", table_of([*keys, *columns.values()], rows), "")
    if len(summary) > MAX_SHOWN_ROWS:
        console.print(f"summary.csv has {len(summary) - MAX_SHOWN_ROWS:,} more rows.")


def _show_transfer(cells: Cells, best: pd.DataFrame, keys: Sequence[str], console: Console) -> None:
    """With several training files, this is the matrix of those against the test files."""
    tests = list(
        dict.fromkeys(x for cell in cells for x in cell["other_tests"] if x.startswith(TRANSFER))
    )
    titles = short_names(pd.Series([test.removeprefix(TRANSFER) for test in tests], dtype=object))
    for headline, rows in best.groupby("headline") if tests else ():
        console.print(f"\nTransfer: the {headline} of each probe on each test")
        columns = {f"{test}.{headline}": x for test, x in zip(tests, titles, strict=True)}
        _show_rows(rows, keys, {str(headline): "own test"} | columns, console)


def _show_best(cells: Cells, best: Mapping[str, Any], console: Console) -> None:
    """Where only the layer varies, one cell is the answer."""
    show_results(best, console)
    if nested := describe_nested(best, cells):
        console.print(nested, style="yellow", soft_wrap=True)
    for name in interventions_in(*cells):
        worst_first = sorted(cells, key=lambda cell: -cell["training"]["dev_loss"])
        by_layer = {cell["provenance"]["layer"]: cell for cell in worst_first}
        scope = "At each layer's best head on dev: " * (len(by_layer) < len(cells))
        console.print(scope + describe_layers(name, [*by_layer.values()]), soft_wrap=True)
    _show_other_warnings(cells, {*map(warning_kind, best["warnings"])}, console)


def _show_other_warnings(cells: Cells, shown: Container[str], console: Console) -> None:
    others = [f"{k} ({len(own)})" for k, own in warnings_by_kind(cells).items() if k not in shown]
    if others:
        console.print(
            f"Other layers also have these warnings: {', '.join(others)}.", soft_wrap=True
        )
