"""Results on standard output: a cell as a few short tables, and a study as one."""

import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table

from datamodules.splitting import SOURCE, TRANSFER, UNSEEN
from lightprobe.store.choice import Choice, as_reported, standing, standing_of
from lightprobe.store.comparison import describe_models
from lightprobe.store.definitions import Definitions
from lightprobe.store.evidence import Evidence
from lightprobe.store.files import describe_older
from lightprobe.store.frames import CHOSEN_KEYS, MODEL_KEYS, STEP, short_names, telling_keys
from lightprobe.store.result import Effect, Result, Scores, TestScores, describe_place
from lightprobe.store.study import Study
from lightprobe.views.replies import edits_of, printable, replies_by_prompt
from lightprobe.views.text import (
    describe_choice,
    describe_verdicts,
    interval,
    interventions_in,
    joined,
    number,
    shown_lists,
    source_rows,
    with_deviation,
)
from lightprobe.views.warnings.evidence import Note, warnings_by_kind

MAX_DESCRIBED = 8
MAX_SHOWN_ROWS = 60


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
    if result.other_baselines:
        console.print("", _leads_table(result))
    if any(fold.test for fold in result.folds):
        rows = source_rows(result)
        columns = [*dict.fromkeys(key for row in rows for key in row)]
        body = [[row.get(key, "") for key in columns] for row in rows]
        console.print("\nEach source, tested by a probe that was fitted to the others\n")
        console.print(table_of(columns, body))
    if meaning := describe_twin(result):
        console.print(f"\n{meaning}", style="bold", soft_wrap=True)
    parts: dict[str, TestScores] = {}
    if result.is_table:  # Each label column is a result of its own.
        parts |= result.heads
    for name, scores in result.other_tests.items():
        test = name.removeprefix(TRANSFER).replace(UNSEEN, "the groups unseen in training of ", 1)
        if not name.startswith(SOURCE):
            parts[f"Tested on {test}"] = scores
    for title, scores in parts.items():
        console.print(f"\n{title}\n")
        console.print(_scores_table(scores, result.headline, defined, spread={}))
    for name, intervention in interventions_in(result).items():
        console.print(f"\n{intervention.doing.capitalize()}\n")
        console.print(_effect_table(result.interventions[name]))
        console.print(f"\n{intervention.finding(result.interventions[name])}", soft_wrap=True)
    _show_replies(result, console)
    for title, rows in shown_lists(result):
        console.print(f"\n{title}\n")
        console.print(table_of(list(rows[0]), [list(row.values()) for row in rows]))
    console.print()
    _show_lines([defined.direction(result.metrics), _describe_threshold(result)], console)
    _show_lines([describe_older(result)], console, style="yellow")
    warnings = [warning.message for warning in result.warnings]
    show_cautions([*warnings, *map(Note, result.notes)], console)


def _show_replies(result: Result, console: Console) -> None:
    """Those to one prompt: the first whose reply an edit changes."""
    if not (groups := replies_by_prompt(result)):
        return
    shown = max(groups, key=lambda group: len({one.text for one in group if not one.control}) > 1)
    rows = [
        [name, bits, printable(reply.text)]
        for (name, bits), reply in zip(edits_of(result), shown, strict=True)
    ]
    console.print(f"\nReplies at {describe_place(result)} to: {printable(shown[0].prompt)}\n")
    console.print(table_of(["edit", "kl_bits", "reply"], rows))
    console.print(
        f"\nkl_bits is the edit's mean cost over the {len(groups):,} prompts. The report has all "
        "their replies.",
        soft_wrap=True,
    )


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


def _leads_table(result: Result) -> Table:
    rows = [
        [name, rival.metrics[result.headline], lead.value, interval(*lead.interval)]
        for name, rival in result.rival_baselines.items()
        if (lead := rival.difference)
    ]
    return table_of(["baseline", result.headline, "the probe's lead", "95% interval"], rows)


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
    whose = f"the background's {count}" if result.config.data.background else whose
    return (
        f"recall_at_fpr and false_positive_rate take {result.classes[1]!r} as positive, at a "
        f"threshold that was set on {whose} negatives for a rate of at most "
        f"{result.config.data.false_positive_rate * 100:g}%."
    )


def show_study(study: Study, console: Console) -> None:
    """A row for each setting, then what matters most."""
    _StudyPrinter(study, console).show()


class _StudyPrinter:
    def __init__(self, study: Study, console: Console) -> None:
        self.cells, self.summary, self.console = study.cells, study.summary, console
        self.folders = {cell.id: folder for folder, cell in study.stored.current.items()}
        self.table = table = self.summary.table
        self.is_best = table.get("best_layer", pd.Series(False, table.index))
        self.keys = telling_keys(table, table.columns[: list(table.columns).index("headline")], [])
        """The config keys that name a row."""
        if "method" in table and "method" not in self.keys:
            self.keys.append("method")

    def show(self) -> None:
        self._show_scores()
        if self.is_best.sum() == 1 and self.table["seeds"].max() == 1:
            self._show_best(*self.summary.choices.values())
        else:
            self._show_transfer()
            for cell in [cell for cell in self.cells if replies_by_prompt(cell)][:1]:
                _show_replies(cell, self.console)
            _show_lines(self._describe_choices(), self.console)
            self._show_cautions()

    def _show_scores(self) -> None:
        defined = Definitions.stored_in(*self.cells)
        names = [*self.table["headline"], *(metric.name for metric in defined.shown("everywhere"))]
        columns = {name: defined.metric(name).title for name in names}
        columns |= {f"control.random.{name}": f"random {title}" for name, title in columns.items()}
        for cell in self.cells:
            columns |= {
                f"baseline.{name}": name for name in cell.baselines_of.get(cell.headline, [])
            }
        for name, intervention in interventions_in(*self.cells).items():
            columns[f"{name}.{intervention.effect}"] = f"{name} (bits)"
            columns[f"{name}.{intervention.control}"] = "control"
        rows, what_is_cut = self._rows_that_fit()
        self._show_rows(rows, columns | {"mark": "", "layer_score": "layer alone"})
        if len(rows) < len(self.table):
            self.console.print(what_is_cut)
        _show_lines([defined.direction(names)], self.console)
        if self.table["seeds"].max() > 1:
            self.console.print("± is the standard deviation over seeds.")

    def _rows_that_fit(self) -> tuple[pd.DataFrame, str]:
        """With a sentence on how they were picked."""
        table, keys, is_best = self.table, self.keys, self.is_best
        if not is_best.any():
            return table, ""
        if (
            STEP in keys and len(table) > MAX_SHOWN_ROWS // 2
        ):  # Early ones would crowd out the last.
            return table[
                is_best
            ], "Each checkpoint is at its chosen layer. summary.csv has all layers."
        candidates, choices = self.summary.cells, self.summary.choices.values()
        marks = {id(candidate): "tied" for choice in choices for candidate in choice.tied}
        for choice in choices:
            marks[id(choice.saved)] = "chosen, nested" if choice.is_led_by_nested else "chosen"
        marked = table.assign(mark=[marks.get(id(candidate), "") for candidate in candidates])
        if {*CHOSEN_KEYS} <= {*keys} and len(table) > MAX_SHOWN_ROWS:
            ranked = marked.loc[sorted(table.index, key=lambda row: standing_of(candidates[row]))]
            rows = ranked.drop_duplicates([key for key in keys if key != "backbone.head"])
            return rows.sort_index(), "Each layer is at its best head. summary.csv has all heads."
        if is_best.sum() > 1 and len(table) > MAX_SHOWN_ROWS:
            return table[is_best], "Each row is at its chosen layer. summary.csv has all layers."
        return marked, ""

    def _show_rows(self, rows: pd.DataFrame, columns: Mapping[str, str]) -> None:
        """`columns` has a title for each name. Those that the rows lack are left out."""

        def score(row: Mapping[Any, Any], name: str) -> str:
            if isinstance(row[name], str):
                return row[name]
            is_plain = name.startswith("baseline.") or name == "layer_score"
            return with_deviation(row[name], math.nan if is_plain else row[f"{name}_seed_sd"])

        columns = {name: title for name, title in columns.items() if name in rows}
        named = rows.assign(**{key: short_names(rows[key]) for key in self.keys})
        for key in {STEP, "backbone.head"} & {*self.keys}:  # Beside a gap, pandas makes floats.
            named[key] = named[key].map("{:,.0f}".format, na_action="ignore").fillna("")
        body = [
            [*(str(row[key]) for key in self.keys), *(score(row, name) for name in columns)]
            for row in named.head(MAX_SHOWN_ROWS).to_dict("records")
        ]
        self.console.print("", table_of([*self.keys, *columns.values()], body), "")
        if len(rows) > MAX_SHOWN_ROWS:
            self.console.print(f"summary.csv has {len(rows) - MAX_SHOWN_ROWS:,} more rows.")

    def _show_best(self, choice: Choice) -> None:
        """Where only the layer varies, one cell is the answer."""
        best, cells = choice.reported[0].results, self.cells
        show_results(best, self.console)
        lines = [*describe_choice(choice)]
        by_layer = {cell.provenance.layer: cell for cell in sorted(cells, key=standing)[::-1]}
        scope = "At each layer's best head: " if len(by_layer) < len(cells) else ""
        lines += [
            scope + describe_verdicts(name, [*by_layer.values()])
            for name in interventions_in(*cells)
        ]
        lines.append(_describe_other_warnings(cells, {warning.kind for warning in best.warnings}))
        place = "head" if "backbone.head" in self.keys else "layer"
        lines.append(f"The best {place}'s probe is in {self.folders[best.id]}")
        _show_lines(lines, self.console)

    def _show_transfer(self) -> None:
        """With several training files, this is the matrix of those against the test files."""
        tests = dict.fromkeys(test for cell in self.cells for test in cell.other_tests)
        files = {test: test.removeprefix(TRANSFER) for test in tests if test.startswith(TRANSFER)}
        titles = short_names(pd.Series(files, dtype=object))
        best = self.table[self.is_best] if self.is_best.any() else self.table
        for headline, rows in best.groupby("headline") if files else ():
            self.console.print(f"\nTransfer: the {headline} of each probe on each test")
            columns = {f"{test}.{headline}": title for test, title in titles.items()}
            self._show_rows(rows, {str(headline): "own test"} | columns)

    def _describe_choices(self) -> Iterator[str]:
        """Each choice's nested score and ties, and then how the models of each setting compare."""
        table, choices = self.table, self.summary.choices
        if "layer_score" in table and (STEP in self.keys or len(choices) > MAX_DESCRIBED):
            yield "A chosen layer's score is nested: each fold chose without its test rows."
        if STEP in self.keys:  # Checkpoints are a course, and no rivals.
            return
        others = [key for key in self.keys if key not in CHOSEN_KEYS]
        names = {key: short_names(table[key]).astype(str) for key in others}
        by_setting: dict[str, dict[str, Choice]] = {}
        for row, choice in choices.items():
            model = "@".join(names[key][row] for key in others if key in MODEL_KEYS)
            setting = joined(
                *(f"{key}={names[key][row]}" for key in others if key not in MODEL_KEYS)
            )
            by_setting.setdefault(setting, {})[model] = choice
            if len(choices) <= MAX_DESCRIBED and (text := " ".join(describe_choice(choice))):
                yield _about(joined(model, setting), text)
        if len(choices) > MAX_DESCRIBED and "tied_layers" in table:
            yield "summary.csv names the layers that are tied with each chosen one."
        if len(by_setting) <= MAX_DESCRIBED:
            for setting, models in by_setting.items():
                yield from (_about(setting, line) for line in describe_models(models))

    def _show_cautions(self) -> None:
        """A warning is quoted from a chosen cell, whose message the tables above bear out."""
        choices = self.summary.choices.values()
        cells = as_reported(self.cells, choices)
        chosen = {cell.results.id for choice in choices for cell in choice.saved}
        quoted = {}
        for kind, messages in warnings_by_kind(cells).items():
            if examples := [index for index in messages if cells[index].id in chosen]:
                folder = self.folders[cells[examples[0]].id]
                scope = f"in {len(messages):,} of {len(cells):,} cells, such as {folder.name}"
                quoted[kind] = f"Warning {scope}: {messages[examples[0]]}"
        _show_lines(quoted.values(), self.console, style="yellow")
        _show_lines([_describe_other_warnings(cells, quoted)], self.console)
        notes = dict.fromkeys(note for cell in cells for note in cell.notes)
        show_cautions(map(Note, notes), self.console)
        _show_lines([describe_older(*cells)], self.console, style="yellow")


def _describe_other_warnings(cells: Sequence[Result], shown: Container[str]) -> str:
    warned = warnings_by_kind(cells)
    others = joined(*(f"{kind} ({len(warned[kind])})" for kind in warned if kind not in shown))
    return f"Other layers also have these warnings: {others}." if others else ""


def _about(subject: str, text: str) -> str:
    return f"{subject}: {text}" if subject else text
