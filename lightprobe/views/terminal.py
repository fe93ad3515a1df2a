"""Results on standard output: the answer, then a run's tables or a study's chart."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table

from datamodules.splitting import SOURCE, TRANSFER, UNSEEN
from lightprobe.metrics import number, places_for, rounded, written
from lightprobe.store.choice import Choice, as_reported, standing
from lightprobe.store.definitions import Definitions
from lightprobe.store.evidence import Evidence
from lightprobe.store.files import describe_older
from lightprobe.store.frames import STEP, short_names, telling_keys
from lightprobe.store.result import Effect, Result, Scores, TestScores, describe_place
from lightprobe.store.study import Study
from lightprobe.views.answer import MAX_MODELS, answer_of_run, answers, reported_warnings
from lightprobe.views.chart import layer_charts
from lightprobe.views.replies import edits_of, replies_by_prompt
from lightprobe.views.text import (
    describe_verdicts,
    interventions_in,
    joined,
    printable,
    rounded_interval,
    shown_lists,
    source_rows,
    widest,
    with_deviation,
    with_interval,
)
from lightprobe.views.warnings.judging import Note
from lightprobe_core.escapes import TextConsole

MAX_ANSWERS = 4
FEW_ROWS = 8
"""A study with more shows only its chosen layers."""
MAX_SHOWN_ROWS = 60
KEY_TITLES = {"backbone.name": "model", "backbone.layer": "layer", "backbone.head": "head"}


def plain_console() -> Console:
    """Users' names and labels are shown as text, never as markup or as escape codes."""
    console = TextConsole(markup=False, highlight=False, emoji=False)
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
        kind, style = ("Note", None) if isinstance(message, Note) else ("Warning", "yellow")
        console.print(f"{kind}: {message}", style=style, soft_wrap=not console.is_terminal)


def _show_lines(lines: Iterable[str], console: Console, style: str | None = None) -> None:
    for line in filter(None, lines):
        console.print(line, style=style, soft_wrap=True)


def show_results(result: Result, console: Console) -> None:
    config, defined = result.config, Definitions.stored_in(result)
    console.print(f"\n{answer_of_run(result)}", style="bold", soft_wrap=not console.is_terminal)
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
        console.print(f"\n{meaning}", soft_wrap=True)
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
    def shown(score: float, name: str) -> str:
        return rounded(score, *scores.interval(name))

    def value(probe: Scores, name: str) -> str:
        text = shown(probe.metrics.get(name, math.nan), name)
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
            rounded_interval(*scores.interval(name)) if name in scores.intervals else "",
            shown(spread.get(name, math.nan), name),
            "\n".join(
                f"{shown(scores.baselines[baseline], name)} {baseline}"
                for baseline in scores.baselines_of.get(name, [])
            ),
            *(value(control, name) for control in scores.controls.values()),
        ]
        for name in names
    ]
    columns = ["score", "value", "95% interval", "sd of folds", "baseline", *scores.controls]
    return table_of(columns, rows)


def _leads_table(result: Result) -> Table:
    headline = result.headline
    rows = [
        [
            name,
            rounded(rival.metrics[headline], *result.interval(headline)),
            rounded(lead.value, *lead.interval),
            rounded_interval(*lead.interval),
        ]
        for name, rival in result.rival_baselines.items()
        if (lead := rival.difference)
    ]
    return table_of(["baseline", written(headline), "the probe's lead", "95% interval"], rows)


def _effect_table(effect: Effect) -> Table:
    """A row for each strength, or else for each number."""
    if steps := effect.strengths:
        keys = [key for key in steps[0].intervals if not key.startswith("above")]
        columns = [[f"{step['strength']:g}" for step in steps]]
        for key in keys:
            # A control has the digits of what it is set beside.
            alike = [name for name in keys if name.split("_")[-1] == key.split("_")[-1]]
            ends = widest(step.intervals[name] for step in steps for name in alike)
            columns.append(
                ["" if step[key] is None else rounded(step[key], *ends) for step in steps]
            )
        return table_of(["strength", *keys], [*zip(*columns, strict=True)])
    rows = [["rank", effect["rank"], ""]] if "rank" in effect else []
    for key, ends in effect.intervals.items():
        value = "" if effect[key] is None else rounded(effect[key], *ends)
        rows.append([key, value, rounded_interval(*ends)])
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
        f"Pretraining helps: the probe's {headline.title} is {test.shown()} on the model and "
        f"{test.shown(twin)} on its random twin (the same network, untrained)"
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


def show_comparison(frame: pd.DataFrame, console: Console) -> None:
    """What `compare` returned: its conclusions, and then each test."""
    clear = (frame["p_corrected"] < 0.05).sum()
    count = f"Differences that are clear (p_corrected under 0.05): {clear:,} of {len(frame):,}."
    _show_lines([*frame.attrs["models"], count], console)
    shown = frame.assign(metric=frame["metric"].map(written))
    for name in ("difference", "low", "high"):
        shown[name] = [*map(rounded, frame[name], frame["low"], frame["high"])]
    for name in ("p", "p_corrected"):
        shown[name] = [f"{p:#.2g}" if p >= 0.0001 else "< 0.0001" for p in frame[name]]
    console.print("", table_of([*shown.columns], shown.to_numpy().tolist()), "")
    key = [
        "Each difference is the first less the second. Only cells on one test set are paired.",
        "p_corrected allows for these tests, and for any pairs that the choice of a layer hides.",
    ]
    _show_lines(key, console)


def show_study(study: Study, console: Console) -> None:
    """The answer, the curve over layers, a row for each setting, and the warnings on those."""
    _StudyPrinter(study, console).show()


def _interval_of(cell: Result, column: str) -> Sequence[float]:
    """The one that belongs to a column of `summary.csv`."""
    part, _, name = column.rpartition(".")
    source = cell.other_tests.get(part) or cell.interventions.get(part) or cell
    return source.intervals.get(name, (0, 0))


class _StudyPrinter:
    def __init__(self, study: Study, console: Console) -> None:
        self.study = study
        self.cells, self.summary, self.console = study.cells, study.summary, console
        self.folders = {cell.id: folder for folder, cell in study.stored.current.items()}
        reported = as_reported(self.cells, self.summary.choices.values())
        self.reported = {cell.id: cell for cell in reported}
        self.table = table = self.summary.table
        self.is_best = table.get("best_layer", pd.Series(False, table.index))
        self.keys = telling_keys(table, table.columns[: list(table.columns).index("headline")], [])
        """The config keys that name a row."""
        if "method" in table and "method" not in self.keys:
            self.keys.append("method")

    def show(self) -> None:
        console, choices = self.console, [*self.summary.choices.values()]
        self._show_answers()
        charts = layer_charts(self.study, is_plain=console.options.ascii_only)
        _show_lines([f"\n{chart}" for chart in charts], console)
        self._show_scores()
        is_single = len(choices) == 1 and len(choices[0].saved) == 1
        if is_single:
            _show_lines(self._describe_best(choices[0]), console)
            for effect in choices[0].saved[0].results.interventions.values():
                if effect.strengths and effect.verdict:
                    console.print("", _effect_table(effect), "")
        elif len(choices) > min(len(self.study.leading), MAX_MODELS) or self._has_questions:
            self._show_transfer()
        for cell in [cell for cell in self.cells if replies_by_prompt(cell)][:1]:
            _show_replies(cell, console)
        show_cautions(reported_warnings(self.study, choices), console)
        _show_lines([describe_older(*self.cells)], console, style="yellow")
        if is_single:
            place = "head" if "backbone.head" in self.keys else "layer"
            folder = self.folders[choices[0].saved[0].results.id]
            _show_lines([f"The best {place}'s probe is in {folder}"], console)

    @property
    def _has_questions(self) -> bool:
        return len(self.study.best_of_questions) > 1

    def _show_answers(self) -> None:
        found = answers(self.study)
        for title, paragraphs in [*found.items()][:MAX_ANSWERS]:
            self.console.print(f"\n{title}", style="bold", soft_wrap=True)
            for text in paragraphs:  # A log keeps each on one line, for grep.
                self.console.print(text, soft_wrap=not self.console.is_terminal)
        if len(found) > MAX_ANSWERS:
            self.console.print(f"\nThe report answers {len(found) - MAX_ANSWERS:,} more questions.")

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
        rows = self._marked_rows()
        if is_cut := self.is_best.any() and len(rows) > FEW_ROWS:
            rows = self.table[self.is_best]
        self._show_rows(rows, columns | {"mark": "", "layer_score": "layer alone"})
        if is_cut:
            self.console.print("Each row is at its chosen layer. summary.csv has all layers.")
        if "layer_score" in rows and (len(self.summary.choices) > MAX_MODELS or STEP in self.keys):
            self.console.print(
                "A chosen layer's score is nested: each fold chose without its test."
            )
        _show_lines([defined.direction(names)], self.console)
        if self.table["seeds"].max() > 1:
            self.console.print("± is the standard deviation over seeds.")

    def _marked_rows(self) -> pd.DataFrame:
        if not self.is_best.any():
            return self.table
        candidates, choices = self.summary.cells, self.summary.choices.values()
        marks = {id(candidate): "tied" for choice in choices for candidate in choice.tied}
        for choice in choices:
            marks[id(choice.saved)] = "chosen, nested" if choice.is_led_by_nested else "chosen"
        return self.table.assign(mark=[marks.get(id(candidate), "") for candidate in candidates])

    def _show_rows(self, rows: pd.DataFrame, columns: Mapping[str, str]) -> None:
        """`columns` has a title for each name. Those that the rows lack are left out."""

        shown = rows.index[:MAX_SHOWN_ROWS]
        cells = [self.reported[self.summary.cells[index][0].results.id] for index in shown]

        def is_plain(name: str) -> bool:
            return name.startswith("baseline.") or name == "layer_score"

        @cache
        def places(name: str) -> int | None:
            names = (cell.headline if is_plain(name) else name for cell in cells)
            found = places_for(*widest(map(_interval_of, cells, names)))
            if found is None and (largest := rows[name].abs().max()) >= 10:
                return len(number(float(largest)).partition(".")[2])
            return found

        def score(row: Mapping[Any, Any], name: str) -> str:
            if isinstance(row[name], str):
                return row[name]
            deviation = math.nan if is_plain(name) else row[f"{name}_seed_sd"]
            return with_deviation(row[name], deviation, places(name))

        columns = {name: title for name, title in columns.items() if name in rows}
        named = rows.assign(**{key: short_names(rows[key]) for key in self.keys})
        for key in {STEP, "backbone.head"} & {*self.keys}:  # Beside a gap, pandas makes floats.
            named[key] = named[key].map("{:,.0f}".format, na_action="ignore").fillna("")
        body = [
            [*(str(row[key]) for key in self.keys), *(score(row, name) for name in columns)]
            for row in named.loc[shown].to_dict("records")
        ]
        titles = [KEY_TITLES.get(key, key) for key in self.keys]
        self.console.print("", table_of([*titles, *columns.values()], body), "")
        if len(rows) > MAX_SHOWN_ROWS:
            self.console.print(f"summary.csv has {len(rows) - MAX_SHOWN_ROWS:,} more rows.")

    def _describe_best(self, choice: Choice) -> Iterator[str]:
        """Where only the layer varies, one cell is the answer. This is what else it found."""
        best, cells = choice.reported[0].results, self.cells
        defined = Definitions.stored_in(best)
        others = [
            f"{defined.metric(name).title} {rounded(best.metrics[name], *ends)}"
            for name, ends in best.intervals.items()
            if name != best.headline and defined.metric(name).shown in ("in_run", "in_report")
        ]
        yield f"Other scores: {joined(*others)}." if others else ""
        yield _describe_threshold(best)
        columns = [
            f"{name} {with_interval(head.metrics[best.headline], *head.interval(best.headline))}"
            for name, head in best.heads.items()
            if best.is_table and best.headline in head.metrics
        ]
        yield f"By column, at that layer alone: {joined(*columns)}." if columns else ""
        by_layer = {cell.provenance.layer: cell for cell in sorted(cells, key=standing)[::-1]}
        scope = "At each layer's best head: " if len(by_layer) < len(cells) else ""
        for name, intervention in interventions_in(best).items():
            yield intervention.finding(best.interventions[name])
            yield scope + describe_verdicts(name, [*by_layer.values()])

    def _show_transfer(self) -> None:
        """With several training files, this is the matrix of those against the test files."""
        tests = dict.fromkeys(test for cell in self.cells for test in cell.other_tests)
        files = {test: test.removeprefix(TRANSFER) for test in tests if test.startswith(TRANSFER)}
        titles = short_names(pd.Series(files, dtype=object))
        best = self.table[self.is_best] if self.is_best.any() else self.table
        for headline, rows in best.groupby("headline") if files else ():
            self.console.print(
                f"\nTransfer: the {written(str(headline))} of each probe on each test"
            )
            columns = {f"{test}.{headline}": title for test, title in titles.items()}
            self._show_rows(rows, {str(headline): "own test"} | columns)
