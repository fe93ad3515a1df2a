"""`lightprobe answer`: a model's graded reply to each question of a table, ready to be probed."""

import csv
import io
import json
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from backbones.generator import Generator
from datamodules.formats.json_rows import Numeral
from datamodules.formats.sheets import Field, MissingColumns, Sheet, parse_list
from datamodules.formats.table_files import check_encoding, located, read_sheet
from datamodules.tables.columns import Columns
from datamodules.tables.composing import Prompt
from datamodules.tables.grading import is_correct, words_of
from datamodules.tables.row_reader import RowReader
from datamodules.tables.rows import Row
from lightprobe.config.cells import load_experiment
from lightprobe.inference.from_config import row_options
from lightprobe.inference.prompts import generator_of, prompt_ids
from lightprobe.models import source_of
from lightprobe.store.frames import as_text
from lightprobe_core.errors import UserError, each_line
from lightprobe_core.progress import console, progress_bars
from lightprobe_core.storage import atomic_write, value_digest

ADDED = ("reply", "correct", "confidence")
QUESTION = "question"
"""The column for questions that were made from a template."""
READ_KEYS = (
    *("backbone.", "trainer.accelerator", "data.encoding"),
    *("data.chat", "data.generation_prompt", "data.system", "data.template_kwargs"),
)
SEPARATORS = {".csv": ",", ".tsv": "\t"}


class Answer(NamedTuple):
    reply: str
    confidence: float
    is_cut_off: bool


def answer(
    model: str,
    table: Path,
    question: str,
    gold: str,
    out: Path,
    max_new_tokens: int,
    overrides: Sequence[str],
) -> None:
    out = out.expanduser()
    if out.suffix.lower() not in (*SEPARATORS, ".jsonl"):
        raise UserError(f"--out must end in .csv, .tsv or .jsonl, and {out} does not.")
    if max_new_tokens < 1:
        raise UserError(f"--max-new-tokens must be at least 1, not {max_new_tokens}.")
    fixed = {"backbone.name": model, "data.train": str(table)}
    experiment = load_experiment({"task": "label"}, overrides, fixed=fixed)
    given = experiment.given - {"task", "cluster.slurm", *fixed}  # Those are always there.
    if idle := sorted(key for key in given if not key.startswith(READ_KEYS)):
        raise UserError(f"{idle[0]} has no effect on a model's answers. Remove it.")
    config = experiment.only_config
    template = Prompt.parse(question, "--question") if "{" in question else None
    sheet = _read(table, question, template, gold, config.data.encoding)
    questions = template.fill_rows(sheet) if template else sheet.fields(question)
    golds = _golds(sheet, gold)
    rows = _rows(sheet, questions)

    backbone = source_of(config).backbone
    generator = generator_of(backbone, config.trainer.accelerator)
    as_chats = generator.has_chat_template or row_options(config)["chat"]
    prompts = prompt_ids(config, backbone, rows, max_new_tokens, as_chats)
    answers = _answers(generator, backbone.fingerprint, prompts, max_new_tokens, out)

    grades = [is_correct(found.reply, right) for found, right in zip(answers, golds, strict=True)]
    columns = [(name, sheet.values(index)) for index, name in enumerate(sheet.names)]
    columns += [(QUESTION, questions)] if template else []
    is_delimited = out.suffix.lower() in SEPARATORS
    replies = [as_text(found.reply) if is_delimited else found.reply for found in answers]
    added: list[Sequence[Any]] = [replies, [*map(int, grades)], [a.confidence for a in answers]]
    _write(out, [*columns, *zip(ADDED, added, strict=True)])

    print(f"{sum(grades):,} of {len(grades):,} replies are correct. They are in {out}")
    if cut_off := sum(found.is_cut_off for found in answers):
        print(f"Note: --max-new-tokens {max_new_tokens} cut off {cut_off:,} of the replies.")
    if given_away := sum(map(is_correct, (row.text for row in rows), golds)):
        print(f"Note: {given_away:,} of the questions held the answer, so an echo is correct.")
    keys = [f"data.text_column={QUESTION if template else question}", "data.label_column=correct"]
    keys += ["data.baseline_column=confidence", "backbone.pooling=last", *overrides]
    keys += ["data.encoding=utf-8"] if "data.encoding" in given else []
    keys += ["data.generation_prompt=true"] if as_chats else []
    command = shlex.join(["lightprobe", "probe", model, str(out), *keys])
    print(f"To ask whether the model knows when it is right:\n{command}")


def _read(table: Path, question: str, template: Prompt | None, gold: str, encoding: str) -> Sheet:
    path = located(table)
    check_encoding([path], encoding)
    required = [*(template.columns if template else [question]), gold]
    try:
        sheet = read_sheet(path, required, encoding)
    except MissingColumns as error:
        raise UserError(
            f"{path}: --question and --gold need the columns {', '.join(map(repr, required))}, "
            f"and it has {error.seen[:200]!r}."
        ) from None
    for name in (*ADDED, QUESTION) if template else ADDED:
        if name in sheet:
            raise UserError(f"{path} has a column {name!r}, as the output will. Rename yours.")
    for note in sheet.notes:
        console.print(f"Note: {note}", soft_wrap=True)
    return sheet


def _golds(sheet: Sheet, column: str) -> list[list[str]]:
    """A field holds one answer, or a list of those that count."""
    fields = sheet.fields(column)

    def answers(row: int) -> list[str]:
        field = fields[row]
        listed = (parse_list(field) or [field]) if isinstance(field, str) else field
        is_flat = isinstance(listed, list) and not any(isinstance(a, list | dict) for a in listed)
        found = [str(answer) for answer in listed if answer is not None]
        if not (is_flat and any(map(words_of, found))):
            raise UserError(
                f"{sheet.where(row)}: {column!r} must hold an answer, or a list of them."
            )
        return found

    return each_line(answers, range(len(sheet)))


def _rows(sheet: Sheet, questions: Sequence[Field]) -> list[Row]:
    """The questions alone, since any other column might be taken to mark a span."""
    alone = replace(sheet, names=["text"], values=lambda _: questions, notes=[], class_names={})
    columns = replace(Columns.of("text", "label", "span", None), needs_labels=False)
    return RowReader(alone, columns).rows()


def _answers(
    generator: Generator,
    model: object,
    prompts: Sequence[list[int]],
    max_new_tokens: int,
    out: Path,
) -> list[Answer]:
    """Each distinct prompt is answered once. Each batch is kept, for a run that is stopped."""
    journal, settings = out.with_name(f".{out.name}.replies"), value_digest([model, max_new_tokens])
    keys = [value_digest([settings, ids]) for ids in prompts]
    known = _kept_in(journal)
    left = {key: ids for key, ids in zip(keys, prompts, strict=True) if key not in known}
    if left and out.exists():
        raise _taken(out)
    if left:
        total, left_keys = len(set(keys)), list(left)
        if len(left) < total:
            console.print(f"Going on from {total - len(left):,} replies that an earlier run kept.")
        out.parent.mkdir(parents=True, exist_ok=True)
        with progress_bars() as bars, journal.open("a") as file:
            bar = bars.add_task("Answering", total=total, completed=total - len(left))
            for batch in generator.generate(list(left.values()), max_new_tokens):
                new = {
                    left_keys[index]: Answer(
                        reply.text, round(reply.confidence, 6), reply.is_cut_off
                    )
                    for index, reply in batch.items()
                }
                # The line break comes first, to end any line that a kill has cut short.
                print(f"\n{json.dumps(new)}", end="", file=file, flush=True)
                known |= new
                bars.advance(bar, len(new))
    return [known[key] for key in keys]


def _kept_in(journal: Path) -> dict[str, Answer]:
    kept: dict[str, Answer] = {}
    for line in journal.read_bytes().splitlines() if journal.exists() else ():
        with suppress(ValueError, TypeError, AttributeError):
            kept |= {key: Answer(*fields) for key, fields in json.loads(line).items()}
    return kept


def _write(out: Path, columns: Sequence[tuple[str, Sequence[Any]]]) -> None:
    names, rows = (
        [name for name, _ in columns],
        zip(*(values for _, values in columns), strict=True),
    )
    text = io.StringIO()
    if separator := SEPARATORS.get(out.suffix.lower()):
        writer = csv.writer(text, delimiter=separator)
        writer.writerows([names, *([*map(_cell, row)] for row in rows)])
    elif len(set(names)) < len(names):
        raise UserError("JSON cannot hold two columns of one name. Give --out a .csv file.")
    else:
        text.writelines(f"{_json(dict(zip(names, row, strict=True)))}\n" for row in rows)
    content = text.getvalue().encode(errors="backslashreplace")
    if not out.exists():
        with atomic_write(out) as partial:
            partial.write_bytes(content)
    elif out.read_bytes() != content:
        raise _taken(out)


def _cell(value: Any) -> Any:
    return _json(value) if isinstance(value, list | dict) else value


def _json(value: Any) -> str:
    """A number that was read from JSON keeps its spelling."""
    if isinstance(value, dict):
        pairs = (f"{_json(str(key))}: {_json(part)}" for key, part in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_json, value))}]"
    return (
        value if isinstance(value, Numeral) else json.dumps(value, ensure_ascii=False, default=str)
    )


def _taken(out: Path) -> UserError:
    return UserError(f"--out: {out} holds something else. Choose another file, or delete that one.")
