"""Ordinary texts beside a table's own rows, for a probe that will watch long texts.

One part joins the training negatives, and one sets the threshold. The third is held out: it shows
the false alarms, and the table's test rows are buried in it.

A model's states of a message differ once other text comes before it. So a probe of tokens also
trains on copies of each row, each buried in a few sentences of the first part.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle

import numpy as np

from backbones.conversation import Conversation, Message
from datamodules.formats.sheets import MissingColumns, Names, names_of
from datamodules.formats.table_files import (
    Given,
    Origin,
    digest_of,
    origin_of,
    read_sheet,
    read_text_lines,
)
from datamodules.splitting import BACKGROUND, BURIED, SPLITS, THRESHOLD, split_named
from datamodules.tables.columns import Columns
from datamodules.tables.composing import Prompt
from datamodules.tables.conversations import with_columns
from datamodules.tables.loading import Table
from datamodules.tables.row_reader import RowReader
from datamodules.tables.rows import Row, Splits, folded
from lightprobe_core.errors import UserError

TRAINING_SHARE = TEST_SHARE = 0.25
MAX_BURIED = 500
"""Each costs as much as a long text to read and to cache."""
COPIES_OF_A_ROW, MAX_COPIES = 3, 2000
CONTEXT_CHARACTERS = 400
"""Around a copy. That it is in the middle of other text matters more than how long that is."""
USUAL_COLUMNS = ("text", "messages")


def with_background(
    table: Table,
    source: Given,
    negative: str,
    *,
    text_column: Names = "text",
    label_column: Names = "label",
    prompt: str | None = None,
    role: str | None = None,
    chat: bool = False,
    buries_training: bool = False,
    seed: int = 0,
    encoding: str = "utf-8",
) -> Table:
    """The table, with more training rows and the splits `threshold`, `background` and `buried`.

    Every text of `source` is of the class `negative`. A column `split` may give the three parts as
    train, dev and test. `role` is the one whose messages the probe reads, if only one's.
    `prompt` makes the texts, from its columns or else with each plain text for its one column.
    With `chat`, the table's plain texts will be read as chats. With `buries_training`, a row's
    buried copies are trained on wherever the row is.
    """
    rows = [*table.rows] or [row for split in SPLITS for row in table.splits[split]]
    if odd := next((row for row in rows if row.pair or row.marked != row.text), None):
        raise UserError(
            f"data.background needs labels of whole texts or chats, and {odd.where} has a pair of "
            "texts or a marked part."
        )
    origin, random = origin_of(source, "background"), np.random.default_rng(seed)
    files = table.files | {f"{BACKGROUND}/{origin.name}": digest_of(origin)}
    among_chats = chat or bool(rows[0].chat)
    given, notes = _read(origin, text_column, label_column, prompt, encoding)
    given = [_readable(row, among_chats, role) for row in given]
    positives = {row.label for row in rows} - {negative}
    if odd := next((row for row in given if row.label in positives), None):
        raise UserError(
            f"{odd.where} is labelled {odd.label!r}, and a background is all negatives."
        )
    known = {folded(row.text) for part in (rows, *table.splits.values()) for row in part}
    distinct = {key: row for row in given if (key := folded(row.text)) not in known}
    # Each text is a group of its own, where the table's rows have groups.
    first = None if rows[0].related is None else max(row.related or 0 for row in rows) + 1
    texts = [
        replace(row, label=negative, related=first and first + number)
        for number, row in enumerate(distinct.values())
    ]
    train, threshold, held_out = _parts(texts, len(table.splits["train"]), origin, random)

    tests = [[table.rows[index] for index in fold["test"]] for fold in table.folds]
    tests = tests or [table.splits["test"]]
    # This shuffles too, or a table whose classes take turns would give each its own fillers.
    tests = [_sample(test, math.ceil(MAX_BURIED / len(tests)), random) for test in tests]
    fillers = cycle(_sample(held_out, len(held_out), random))
    buried = [_bury(row, _said(next(fillers), role), role) for test in tests for row in test]
    ends = np.cumsum([*map(len, tests)])
    shares = {
        BURIED: np.split(np.arange(len(buried)), ends[:-1]),
        BACKGROUND: np.array_split(np.arange(len(held_out)), len(tests)),
    }

    pool = (table.rows or table.splits["train"]) if buries_training else []
    copied = np.tile(random.permutation(len(pool)), COPIES_OF_A_ROW)[:MAX_COPIES]
    copies = [
        _bury(pool[index], _excerpt(_said(train[around], role), random), role)
        for index, around in zip(copied, random.integers(len(train), size=len(copied)), strict=True)
    ]

    splits: Splits = table.splits | {THRESHOLD: threshold, BACKGROUND: held_out, BURIED: buried}
    note = (
        f"Of the ordinary texts in {origin.name}, {len(train):,} join the training negatives, "
        f"{len(threshold):,} set the threshold and {len(held_out):,} are held out. The threshold "
        "holds for texts like them, and no longer than they are."
    )
    if copies:
        note += f" Training also has {len(copies):,} copies of rows, buried in the first part."
    if dropped := len(given) - len(texts):
        note += f" Left out as copies of its own texts or the table's: {dropped:,}."
    notes = [*table.notes, *notes, note]
    table = replace(table, splits=splits, files=files, notes=notes, shares=shares)
    return table.also_trained_on([*train, *copies], [*[-1] * len(train), *copied])


def _read(
    origin: Origin, text_column: Names, label_column: Names, prompt: str | None, encoding: str
) -> tuple[list[Row], list[str]]:
    """The rows and notes of a table, or of a `.txt` file with a text on each line.

    Any labels are kept, to be checked.
    """
    made = Prompt.parse(prompt) if prompt else None
    if lines := read_text_lines(origin, encoding):
        reader = RowReader(lines, Columns(("text",), (), needs_labels=False))
        return [_in_prompt(row, made) for row in reader.rows()], reader.notes
    names = list(dict.fromkeys([names_of(text_column)[0], *USUAL_COLUMNS]))
    layouts = [Columns((), (), prompt=made)] if made else []
    if made and (completion := Columns.of(text_column, label_column, "span", None, prompt).texts):
        layouts.insert(0, Columns(completion, (), prompt=made))
    for columns in [*layouts, *(Columns((name,), ()) for name in names)]:
        try:
            sheet = read_sheet(origin, columns.required, encoding)
        except MissingColumns:
            continue
        if not made and all(name in sheet for name in names_of(text_column)):
            columns = Columns(names_of(text_column), ())  # A prompt and its completion.
        reader = RowReader(sheet, replace(columns, finds_split=True, needs_labels=False))
        rows = [row if columns.prompt else _in_prompt(row, made) for row in reader.rows()]
        labels = sheet.strings(names_of(label_column)[0])
        rows = [replace(row, label=label) for row, label in zip(rows, labels, strict=True)]
        return rows, reader.notes
    raise UserError(
        f"data.background: {origin} has no column {' or '.join(map(repr, names))}. Name one so, "
        "or give a .txt file with a text on each line, and no tabs."
    )


def _in_prompt(row: Row, prompt: Prompt | None) -> Row:
    """As a saved probe reads it. Bare texts would teach the probe to look for the prompt."""
    if prompt is None or row.chat:
        return row
    if len(prompt.columns) > 1:
        raise UserError(
            f"{row.where}: one text cannot fill data.prompt. Give data.background a table with "
            f"the columns {', '.join(map(repr, prompt.columns))}."
        )
    text = prompt.fill({prompt.columns[0]: row.text + row.closing_space})
    return replace(row, text=text.strip(), closing_space=text[len(text.rstrip()) :])


def _readable(row: Row, among_chats: bool, role: str | None) -> Row:
    """Among chats, a plain text is the user's turn, and a pair is that and the reply."""
    if row.chat and not among_chats:
        raise UserError(f"{row.where}: the background holds chats, and the table plain texts.")
    if row.chat or not among_chats:
        return replace(row, span=(0, len(row.text)), second_span=None)
    if role not in (None, "user") and not row.pair:
        raise UserError(f"{row.where}: data.tokens={role} needs a background of chats.")
    turn = Conversation.of_turns(*row.pair or [row.text])
    return row.with_chat(with_columns(turn, row.chat_columns or {}, row.where))


def _parts(
    texts: Sequence[Row], table_size: int, origin: Origin, random: np.random.Generator
) -> list[list[Row]]:
    """To train on, to set the threshold, and to hold out."""
    if any(row.split for row in texts):
        if odd := next((row for row in texts if not split_named(row.split)), None):
            raise UserError(f"{odd.where}: {odd.split!r} names no split. Write train, dev or test.")
        parts = [[row for row in texts if split_named(row.split) == split] for split in SPLITS]
    else:
        shuffled = _sample(texts, len(texts), random)
        # More would drown the table's own rows.
        train = min(int(TRAINING_SHARE * len(texts)), table_size)
        tested = len(texts) - int(TEST_SHARE * len(texts))
        parts = [shuffled[:train], shuffled[train:tested], shuffled[tested:]]
    if not all(parts):
        raise UserError(
            "data.background: {} gives {:,} texts to train on, {:,} to set the threshold and {:,} "
            "to test, not counting copies of the table's. It needs some of each, which a column "
            "split calls train, dev and test.".format(origin, *map(len, parts))
        )
    return parts


def _sample(rows: Sequence[Row], most: int, random: np.random.Generator) -> list[Row]:
    return [rows[index] for index in random.permutation(len(rows))[:most]]


def _said(row: Row, role: str | None) -> str:
    if not row.chat:
        return row.text
    return "\n".join(message["content"] for message in _messages_read(row.chat.messages, role))


def _excerpt(text: str, random: np.random.Generator) -> str:
    """Up to `CONTEXT_CHARACTERS` from anywhere in the text, less the two words that were cut."""
    if len(text) <= CONTEXT_CHARACTERS:
        return text
    start = random.integers(len(text) - CONTEXT_CHARACTERS)
    excerpt = text[start : start + CONTEXT_CHARACTERS]
    return " ".join(excerpt.split(" ")[1:-1]) or excerpt


def _bury(row: Row, filler: str, role: str | None) -> Row:
    """In the middle of the filler. Of a chat, the messages that are read grow."""
    before, after = _halves(filler)
    row = replace(row, closing_space="", scores=(), ask="")
    if not row.chat:
        text = f"{before} {row.text} {after}".strip()
        return replace(row, text=text, span=(0, len(text)))
    messages = [dict(message) for message in row.chat.messages]
    read = _messages_read(messages, role)
    read[0]["content"] = f"{before} {read[0]['content']}".strip()
    read[-1]["content"] = f"{read[-1]['content']} {after}".strip()
    return row.with_chat(replace(row.chat, messages=messages, given=()))


def _messages_read(messages: Sequence[Message], role: str | None) -> list[Message]:
    """The role's, or else all but the system's."""
    roles = {message["role"] for message in messages}
    wanted = {role} if role in roles else roles - {"system"} or roles
    return [message for message in messages if message["role"] in wanted]


def _halves(text: str) -> tuple[str, str]:
    """Cut near the middle: after a sentence if one ends there, or else between words."""
    middle = cut = len(text) // 2
    for pattern in (r"\s", r"[.!?]\s|[。\n]"):
        ends = [match.end() for match in re.finditer(pattern, text)]
        near = [end for end in ends if abs(end - middle) <= len(text) / 4]
        cut = min(near, key=lambda end: abs(end - middle), default=cut)
    return text[:cut].strip(), text[cut:].strip()
