"""Reading CoNLL-U. The `conllu` package is not used: it lets short rows shift columns silently."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from sys import intern

from backbones.text import Text
from lightprobe_core.errors import UserError, each_line
from lightprobe_core.lines import lines_to_hold

MAX_SENTENCE_WORDS = 20_000
MAX_WORD_CHARACTERS = 100_000

_ID = re.compile(r"([0-9]{1,9})(?:([-.])([0-9]{1,9}))?")
_SENTENCE_ID = re.compile(r"#\s*sent_id\s*=\s*(.*)")


@dataclass(frozen=True, slots=True)
class Sentence:
    """A sentence's syntactic words. Each tuple has one entry per word."""

    id: str
    path: Path
    lines: tuple[int, ...]
    words: tuple[str, ...]
    upos: tuple[str, ...]
    xpos: tuple[str, ...]
    feats: tuple[str, ...]
    heads: tuple[str, ...]
    """As written: only the tree tasks need them to be valid."""
    deprels: tuple[str, ...]
    tokens: tuple[tuple[str, int, bool], ...]
    """Each token as written, the number of words in it, and whether a space follows."""

    def where(self, word: int = 0) -> str:
        return f"{self.path}, line {self.lines[word]}"

    def text(self, spacing: str = "spaces") -> Text:
        """With one space between all words, or, for `treebank`, as it was written."""
        if spacing == "spaces":
            return Text.from_words(self.words)
        string = ""
        spans: list[tuple[int, int]] = []
        for token, count, space_after in self.tokens:
            words, start = self.words[len(spans) : len(spans) + count], len(string)
            if "".join(words) == token:
                for word in words:
                    spans.append((start, start + len(word)))
                    start += len(word)
            else:
                spans += [(start, start + len(token))] * count
            string += f"{token} " if space_after else token
        return Text(self.words, string[: spans[-1][1]], tuple(spans))


def read_conllu(path: Path, encoding: str = "utf-8") -> list[Sentence]:
    """All the sentences of a plain or gzipped file. Empty nodes are not words, and are skipped."""
    sentences = each_line(lambda block: _sentence(path, *block), _blocks(path, encoding))
    if not sentences:
        raise UserError(f"{path} holds no sentences.")
    if all(word == "_" for sentence in sentences for word in sentence.words):
        raise UserError(
            f"Every FORM in {path} is '_': its text is withheld for licence reasons. "
            "The treebank's README says how to merge the text in."
        )
    return sentences


def _blocks(path: Path, encoding: str) -> Iterator[tuple[str, list[tuple[int, list[str]]]]]:
    """Each sentence's id, or else its number, and its lines cut into columns."""
    name, count = "", 1
    rows: list[tuple[int, list[str]]] = []
    for number, raw in lines_to_hold(path, encoding):
        line = raw.strip(" \t")
        if not line:
            if rows:
                yield name or str(count), rows
                name, rows, count = "", [], count + 1
        elif line.startswith("#"):
            if match := _SENTENCE_ID.match(line):
                name = match[1]
        else:
            rows.append((number, line.split("\t")))
            if len(rows) > 2 * MAX_SENTENCE_WORDS:
                break
    if rows:
        yield name or str(count), rows


def _sentence(path: Path, name: str, rows: list[tuple[int, list[str]]]) -> Sentence:
    words: list[tuple[str, ...]] = []
    lines, tokens = [], []
    covered = 0

    def fault(number: int, cause: str) -> UserError:
        return UserError(f"{path}, line {number}: {cause}")

    for number, columns in rows:
        if (count := len(columns)) != 10:
            hint = _hint_on_columns(path, columns, len(rows))
            raise fault(
                number, f"expected 10 tab-separated columns of CoNLL-U, found {count}.{hint}"
            )
        raw_id, form, _, upos, xpos, feats, head, deprel, _, misc = columns
        match = _ID.fullmatch(raw_id.strip())
        if not match:
            raise fault(number, f"{raw_id[:40]!r} is not a word ID, a range or an empty node.")
        if match[2] == ".":
            continue
        first, last = int(match[1]), int(match[3] or match[1])
        if first != len(words) + 1:
            hint = " Is a blank line missing before it?" if first == 1 else ""
            raise fault(number, f"expected word {len(words) + 1}, found {raw_id}.{hint}")
        if match[2] and (last < first or first <= covered):
            raise fault(number, f"the range {raw_id} runs backwards or overlaps another.")
        if last > MAX_SENTENCE_WORDS:
            raise fault(number, f"a sentence may have at most {MAX_SENTENCE_WORDS:,} words.")
        if not 0 < len(form) <= MAX_WORD_CHARACTERS:
            raise fault(number, f"FORM must have 1 to {MAX_WORD_CHARACTERS:,} characters.")
        form = intern(form.strip(" ") or form)
        if first > covered:
            tokens.append((form, last - first + 1, "SpaceAfter=No" not in misc.split("|")))
            covered = last
        if not match[2]:
            labels = (upos, xpos, feats, head, deprel)
            words.append((form, *(intern(label.strip() or "_") for label in labels)))
            lines.append(number)
    if len(rows) > 2 * MAX_SENTENCE_WORDS:
        raise fault(rows[-1][0], f"a sentence may have at most {2 * MAX_SENTENCE_WORDS:,} lines.")
    if not words or covered > len(words):
        raise fault(rows[-1][0], "the sentence ends before its words do.")
    forms, upos_tags, xpos_tags, features, heads, deprels = zip(*words, strict=True)
    return Sentence(
        name, path, tuple(lines), forms, upos_tags, xpos_tags, features, heads, deprels,
        tuple(tokens),
    )  # fmt: skip


def _hint_on_columns(path: Path, columns: list[str], lines: int) -> str:
    if ".csv" in path.name or ".tsv" in path.name:
        return " For a table, set task=label."
    if len(columns) < 10 <= len(" ".join(columns).split()):
        return " Spaces cannot stand for tabs."
    if len(columns) < 6 and lines > 1:
        return " For a word and its tag on each line, set task=tag."
    return ""
