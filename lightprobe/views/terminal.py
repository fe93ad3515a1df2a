"""Results on standard output: a cell as a few short tables, and a study as a row for each cell."""

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table

from datamodules.splitting import TRANSFER, UNSEEN
from lightprobe.store.choice import Choice, Scored, as_reported, standing, standing_of
from lightprobe.store.definitions import Definitions
from lightprobe.store.files import Results, describe_older
from lightprobe.store.frames import (
    CHOSEN_KEYS,
    MODEL_KEYS,
    STEP,
    short_names,
    summary_of,
    telling_keys,
)
from lightprobe.store.result import Effect, Result, Scores, TestScores, describe_place
from lightprobe.store.ties import describe_choice, describe_models
from lightprobe.views.text import (
    describe_verdicts,
    interval,
    interventions_in,
    number,
    shown_lists,
    with_deviation,
)
from lightprobe.views.warnings.evidence import Evidence, Note, warning_kind, warnings_by_kind

MAX_DESCRIBED = 8
MAX_SHOWN_ROWS = 60

Cells = Sequence[Results]


def plain_console() -> Console:
    """Users' names and labels are shown as they are, never as markup."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200  # A log should not have its numbers folded.
    return console


def table_of(columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> Table:
    """Columns with nothing in them are left out."""
    kept = [n for n in range(len(columns)) if any(row[n] != "" for row in rows)]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for n in kept:
        table.add_column(columns[n], overflow="fold")
    for row in rows:
        table.add_row(*(number(row[n]) for n in kept))
    return table


def show_cautions(messages: Iterable[str], console: Console) -> None:
    for message in filter(None, messages):
        if isinstance(message, Note):
            console.print(f"Note: {message}", soft_wrap=True)
        else:
            console.print(f"Warning: {message}", style="yellow", soft_wrap=True)


def _show_lines(lines: Iterable[str], console: Console, style: str | None = None) -> None:
    for line in filter(None, lines):
        console.print(line, style=style, soft_wrap=True)


def show_results(result: Result, console: Console) -> None:
    config, defined = result.config, Definitions.stored_in(result)
    console.print(
        f"\n{config.task} from {config.backbone.name}, {describe_place(result)}, "
        f"{config.protocol} protocol\n"
    )
    console.print(_scores_table(result, result.headline, defined, result.spread))
    if meaning := describe_twin(result):
        console.print(f"\n{meaning}", style="bold", soft_wrap=True)
    parts: dict[str, TestScores] = {}
    if result.definitions.loss_unit != "bits":  # Each quantity is a result of its own.
        parts |= result.heads
    for name, scores in result.other_tests.items():
        test = name.removeprefix(TRANSFER).replace(UNSEEN, "the groups unseen in training of ", 1)
        parts[f"Tested on {test}"] = scores
    for title, scores in parts.items():
        console.print(f"\n{title}\n")
        console.print(_scores_table(scores, result.headline, defined, spread={}))
    for name, intervention in interventions_in(result).items():
        console.print(f"\n{intervention.doing.capitalize()}\n")
        console.print(_effect_table(result.interventions[name]))
        console.print(f"\n{intervention.finding(result.interventions[name])}", soft_wrap=True)
    for title, rows in shown_lists(result):
        console.print(f"\n{title}\n")
        console.print(table_of(list(rows[0]), [list(row.values()) for row in rows]))
    console.print()
    _show_lines([defined.direction(result.metrics), _describe_threshold(result)], console)
    _show_lines([describe_older(result)], console, style="yellow")
    warnings = [warning.message for warning in result.warnings]
    show_cautions([*warnings, *map(Note, result.notes)], console)


def _scores_table(
    scores: TestScores, headline: str, defined: Definitions, spread: Mapping[str, float]
) -> Table:
    def value(probe: Scores, name: str) -> str:
        text = number(probe.metrics.get(name, ""))
        return f"at least {text}" if text and name in probe.lower_bounds else text

    names = [
        name
        for name in scores.metrics
        if name == headline or defined.metric(name).shown != "nowhere"
    ]
    names.sort(key=lambda name: (name != headline, name not in scores.intervals))
    rows = [
        [
            defined.metric(name).title,
            value(scores, name),
            interval(*scores.intervals.get(name, [])),
            spread.get(name, ""),
            "\n".join(
                f"{number(scores.baselines[baseline])} {baseline}"
                for baseline in scores.baselines_of.get(name, [])
            ),
            *(value(control, name) for control in scores.controls.values()),
        ]
        for name in names
    ]
    columns = ["score", "value", "95% interval", "sd of folds", "baseline", *scores.controls]
    return table_of(columns, rows)


def _effect_table(effect: Effect) -> Table:
    """A row for each strength, or else for each number."""
    if steps := effect.strengths:
        keys = [key for key in steps[0].intervals if not key.startswith("above")]
        rows = [[f"{step['strength']:g}", *(step[key] for key in keys)] for step in steps]
        return table_of(["strength", *keys], rows)
    keys = [key for key in effect if key in effect.intervals or key == "rank"]
    rows = [[key, effect[key], interval(*effect.intervals.get(key, []))] for key in keys]
    return table_of(["measure", "value", "95% interval"], rows)


def describe_twin(result: Result) -> str:
    """What the lead over the random twin means. Empty if it is unclear: a warning then says so."""
    twin = result.controls.get("random")
    if result.config.backbone.init != "pretrained" or not twin or not twin.difference:
        return ""
    headline = Definitions.stored_in(result).metric(result.headline)
    test = Evidence(result, "test", result, headline)
    if not test.is_clearly_better(twin.difference.interval, than=0):
        return ""
    text = (
        f"Pretraining helps: the probe's {headline.name} is {result.score:.3f} on the model and "
        f"{twin.metrics[headline.name]:.3f} on its random twin (the same network, untrained)"
    )
    if "online_bits" in result.metrics:
        ours, theirs = result.metrics["online_bits"], twin.metrics["online_bits"]
        link = "and" if ours < theirs else "but"
        text += f", {link} learning the labels costs {ours:,.0f} bits against {theirs:,.0f}"
    return f"{text}."


def _describe_threshold(result: Result) -> str:
    if "recall_at_fpr" not in result.metrics:
        return ""
    count = f"{result.training['threshold_negatives']:,.0f}"
    whose = "the other folds'" if result.folds and result.is_sound else count
    return (
        f"recall_at_fpr and false_positive_rate take {result.classes[1]!r} as positive, at a "
        f"threshold that was set on {whose} negatives for a rate of at most "
        f"{result.config.data.false_positive_rate * 100:g}%."
    )


def show_study(cells: Cells, folders: Mapping[str, Path], console: Console) -> None:
    """`folders` are by the cells' ids."""
    study = summary_of([Scored.stored(results, folders[results.id]) for results in cells])
    summary, choices, defined = study.table, study.choices, Definitions.stored_in(*cells)
    keys = telling_keys(summary, summary.columns[: list(summary.columns).index("headline")], [])
    keys += ["method"] * ("method" in summary and "method" not in keys)
    names = [*summary["headline"], *(metric.name for metric in defined.shown("everywhere"))]
    columns = {name: defined.metric(name).title for name in names}
    columns |= {f"control.random.{name}": f"random {title}" for name, title in columns.items()}
    columns |= {
        f"baseline.{name}": name
        for results in cells
        for name in results.baselines_of.get(results.headline, [])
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
        console.print(f"The best {place}'s probe is in {folders[winner.id]}", soft_wrap=True)
    else:
        _show_transfer(cells, best, keys, console)
        _show_choices(summary, choices, keys, console)
        cells = as_reported(cells, choices.values())
        chosen = {cell.results.id for choice in choices.values() for cell in choice.saved}
        places = {n for n, cell in enumerate(cells) if cell.id in chosen}
        warned = {k: x for k, x in warnings_by_kind(cells).items() if places & x.keys()}
        for messages in warned.values():
            # A best layer's message is the one that the tables above bear out.
            index = min(places & messages.keys())
            scope = f"in {len(messages):,} of {len(cells):,} cells, such as"
            message = f"Warning {scope} {folders[cells[index].id].name}: {messages[index]}"
            console.print(message, style="yellow", soft_wrap=True)
        _show_other_warnings(cells, warned, console)
        notes = dict.fromkeys(note for results in cells for note in results.notes)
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
        dict.fromkeys(x for cell in cells for x in cell.other_tests if x.startswith(TRANSFER))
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
        by_layer = {cell.provenance.layer: cell for cell in worst_first}
        scope = "At each layer's best head: " * (len(by_layer) < len(cells))
        console.print(scope + describe_verdicts(name, [*by_layer.values()]), soft_wrap=True)
    _show_other_warnings(cells, {*map(warning_kind, best.warnings)}, console)


def _show_other_warnings(cells: Cells, shown: Container[str], console: Console) -> None:
    others = [f"{k} ({len(own)})" for k, own in warnings_by_kind(cells).items() if k not in shown]
    if others:
        console.print(
            f"Other layers also have these warnings: {', '.join(others)}.", soft_wrap=True
        )
