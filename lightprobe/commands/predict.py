"""`lightprobe predict`: a saved probe's answers for a file, as lines of JSON or as CoNLL-U.

The file is of the kind that the probe was trained on, or has a text on each line.
"""

import json
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any, NamedTuple

from datamodules.formats.conllu import read_conllu
from datamodules.formats.sheets import MissingColumns, Place
from datamodules.formats.table_files import check_encoding, has_types, located
from datamodules.tables.rows import Row
from datamodules.tables.streaming import Unread, stream_rows
from datamodules.treebanks.tagged import read_untagged
from lightprobe.config.plugins import load_plugins
from lightprobe.inference.answers import Attachment
from lightprobe.inference.saved_probe import SavedProbe, load_probe
from lightprobe.inference.texts import columns_of
from lightprobe.views.report.token_page import section, token_page
from lightprobe_core.errors import UserError
from lightprobe_core.escapes import spelt_out
from lightprobe_core.lines import lines_to_hold, stream_lines
from lightprobe_core.storage import atomic_write

Line = dict[str, Any]
Tokens = Sequence[tuple[str, int, bool]]
"""As `Sentence.tokens`."""

_SEPARATORS = {".csv": ",;\t", ".tsv": "\t", ".json": "{", ".jsonl": "{", ".ndjson": "{"}
_UNPRINTABLE = re.compile("[\x7f-\x9f\ud800-\udfff]")
"""The control characters and surrogates that `json.dumps` leaves as they are."""
BATCH_SIZES = 16, 64, 256, 1024
"""The first lines come soon. Then batches are large, so that texts of like length meet."""


class Given(NamedTuple):
    place: Place
    text: Any
    span: Any = None


def predict(
    probe_path: Path,
    text: Path,
    text_column: list[str] | None,
    by_lines: bool,
    page: Path | None,
    conllu: bool,
    encoding: str,
    plugins: list[str],
    model: str | None,
    allow_other_weights: bool,
) -> int:
    """Returns 1 if a row could not be read."""
    load_plugins(plugins)
    path, failed, shown = located(text), 0, list[Line]()
    check_encoding([path], encoding, "--encoding")
    with _warnings_once():
        probe = load_probe(probe_path, model=model, allow_other_weights=allow_other_weights)
        if conllu:
            print(parse_file(probe, path, encoding=encoding, by_lines=by_lines), end="")
            return 0
        rows = None if by_lines else _as_in_training(probe, path, encoding, text_column)
        rows = map(_if_decoded, rows or _lines(probe, path, encoding))
        for size in chain(BATCH_SIZES, repeat(BATCH_SIZES[-1])):
            if not (batch := list(islice(rows, size))):
                break
            for line in _answers(probe, path, batch, shown if page else None):
                failed += "error" in line
                print(_UNPRINTABLE.sub(_json_escape, json.dumps(line, ensure_ascii=False)))
            sys.stdout.flush()
    if page and shown:
        with atomic_write(page) as partial:
            partial.write_bytes(token_page(path.name, [section(shown, probe.classes)]))
    if failed:
        print(f"Rows that could not be read: {failed:,}. Each has an `error`.", file=sys.stderr)
    return min(failed, 1)


def _json_escape(match: re.Match[str]) -> str:
    return f"\\u{ord(match[0]):04x}"


@contextmanager
def _warnings_once() -> Iterator[None]:
    """Each is printed as it comes. Later batches would repeat it with other counts."""
    seen = set[str]()

    def show(message: Warning | str, *_: object) -> None:
        if (kind := re.sub(r"[\d,]+", "", str(message))) not in seen:
            seen.add(kind)
            print(spelt_out(f"Warning: {message}"), file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = show  # type: ignore[assignment]
        yield


def _answers(
    probe: SavedProbe, path: Path, batch: Sequence[Given | Unread], shown: list[Line] | None
) -> list[Line]:
    """A line for each row. `shown` gets those that were read, with their tokens' scores."""

    def answer(rows: Sequence[Given]) -> list[Line]:
        """Rows are refused before the model runs, so it costs little to try again in halves."""
        texts = [row.text for row in rows]
        spans = [row.span for row in rows] if rows and rows[0].span is not None else None
        try:
            answers = probe.predict(texts, spans=spans)
        except UserError as error:
            if not (place := re.match(rf"(texts, row \d+: )|{re.escape(str(path))}, ", str(error))):
                raise
            if len(rows) == 1:
                return [dict(rows[0].place, error=str(error).removeprefix(place[1] or ""))]
            return answer(rows[: len(rows) // 2]) + answer(rows[len(rows) // 2 :])
        lines = [
            dict(row.place)
            | _about(probe, row.text)
            | ({"span": row.span} if spans else {})
            | found
            for row, found in zip(rows, answers, strict=True)
        ]
        if shown is not None:
            for line, scores in zip(lines, probe.token_scores(texts, spans=spans), strict=True):
                shown.append(line | scores | _surest(line))
        return lines

    lines = iter(answer([row for row in batch if isinstance(row, Given)]))
    return [
        next(lines) if isinstance(row, Given) else dict(row.place, error=row.error) for row in batch
    ]


def _if_decoded(row: Given | Unread) -> Given | Unread:
    if isinstance(row, Given):
        text = row.text.text if isinstance(row.text, Row) else row.text
        if isinstance(text, str) and re.search("[\ud800-\udfff]", text):
            return Unread(row.place, "this text holds a bad byte, or half of a character.")
    return row


def _as_in_training(
    probe: SavedProbe, path: Path, encoding: str, text_column: Sequence[str] | None
) -> Iterator[Given | Unread] | None:
    """None for a file of plain lines."""
    settings = probe.record.texts
    if settings.unit != "row":
        sentences: Sequence[Any] | None = None
        if ".conllu" in path.suffixes:
            sentences = read_conllu(path, encoding)
        elif settings.columns:
            names = text_column or settings.columns["text_column"]
            sentences = read_untagged(path, names, encoding)
        texts = enumerate(sentence.text(settings.spacing) for sentence in sentences or ())
        return (Given((("row", row),), text) for row, text in texts) if sentences else None
    columns = columns_of(settings, text_column)
    names, first = columns.of_text, ""
    if not (text_column or has_types(path)):
        first = next(filter(str.strip, stream_lines(path, encoding)), "")
        # Lines with spans have tabs too, and a table of one column has no separator.
        marks = "".join(_SEPARATORS.get(suffix.lower(), "") for suffix in path.suffixes)
        fields = re.split(r"\s*[,;\t]\s*", first.strip().replace('"', "").casefold())
        is_header = any(name.casefold() in fields for name in ["text", "messages", *names])
        is_named = is_header and (len(fields) > 1 or bool(marks)) and not names[0].isdecimal()
        if not (is_named or "{" in marks or any(mark in first for mark in marks)):
            return None
    try:
        rows = stream_rows(path, columns, encoding)
    except MissingColumns:
        if text_column:
            raise
        if settings.marks_spans and "\t" in first:
            return None
        raise UserError(
            f"{path} lacks the column {' or '.join(map(repr, names))} that the probe was trained "
            "on. Name yours with --text-column, or add --lines to read each line as one text."
        ) from None
    return (Given(row.place, row) if isinstance(row, Row) else row for row in rows)


def _lines(probe: SavedProbe, path: Path, encoding: str) -> Iterator[Given | Unread]:
    settings = probe.record.texts
    for row, line in enumerate(filter(str.strip, stream_lines(path, encoding))):
        place = (("row", row),)
        if not settings.marks_spans:
            yield Given(place, line if settings.unit == "row" else line.strip())
        elif placed := re.fullmatch(r"(.+)\t *(\d{1,9}) *\t *(\d{1,9})\s*", line):
            yield Given(place, placed[1], (int(placed[2]), int(placed[3])))
        elif "\t" in line.strip():
            text, _, span = line.strip().rpartition("\t")
            yield Given(place, text, span)
        else:
            needs = "a tab, and then its marked part, or that part's start, a tab and its end"
            yield Unread(place, f"{line[:60]!r} needs {needs}.")


def _about(probe: SavedProbe, text: Any) -> Line:
    if not isinstance(text, Row):
        string = text.strip() if isinstance(text, str) else text.string
        return {"text": string, "words": probe.words(text).words}
    if text.chat or text.pair:
        return {"text": text.chat.messages if text.chat else text.pair}
    line: Line = {"text": text.text, "words": probe.words(text.text).words}
    line |= {"span": text.marked} if probe.record.texts.marks_spans else {}
    return line | ({"second_span": text.text[slice(*text.second_span)]} if text.second_span else {})


def _surest(line: Line) -> Line:
    return {"probability": max(line["probabilities"].values())} if "probabilities" in line else {}


def parse_file(
    probe: SavedProbe, path: Path, *, encoding: str = "utf-8", by_lines: bool = False
) -> str:
    """A CoNLL-U file keeps its ids and tokens, so that it can be the gold file of a UD scorer.

    Any other file has a sentence on each line. No label of the input is copied.
    """
    if probe.record.answer != "parse":
        raise UserError(f"--conllu needs a probe of task=parse, not of task={probe.record.task}.")
    tokens: list[Tokens]
    if ".conllu" in path.suffixes and not by_lines:
        sentences = read_conllu(path, encoding)
        texts = [sentence.text(probe.record.texts.spacing) for sentence in sentences]
        ids = [sentence.id for sentence in sentences]
        tokens = [sentence.tokens for sentence in sentences]
    else:
        numbered = lines_to_hold(path, encoding, "--encoding")
        lines = {number: line.strip() for number, line in numbered if line.strip()}
        texts, ids = [*map(probe.words, lines.values())], [*map(str, lines)]
        tokens = [[(word, 1, True) for word in text.words] for text in texts]
    parts = ids, tokens, [text.words for text in texts], probe.label(texts)
    return "".join(
        f"{line}\n" for parse in zip(*parts, strict=True) for line in _conllu_lines(*parse)
    )


def _conllu_lines(
    name: str, tokens: Tokens, words: Sequence[str], tree: Sequence[Attachment]
) -> Iterator[str]:
    yield f"# sent_id = {name}"
    text = "".join(f"{token} " if space else token for token, _, space in tokens)
    yield f"# text = {text.rstrip()}"
    done = 0
    for token, count, space in tokens:
        misc = "_" if space else "SpaceAfter=No"
        if count > 1:
            yield "\t".join([f"{done + 1}-{done + count}", token, *"_" * 7, misc])
        for word in range(done, done + count):
            head, relation = tree[word]
            word_misc = "_" if count > 1 else misc
            yield "\t".join(
                [str(word + 1), words[word], *"_" * 4, str(head), relation, "_", word_misc]
            )
        done += count
    yield ""
