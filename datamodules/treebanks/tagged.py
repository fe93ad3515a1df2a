"""Sentences with the user's tag for each word, from a word on each line or from lists."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from sys import intern

from datamodules.formats.conllu import MAX_SENTENCE_WORDS, MAX_WORD_CHARACTERS, Sentence
from datamodules.formats.delimited import Line
from datamodules.formats.json_rows import is_json
from datamodules.formats.sheets import (
    Field,
    MissingColumns,
    Names,
    find_column,
    names_of,
    parse_list,
)
from datamodules.formats.table_files import Given, Origin, digest_of, lines_of, origin_of, sheet_of
from datamodules.formats.word_columns import WordColumns, read_word_columns
from datamodules.splitting import SPLITS, fill_missing_splits, origins_by_split
from datamodules.treebanks.annotations import UNLABELLED, fits_scheme, marks_spans
from datamodules.treebanks.loading import Treebank
from lightprobe_core.errors import UserError, each, each_line

TEXT, LABEL = "text", "label"
"""The default columns. In a file of words they stand for wherever the words and tags are."""
# Hugging Face and PyTorch write these for a word that has no tag.
_NO_TAG = ("", "-100")


@dataclass(frozen=True, slots=True)
class TaggedSentence(Sentence):
    """It has none of a treebank's annotations."""

    tags: tuple[str, ...]
    place: str
    """With one of `lines`, it says where a word is."""

    def where(self, word: int = 0) -> str:
        return f"{self.place} {self.lines[word]}"


def load_tagged(
    train: Given,
    dev: Given | None = None,
    test: Given | None = None,
    *,
    transfer: Sequence[Given] = (),
    text_column: Names = TEXT,
    label_column: Names = LABEL,
    limit: int | None = None,
    seed: int = 0,
    encoding: str = "utf-8",
) -> Treebank:
    """Read files with a word on each line, or tables with a list of words and a list of tags.

    Each sentence has its `tags`. The other arguments are those of `load_treebank`.
    """
    text, label = _one(text_column, "text"), _one(label_column, "label")
    origins = origins_by_split(train, dev, test, transfer)
    splits: dict[str, list[TaggedSentence]] = {}
    digests, notes = {}, list[str]()

    def read(split: str) -> None:
        origin = origins[split]
        digests[f"{split}/{origin.name}"] = digest_of(origin)
        splits[split], remarks = read_tagged(origin, text, label, encoding)
        notes.extend(note for note in remarks if note not in notes)
        if len(splits[split]) > 1 and all(len(sentence.words) == 1 for sentence in splits[split]):
            raise UserError(
                f"Every sentence of {origin} has one word. Give a word on each line with blank "
                "lines only between sentences, or a list of words in each row. For words without "
                "a context, set task=label."
            )

    each(read, origins)
    notes += _notes_on_tags(splits)
    notes += fill_missing_splits(splits, lambda sentence: sentence.words, origins["train"], seed)
    limited = {split: list[Sentence](splits[split][:limit]) for split in (*SPLITS, *origins)}
    return Treebank(limited, digests, notes)


def read_untagged(
    source: Given, text_column: Names = TEXT, encoding: str = "utf-8"
) -> list[TaggedSentence] | None:
    """Every sentence in order, or None for a file of plain text."""
    return read_tagged(origin_of(source), _one(text_column, "text"), None, encoding)[0] or None


def read_tagged(
    origin: Origin, text: str, label: str | None, encoding: str
) -> tuple[list[TaggedSentence], list[str]]:
    """The sentences, and notes. Without a `label` column, every tag is `_`.

    Only then may the file be plain text, which gives no sentences.
    """
    lines = lines_of(origin, encoding)
    if lines is None or not isinstance(origin, Path) or _holds_lists(origin, lines):
        return _from_lists(origin, lines, text, label)
    if ".conllu" in origin.suffixes:
        raise UserError(f"{origin} is a treebank. Probe it with task=upos, xpos or feature.")
    if label is None and not _holds_columns(origin, lines):
        return [], []
    return _from_columns(origin, read_word_columns(origin, lines, [text, label or ""]), text, label)


def _holds_lists(path: Path, lines: Sequence[str]) -> bool:
    top = [line for line in lines[:50] if line.strip()]
    first = top[0].split() if top else [""]
    if first[0] in ("{", "[") and len(first) > 1 and '"' not in top[0]:  # A bracket is a word too.
        return False
    has_lists = len(top) > 1 and all("['" in line or '["' in line for line in top[1:])
    return is_json(path, lines) or ".csv" in path.suffixes or has_lists


def _holds_columns(path: Path, lines: Sequence[str]) -> bool:
    """And not a sentence on each line."""
    filled = [line for line in lines if line.strip() and not line.startswith("#")]
    if {".conll", ".iob", ".iob2", ".bio"} & {*path.suffixes} or all(
        "\t" in line for line in filled
    ):
        return True
    rows = [line.split() for line in filled]
    is_one_word = all(len(row) == 1 for row in rows) and len(filled) < len(lines)
    return is_one_word or all(len(row) > 1 and fits_scheme(row[-1]) for row in rows)


def _from_columns(
    path: Path, file: WordColumns, text: str, label: str | None
) -> tuple[list[TaggedSentence], list[str]]:
    names = file.names
    asked = [name for name in (text, label) if name]
    found = {name: at for name in asked if (at := find_column(names, name, path)) is not None}
    if lacking := [name for name in asked if name not in found and name not in (TEXT, LABEL)]:
        raise MissingColumns(path, lacking, " ".join(file.sentences[0][0][1]))
    of_words = found.get(text, int(file.is_numbered))
    of_tags = found.get(label, _tag_column(file, of_words)) if label else None
    if of_tags == of_words:
        raise UserError(
            f"{path}, line {file.sentences[0][0][0]}: the word and its tag must be in two columns, "
            "with a tab or a space between them."
        )

    if of_tags is not None and not found and _are_swapped(*map(file.column, (of_words, of_tags))):
        raise UserError(
            f"{path}: column {of_words + 1} looks like tags, and column {of_tags + 1} like words. "
            "Say which is which with data.text_column and data.label_column."
        )

    def read(numbered: tuple[int, list[Line]]) -> TaggedSentence:
        count, lines = numbered
        words = [fields[of_words] for _, fields in lines]
        tags = ["" if of_tags is None else fields[of_tags] for _, fields in lines]
        return _sentence(path, f"{path}, line", count, [number for number, _ in lines], words, tags)

    sentences = each_line(read, enumerate(file.sentences, start=1))
    if of_tags is None or len(names) == 2 or label in found:
        return sentences, []
    return sentences, [
        f"The words are in column {of_words + 1} of {len(names)}, and the tags in column "
        f"{of_tags + 1}. To choose others, set data.text_column and data.label_column."
    ]


def _tag_column(file: WordColumns, of_words: int) -> int:
    """CoNLL-2003 ends with the entities. Numbered files put them first, and remarks after."""
    later = range(of_words + 1, len(file.names))
    order = later if file.is_numbered else later[::-1][:1]
    fitting = (at for at in order if all(map(fits_scheme, {*file.column(at)} - {UNLABELLED})))
    return next((at for at in fitting if {*file.column(at)} != {UNLABELLED}), len(file.names) - 1)


def _are_swapped(words: Sequence[str], tags: Sequence[str]) -> bool:
    return len({*tags}) > 2 * len({*words}) or (marks_spans({*words}) and not marks_spans({*tags}))


def _from_lists(
    origin: Origin, lines: list[str] | None, text: str, label: str | None
) -> tuple[list[TaggedSentence], list[str]]:
    asked = [name for name in (text, label) if name]
    sheet = sheet_of(origin, lines, asked)
    columns = {name: sheet.fields(name) for name in asked}
    classes = sheet.declared_classes(label or "")
    named = {str(number): name for number, name in enumerate(classes)}
    path = Path(str(origin))

    def read(row: int) -> TaggedSentence:
        where = sheet.where(row)
        words = _items(columns[text][row], text, where)
        tags = _items(columns[label][row], label, where) if label else [""] * len(words)
        if not words:
            raise UserError(f"{where}: this row has no words. Remove it.")
        if len(tags) != len(words):
            hint = " For a label on the whole text, set task=label." if len(tags) == 1 else ""
            raise UserError(f"{where}: {len(tags)} tags for {len(words)} words.{hint}")
        tags = [named.get(tag, "") if named and tag != UNLABELLED else tag for tag in tags]
        return _sentence(
            path, f"{origin}, {sheet.unit}", row + 1, [sheet.numbers[row]] * len(words), words, tags
        )

    unused = [
        f"The column {name!r} is not used. Give the splits as data.train, data.dev and data.test."
        for name in sheet.names
        if name.casefold() == "split"
    ]
    return each_line(read, range(len(sheet))), sheet.notes + unused


def _items(field: Field, name: str, where: str) -> list[str]:
    """A list, a list that is written as text, or text with spaces between its items."""
    items = parse_list(field) if isinstance(field, str) else field
    if items is None or (isinstance(field, str) and "," not in field and len(field.split()) > 1):
        if str(field).startswith("['") and str(field).endswith("']"):
            raise UserError(f"{where}: the list in {name!r} has no commas. Save it as JSON Lines.")
        return str(field).split()
    if isinstance(items, dict) or any(isinstance(item, list | dict) for item in items):
        raise UserError(f"{where}: {name!r} must be a list with one text or number for each word.")
    return ["" if item is None else str(item) for item in items]


def _sentence(
    path: Path, place: str, count: int, lines: list[int], words: list[str], tags: list[str]
) -> TaggedSentence:
    if len(words) > MAX_SENTENCE_WORDS:
        raise UserError(
            f"{place} {lines[0]}: a sentence may have at most {MAX_SENTENCE_WORDS:,} words."
        )
    for number, word in zip(lines, words, strict=True):
        if not 0 < len(word) <= MAX_WORD_CHARACTERS:
            raise UserError(
                f"{place} {number}: a word must have 1 to {MAX_WORD_CHARACTERS:,} characters."
            )
    forms = tuple(intern(word.strip(" ") or word) for word in words)
    labels = tuple(UNLABELLED if tag.strip() in _NO_TAG else intern(tag.strip()) for tag in tags)
    none, tokens = (UNLABELLED,) * len(forms), tuple((form, 1, True) for form in forms)
    return TaggedSentence(
        str(count), path, tuple(lines), forms, none, none, none, none, none, tokens, labels, place
    )


def _one(given: Names, key: str) -> str:
    if len(names := names_of(given)) != 1:
        raise UserError(f"data.{key}_column must name one column with task=tag.")
    return names[0]


def _notes_on_tags(splits: dict[str, list[TaggedSentence]]) -> list[str]:
    """Why tags that seem meant to mark spans will not be scored as spans."""
    tags = {tag for sentence in splits["train"] for tag in sentence.tags} - {UNLABELLED}
    if all(tag.isdecimal() for tag in tags):
        return ["The tags are numbers, so there is no span_f1. For it, give names such as B-PER."]
    if marks_spans([tag for tag in tags if fits_scheme(tag)]):
        for split, sentences in splits.items():
            for sentence in sentences:
                for word, tag in enumerate(sentence.tags):
                    if tag != UNLABELLED and not fits_scheme(tag):
                        so = "there is no span_f1" if split == "train" else "it marks no span"
                        return [f"{sentence.where(word)}: {tag!r} is not a BIO tag, so {so}."]
    return []
