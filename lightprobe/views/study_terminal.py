"""A study on standard output: a row for each setting, then what matters most."""

import math
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from rich.console import Console

from datamodules.splitting import TRANSFER
from lightprobe.store.checkpoints import MODEL_KEYS, STEP
from lightprobe.store.choice import Choice, Scored, as_reported, standing, standing_of
from lightprobe.store.definitions import Definitions
from lightprobe.store.files import Results
from lightprobe.store.frames import CHOSEN_KEYS, short_names, summary_of, telling_keys
from lightprobe.store.older import describe_older
from lightprobe.store.ties import describe_choice, describe_models
from lightprobe.views.effects import describe_layers, interventions_in
from lightprobe.views.terminal import show_cautions, show_results, table_of, with_deviation
from lightprobe.views.warnings.evidence import Note, warning_kind, warnings_by_kind

MAX_DESCRIBED = 8
MAX_SHOWN_ROWS = 60

Cells = Sequence[Results]


def show_study(cells: Cells, folders: Mapping[str, Path], console: Console) -> None:
    """`folders` are by the cells' ids."""
    study = summary_of([Scored.stored(results, folders[results["id"]]) for results in cells])
    summary, choices, defined = study.table, study.choices, Definitions.stored_in(*cells)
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
    marks = {id(candidate): "tied" for choice in choices.values() for candidate in choice.tied}
    for choice in choices.values():
        marks[id(choice.saved)] = "chosen, nested" if choice.is_led_by_nested else "chosen"
    rows = summary.assign(mark=[marks.get(id(x), "") for x in study.cells] if is_best.any() else "")
    if STEP in keys and is_best.any() and len(rows) > MAX_SHOWN_ROWS // 2:
        rows = rows[is_best].assign(mark="")  # Or early checkpoints would crowd out the last.
        cut = "Each checkpoint is at its chosen layer. summary.csv has all layers."
    elif {*CHOSEN_KEYS} <= {*keys} and len(rows) > MAX_SHOWN_ROWS:
        ranked = rows.loc[sorted(rows.index, key=lambda row: standing_of(study.cells[row]))]
        rows = ranked.drop_duplicates([k for k in keys if k != "backbone.head"]).sort_index()
        cut = "Each layer is at its best head. summary.csv has all heads."
    elif is_best.sum() > 1 and len(rows) > MAX_SHOWN_ROWS:
        rows = rows[is_best].assign(mark="")
        cut = "Each row is at its chosen layer. summary.csv has all layers."
    _show_rows(rows, keys, columns | {"mark": "", "layer_score": "layer alone"}, console)
    if len(rows) < len(summary):
        console.print(cut)
    if direction := defined.direction(names):
        console.print(direction, soft_wrap=True)
    if summary["seeds"].max() > 1:
        console.print("± is the standard deviation over seeds.")

    best = summary[is_best] if is_best.any() else summary
    if is_best.sum() == 1 and summary["seeds"].max() == 1:
        [choice] = choices.values()
        winner = choice.saved[0].results
        _show_best(cells, choice, console)
        place = "head" if "backbone.head" in keys else "layer"
        console.print(f"The best {place}'s probe is in {folders[winner['id']]}", soft_wrap=True)
    else:
        _show_transfer(cells, best, keys, console)
        _show_choices(summary, choices, keys, console)
        cells = as_reported(cells, choices.values())
        chosen = {cell.results["id"] for choice in choices.values() for cell in choice.saved}
        places = {n for n, cell in enumerate(cells) if cell["id"] in chosen}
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
        if older := describe_older(*cells):
            console.print(older, style="yellow", soft_wrap=True)


def _show_rows(
    summary: pd.DataFrame, keys: Sequence[str], columns: Mapping[str, str], console: Console
) -> None:
    def shown(row: Mapping[Any, Any], name: str) -> str:
        if isinstance(row[name], str):
            return row[name]
        is_plain = name.startswith("baseline.") or name == "layer_score"
        deviation = math.nan if is_plain else row[f"{name}_seed_sd"]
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


def _show_choices(
    summary: pd.DataFrame, choices: Mapping[int, Choice], keys: Sequence[str], console: Console
) -> None:
    """Each choice's nested score and ties, and then how the models of each setting compare."""
    if "layer_score" in summary and (STEP in keys or len(choices) > MAX_DESCRIBED):
        console.print("A chosen layer's score is nested: each fold chose without its test rows.")
    if STEP in keys:  # Checkpoints are a course, and no rivals.
        return
    others = [key for key in keys if key not in CHOSEN_KEYS]
    names = {key: short_names(summary[key]).astype(str) for key in others}
    by_setting: dict[str, dict[str, Choice]] = {}
    for row, choice in choices.items():
        model = "@".join(names[key][row] for key in others if key in MODEL_KEYS)
        setting = ", ".join(f"{key}={names[key][row]}" for key in others if key not in MODEL_KEYS)
        by_setting.setdefault(setting, {})[model] = choice
        if len(choices) <= MAX_DESCRIBED and (text := " ".join(describe_choice(choice))):
            console.print(_about(", ".join(filter(None, [model, setting])), text), soft_wrap=True)
    if len(choices) > MAX_DESCRIBED and "tied_layers" in summary:
        console.print("summary.csv names the layers that are tied with each chosen one.")
    for setting, models in by_setting.items() if len(by_setting) <= MAX_DESCRIBED else ():
        for line in describe_models(models):
            console.print(_about(setting, line), soft_wrap=True)


def _about(subject: str, text: str) -> str:
    return f"{subject}: {text}" if subject else text


def _show_best(cells: Cells, choice: Choice, console: Console) -> None:
    """Where only the layer varies, one cell is the answer."""
    best = choice.reported[0].results
    show_results(best, console)
    for line in describe_choice(choice):
        console.print(line, soft_wrap=True)
    for name in interventions_in(*cells):
        worst_first = sorted(cells, key=standing)[::-1]
        by_layer = {cell["provenance"]["layer"]: cell for cell in worst_first}
        scope = "At each layer's best head: " * (len(by_layer) < len(cells))
        console.print(scope + describe_layers(name, [*by_layer.values()]), soft_wrap=True)
    _show_other_warnings(cells, {*map(warning_kind, best["warnings"])}, console)


def _show_other_warnings(cells: Cells, shown: Container[str], console: Console) -> None:
    others = [f"{k} ({len(own)})" for k, own in warnings_by_kind(cells).items() if k not in shown]
    if others:
        console.print(
            f"Other layers also have these warnings: {', '.join(others)}.", soft_wrap=True
        )
