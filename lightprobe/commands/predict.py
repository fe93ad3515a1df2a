"""`lightprobe predict`: a saved probe's answers for a file, as lines of JSON or as CoNLL-U.

The file is of the kind that the probe was trained on, or has a text on each line.
"""

import json
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from datamodules.formats.conllu import read_conllu
from datamodules.formats.sheets import MissingColumns
from datamodules.formats.table_files import is_parquet, located
from datamodules.tables.rows import Row
from datamodules.treebanks.tagged import read_untagged
from lightprobe.config.plugins import load_plugins
from lightprobe.inference.answers import Attachment
from lightprobe.inference.saved_probe import SavedProbe, load_probe
from lightprobe.inference.texts import read_rows
from lightprobe.views.report.token_page import section, token_page
from lightprobe_core.errors import UserError
from lightprobe_core.lines import read_lines
from lightprobe_core.storage import atomic_write

Line = dict[str, Any]
Tokens = Sequence[tuple[str, int, bool]]
"""As `Sentence.tokens`."""

_SEPARATORS = {".csv": ",;\t", ".tsv": "\t", ".json": "{", ".jsonl": "{"}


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
) -> None:
    load_plugins(plugins)
    path = located(text)
    with warnings.catch_warnings(record=True) as caught:
        probe = load_probe(probe_path, model=model, allow_other_weights=allow_other_weights)
        if conllu:
            print(parse_file(probe, path, encoding=encoding, by_lines=by_lines), end="")
        else:
            lines = predict_file(
                probe,
                path,
                encoding=encoding,
                text_column=text_column,
                by_lines=by_lines,
                page=page,
            )
            for line in lines:
                print(json.dumps(line, ensure_ascii=False))
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        print(f"Warning: {message}", file=sys.stderr)


def predict_file(
    probe: SavedProbe,
    path: Path,
    *,
    encoding: str = "utf-8",
    text_column: Sequence[str] | None = None,
    by_lines: bool = False,
    page: Path | None = None,
) -> list[Line]:
    """One for each text, in order. `page` gets the texts with their tokens coloured."""
    texts: Sequence[Any] | None = None
    spans = None
    if not by_lines:
        texts = _as_in_training(probe, path, encoding, text_column)
    if texts is None:
        texts, spans = _lines(probe, path, encoding)
    answers = probe.predict(texts, spans=spans)
    lines = [_about(probe, text) for text in texts]
    for line, span in zip(lines, spans or (), strict=False):
        line["span"] = span
    lines = [line | answer for line, answer in zip(lines, answers, strict=True)]
    if page and lines:
        by_token = probe.token_scores(texts, spans=spans)
        shown = [
            line | scores | _surest(line) for line, scores in zip(lines, by_token, strict=True)
        ]
        with atomic_write(page) as partial:
            partial.write_bytes(token_page(path.name, [section(shown, probe.classes)]))
    return lines


def _as_in_training(
    probe: SavedProbe, path: Path, encoding: str, text_column: Sequence[str] | None
) -> Sequence[Any] | None:
    """None for a file of plain lines."""
    settings = probe.record.texts
    columns = settings.columns or {}
    if settings.unit != "row":
        if ".conllu" in path.suffixes:
            return [sentence.text(settings.spacing) for sentence in read_conllu(path, encoding)]
        if not columns:
            return None
        found = read_untagged(path, text_column or columns["text_column"], encoding)
        return found and [sentence.text(settings.spacing) for sentence in found]
    named = {"text_column": text_column, "minimal_pair": None} if text_column else {}
    if text_column or is_parquet(path):
        return read_rows(settings, path, encoding=encoding, **named)
    first = next((line for _, line in read_lines(path, encoding, "--encoding") if line.strip()), "")
    # Lines with spans have tabs too, and a table of one column has no separator.
    marks = "".join(_SEPARATORS.get(suffix.lower(), "") for suffix in path.suffixes)
    names, minimal_pair = columns["text_column"], columns["minimal_pair"]
    names = [names] if isinstance(names, str) else names
    fields = re.split(r"\s*[,;\t]\s*", first.strip().replace('"', "").casefold())
    is_header = any(name.casefold() in fields for name in [*names, *minimal_pair])
    is_named = is_header and (len(fields) > 1 or bool(marks)) and not names[0].isdecimal()
    if not (is_named or "{" in marks or any(mark in first for mark in marks)):
        return None
    try:
        return read_rows(settings, path, encoding=encoding)
    except MissingColumns:
        if probe.record.texts.marks_spans and "\t" in first:
            return None
        raise UserError(
            f"{path} lacks the column {' or '.join(map(repr, minimal_pair or names))} that "
            "the probe was trained on. Name yours with --text-column, or add --lines to read each "
            "line as one text."
        ) from None


def _lines(probe: SavedProbe, path: Path, encoding: str) -> tuple[list[str], list[Any] | None]:
    lines = [line for _, line in read_lines(path, encoding, "--encoding") if line.strip()]
    if not probe.record.texts.marks_spans:
        keeps_space = probe.record.texts.unit == "row"
        return [line if keeps_space else line.strip() for line in lines], None
    texts, spans = [], list[Any]()
    for line in lines:
        if placed := re.fullmatch(r"(.+)\t *(\d{1,9}) *\t *(\d{1,9})\s*", line):
            texts.append(placed[1])
            spans.append((int(placed[2]), int(placed[3])))
        elif "\t" in line.strip():
            text, _, span = line.strip().rpartition("\t")
            texts.append(text)
            spans.append(span)
        else:
            raise UserError(
                f"{path}: {line[:60]!r} needs a tab, and then its marked part, or that part's "
                "start, a tab and its end."
            )
    return texts, spans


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
        lines = {
            n: line.strip() for n, line in read_lines(path, encoding, "--encoding") if line.strip()
        }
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
    yield (
        "# text = "
        + "".join(f"{token} " if space else token for token, _, space in tokens).rstrip()
    )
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
