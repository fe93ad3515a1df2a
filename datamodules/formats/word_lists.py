"""Word lists: the user's own file, or the paper's two by name."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from datamodules.formats.conllu import MAX_WORD_CHARACTERS
from datamodules.formats.delimited import Line
from lightprobe_core.downloads import fetch, find_local
from lightprobe_core.errors import UserError
from lightprobe_core.lines import content_digest, read_lines
from lightprobe_core.process import without_collection
from lightprobe_core.storage import atomic_write, cache_folder

WIKTIONARY_URL = (
    "https://gist.githubusercontent.com/h3xx/1976236/raw/"
    "bbabb412261386673eff521dddbe1dc815373b1d/wiki-100k.txt"
)
WIKTIONARY_SHA256 = "fe3eb881276e07c2f9ace9cca127e3046df4b6b488156ff375f346b98eab3b6e"
SUDACHI_FILE = "words/sudachi-core-a-units.txt"

MAX_TITLE_LINES = 3

_FENCE = re.compile(r"(`{3,}|~{3,}) ?\w*")
_QUOTED = re.compile(r"""(["'])(.*)\1""")
# In lower case and alone, `total` is a word like any other.
_TOTAL = re.compile(r"(?!totals?$)(?i:(grand )?totals?(:? [\d.,]+( words)?|:)?)")
_COUNT = re.compile(r"[\d.,\s]+([eE][-+]?\d+)?")
_COUNT_WITHOUT_TAB = re.compile(r".*\D[,; ]\d+|\d+[,; ]\D.*")


@dataclass(frozen=True)
class WordList:
    words: list[str]
    """Distinct, in the file's order."""
    counts: Counter[str]
    """The lines dropped, by cause."""
    path: Path
    digest: str


def load_word_list(
    name: str | None = None, *, path: str | Path | None = None, encoding: str = "utf-8"
) -> WordList:
    """Read `wiktionary`, `sudachi`, or a file with one word, or word<TAB>count, on each line."""
    if path is not None:
        return _read(Path(path).expanduser(), encoding)
    if name == "wiktionary":
        return _read(fetch("words/wiki-100k.txt", WIKTIONARY_URL, WIKTIONARY_SHA256), "utf-8")
    if name == "sudachi":
        return _read(find_local(SUDACHI_FILE) or _list_sudachi(), "utf-8")
    raise UserError(
        f"data.name: no word list is known as {name!r}. Give wiktionary or sudachi, "
        "or set data.words to a file of your own."
    )


@without_collection()
def _read(path: Path, encoding: str) -> WordList:
    digest = content_digest(path)
    words: dict[str, None] = {}
    counts: Counter[str] = Counter()
    entries = _without_fences(_entries(path, encoding, counts), counts)
    for number, (word, *rest) in _without_margins(entries, counts):
        if rest and not _COUNT.fullmatch(rest[0]):
            if words or counts["header_lines"]:
                raise UserError(
                    f"{path}, line {number}: expected a word, or a word, a tab and a count."
                )
            counts["header_lines"] += 1
        elif len(word) > MAX_WORD_CHARACTERS:
            raise UserError(
                f"{path}, line {number}: over the limit of {MAX_WORD_CHARACTERS:,} characters."
            )
        elif word in words:
            counts["repeated_words"] += 1
        else:
            words[word] = None
    if not words:
        raise UserError(f"The word list {path} is empty.")
    joined = [word for word in words if _COUNT_WITHOUT_TAB.fullmatch(word)]
    if len(joined) > len(words) / 2:
        raise UserError(
            f"{path}: lines such as {joined[0]!r} seem to hold a count. Give the word first and "
            "a tab before its count, or leave the counts out."
        )
    return WordList(list(words), counts, path, digest)


def _entries(path: Path, encoding: str, counts: Counter[str]) -> list[Line]:
    entries = []
    for number, line in read_lines(path, encoding):
        columns = [column.strip() for column in line.strip().split("\t")]
        if not columns[0]:
            counts["blank_lines"] += 1
        elif columns[0].startswith("#!"):
            counts["comment_lines"] += 1
        else:
            entries.append((number, columns))
    return entries


def _without_fences(entries: list[Line], counts: Counter[str]) -> list[Line]:
    """Take off Markdown's code fences. One that stays open, or opens far down, is a word."""
    for index, (_, columns) in enumerate(entries[: MAX_TITLE_LINES + 1]):
        opening = _FENCE.fullmatch("\t".join(columns))
        if opening and any(later == [opening[1]] for _, later in entries[index + 1 :]):
            inside = [entry for entry in entries if entry[1] not in (columns, [opening[1]])]
            counts["fence_lines"] += len(entries) - len(inside)
            return inside
    return entries


def _without_margins(entries: list[Line], counts: Counter[str]) -> list[Line]:
    """Take off what a spreadsheet puts around the words: quotes, a title and a total."""
    first = _first_word(entries)
    if all(_QUOTED.fullmatch(columns[0]) for _, columns in entries[first:]):
        entries = [(number, [*map(_unquoted, columns)]) for number, columns in entries]
        entries = [entry for entry in entries if entry[1][0]]
        first = _first_word(entries)
    counts += Counter(title_lines=first)
    if len(entries) > first + 1 and _TOTAL.fullmatch(entries[-1][1][0]):
        counts["total_lines"] += 1
        return entries[first:-1]
    return entries[first:]


def _first_word(entries: Sequence[Line]) -> int:
    """Title lines have spaces where no word has one, or no count where every word has one."""
    top, below = entries[:MAX_TITLE_LINES], entries[MAX_TITLE_LINES:-1] or entries[-2:-1]
    spaced = any(" " in columns[0] for _, columns in below)
    counted = bool(below) and all(len(columns) > 1 for _, columns in below)
    for index, (_, (word, *rest)) in enumerate(top):
        if rest or not (counted or (" " in word and not spaced)):
            return index if len(entries) > 2 * index else 0
    return len(top) if len(entries) > 2 * len(top) else 0


def _unquoted(field: str) -> str:
    match = _QUOTED.fullmatch(field)
    return match[2].replace(match[1] * 2, match[1]).strip() if match else field


def _list_sudachi() -> Path:
    """Write out the entries of SudachiDict core that split mode A leaves whole."""
    try:
        import sudachipy

        entries = sudachipy.Dictionary(dict="core").entries()
    except ImportError:
        raise UserError(
            "The sudachi list is made from SudachiDict. Install it with "
            "`pip install 'sudachipy>=0.7' sudachidict-core`."
        ) from None
    forms = {entry.surface() for entry in entries if len(entry.split(sudachipy.SplitMode.A)) <= 1}
    path = cache_folder() / "downloads" / SUDACHI_FILE
    with atomic_write(path) as partial:
        partial.write_text("".join(f"{form}\n" for form in sorted(forms)), encoding="utf-8")
    return path
