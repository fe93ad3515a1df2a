"""`lightprobe check`: show how the data will be read, before anything is extracted or trained.

For each pairing of data and model it prints some texts aligned with their tokens and labels, the
sizes of the splits, and what would weaken a score. Then it prints the plan.
"""

import operator
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any

from rich.cells import cell_len, set_cell_size
from rich.console import Console

from backbones.base import Backbone, Pieces
from backbones.text import Tokens
from datamodules.vectors.cache_entries import check_room
from datamodules.vectors.sources import Source, check_unknown
from lightprobe.config.cells import Experiment
from lightprobe.config.schema import Config
from lightprobe.inference.from_config import row_options
from lightprobe.models import Backbones, recipe_of
from lightprobe.running.plan import make_plan
from lightprobe.tasks.base import AnyTask, Preview, make_task
from lightprobe.views.terminal import plain_console, show_cautions, table_of
from lightprobe.views.warnings.judging import Note
from lightprobe.views.warnings.rules import (
    FEW_TEST_ITEMS,
    MANY_UNKNOWN,
    MUCH_REPEATED,
    describe_lost,
)
from lightprobe_core.errors import each

MAX_SHOWN_LABELS = 20
MAX_SHOWN_WORDS = 40
MAX_SHOWN_CHARACTERS = 30
MAX_SHOWN_RUN = 200
"""Of a longer run of tokens that are all read, or all not, only the ends are shown."""

Column = Sequence[str]


def check(experiment: Experiment, sentences: int) -> None:
    """Show each pairing of data and model once. Raises one error that names every problem."""
    console = plain_console()
    backbones, distinct = Backbones(), dict[str, Config]()
    for config in experiment.configs:
        model = config.backbone
        inputs = [config.task, config.data, model.kind, model.name, model.spacing, model.lowercase]
        distinct.setdefault(repr([inputs, row_options(config)]), config)

    def show(config: Config) -> None:
        # The layer has no bearing on what is shown, so a wrong one must not hide the data's faults.
        makers: list[Any] = [make_task, lambda config: backbones[recipe_of(config)]]
        task, backbone = each(lambda make: make(config), makers)
        console.print(f"{config.task} from {backbone.name}\n", style="bold")
        _show(config, task, Source(backbone), console, max(sentences, 0))

    def plan() -> None:
        made = make_plan(experiment)
        console.print(str(made), soft_wrap=True)
        check_room(made.disk_bytes)

    steps = [*(partial(show, config) for config in distinct.values()), partial(plan)]
    each(operator.call, steps)
    console.print("Nothing stands in the way of training.")


def _show(config: Config, task: AnyTask, source: Source, console: Console, sentences: int) -> None:
    backbone, preview = source.backbone, task.preview([source])
    texts = preview.texts
    if preview.tokens is None:
        pieces = {split: backbone.pieces(texts[split]) for split in texts}
    else:
        pieces = {"train": Pieces([[token] for token in preview.tokens], Counter())}
    backbone.release()
    for block in _aligned_texts(preview, pieces, backbone, sentences, min(console.width, 100)):
        console.print(block, "\n", sep="", soft_wrap=True)
    rows = [_split_row(split, preview, pieces.get(split)) for split in texts]
    console.print(table_of(list(rows[0]), [list(row.values()) for row in rows]), "")

    total, names = preview.frequencies.total(), preview.frequencies
    shares = [f"{name} {n:,} ({n / total:.1%})" for name, n in names.most_common(MAX_SHOWN_LABELS)]
    if shares:
        more = ", …" if len(names) > len(shares) else ""
        console.print(f"{len(names):,} labels: {', '.join(shares)}{more}")
    counts = preview.counts + Counter(
        {f"{split}_{cause}": n for split in pieces for cause, n in pieces[split].counts.items()}
    )
    lost = describe_lost(counts, texts, task.expected_counts)
    show_cautions([*_split_warnings(preview, pieces), lost, *map(Note, task.notes)], console)
    console.print()
    most = config.data.max_unknown
    each(lambda name: check_unknown(backbone, texts[name], pieces[name].counts, name, most), pieces)


def _aligned_texts(
    preview: Preview, pieces: Mapping[str, Pieces], backbone: Backbone, count: int, width: int
) -> Iterator[str]:
    """Blocks of three lines: words, subwords and labels, or else tokens, marks and labels."""
    split = "train" if "train" in pieces else next(iter(pieces))
    subwords, labels = iter(pieces[split].of_words), iter(preview.labels)
    texts = preview.texts[split]
    is_word_list = all(len(text.words) == 1 and not text.tokens for text in texts)
    by_words: list[list[Column]] = []
    for text in texts if is_word_list else texts[:count]:
        spelt = map(" ".join, islice(subwords, len(text.words)))
        by_words.append(
            [*zip(text.words, spelt, next(labels, [""] * len(text.words)), strict=True)]
        )
    if is_word_list:  # A spread of its words, in one row.
        by_words = [list(chain(*by_words[:: max(len(texts) // (4 * count or 1), 1)]))]
    for text, columns in zip(texts[:count], by_words, strict=False):
        if text.tokens and (reader := backbone.token_reader):
            marked = _by_tokens(text.tokens, reader.spell(text.tokens.ids), columns)
            yield from _wrapped(["token   ", "read    ", "label   "], marked, width)
        else:
            titles = ["word    ", "subwords", "label   "]
            yield from _wrapped(titles, columns[:MAX_SHOWN_WORDS], width)


def _by_tokens(tokens: Tokens, spelt: Sequence[str], words: Sequence[Column]) -> list[Column]:
    marks, labels = [""] * len(spelt), [""] * len(spelt)
    for (start, stop), (*_, label) in zip(tokens.of_words, words, strict=True):
        marks[start:stop], labels[start] = ["^"] * (stop - start), label.replace("…", "")
    edges = [n for n in range(len(spelt)) if n == 0 or marks[n] != marks[n - 1]]
    columns: list[Column] = []
    for start, stop in zip(edges, [*edges[1:], len(spelt)], strict=True):
        run = [(spelt[n], marks[n], labels[n]) for n in range(start, stop)]
        if (hidden := len(run) - MAX_SHOWN_RUN) > 1:
            run[MAX_SHOWN_RUN // 2 : -MAX_SHOWN_RUN // 2] = [(f"({hidden} more)", marks[start], "")]
        columns += [(token, mark * max(cell_len(token), 1), label) for token, mark, label in run]
    return columns


def _wrapped(titles: list[str], columns: Sequence[Column], width: int) -> Iterator[str]:
    lines = titles
    for column in columns:
        shown = [text if text.isprintable() else repr(text)[1:-1] for text in column]
        size = min(max(map(cell_len, shown)), MAX_SHOWN_CHARACTERS)
        if cell_len(lines[0]) + size + 2 > width:
            yield "\n".join(map(str.rstrip, lines))
            lines = [" " * len(title) for title in titles]
        lines = [
            f"{line}  {set_cell_size(text, size)}" for line, text in zip(lines, shown, strict=True)
        ]
    yield "\n".join(map(str.rstrip, lines))


def _split_row(split: str, preview: Preview, pieces: Pieces | None) -> dict[str, Any]:
    texts, read = preview.texts[split], pieces if preview.tokens is None else None
    sizes = [len(text.words) for text in texts]
    counts = {"words": sum(sizes), "longest": max(sizes)}
    per_word = {
        "subwords per word": f"{sum(map(len, read.of_words)) / sum(sizes):.2f}" if read else ""
    }
    if read and any(text.tokens for text in chain(*preview.texts.values())):
        lengths = [len(text.tokens.ids) if text.tokens else len(text.words) for text in texts]
        counts = {"tokens read": sum(map(len, read.of_words)), "longest": max(lengths)}
        per_word = {}
    compared = split != "train" and "train" in preview.texts
    return {
        "split": split,
        "texts": len(sizes),
        **counts,
        **per_word,
        "unknown": f"{read.counts['unknown_words'] / sum(sizes):.1%}" if read else "",
        "past the window": read.counts["windowed_texts"] if read else "",
        "also in train": f"{_overlap(preview, split):.1%}" if compared else "",
    }


def _overlap(preview: Preview, split: str) -> float:
    """The share of a split's words that lie in texts which training holds too."""
    spell = str.casefold if preview.ignores_case else str
    train, compared = (
        [
            text.tokens.ids if text.tokens else (*map(spell, text.words),)
            for text in preview.texts[name]
        ]
        for name in ("train", split)
    )
    known = set(train)
    return sum(len(words) for words in compared if words in known) / sum(map(len, compared))


def _split_warnings(preview: Preview, pieces: Mapping[str, Pieces]) -> Iterator[str]:
    for split, read in pieces.items():
        if (unknown := read.counts["unknown_words"] / len(read.of_words)) > MANY_UNKNOWN:
            yield f"The model does not know {unknown:.0%} of the words in {split}."
    for split in preview.texts if "train" in preview.texts else ():
        if split != "train" and (share := _overlap(preview, split)) > MUCH_REPEATED:
            yield f"{share:.0%} of {split} also occurs in train."
    if len(preview.texts.get("test", ())) in range(1, FEW_TEST_ITEMS):
        yield f"The test set has only {len(preview.texts['test'])} texts, so scores will be rough."
