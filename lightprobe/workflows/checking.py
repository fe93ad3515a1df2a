"""Looking at data and tokenisation before anything is extracted or trained."""

import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from rich.console import Console

from backbones.base import Pieces
from datamodules.vectors.sources import Source, check_unknown
from lightprobe.building.backbones import Backbones, recipe_of
from lightprobe.building.reading import reading_options
from lightprobe.config.cells import Experiment
from lightprobe.config.schema import Config
from lightprobe.core.errors import UserError, each
from lightprobe.core.storage import cache_folder
from lightprobe.results.rules.on_data import (
    FEW_TEST_ITEMS,
    MANY_UNKNOWN,
    MUCH_REPEATED,
    describe_lost,
)
from lightprobe.results.terminal import table_of
from lightprobe.running.plan import make_plan
from lightprobe.tasks.base import AnyTask, Preview, make_task
from lightprobe.workflows.lining_up import lined_up

MAX_SHOWN_LABELS = 20


def check_experiment(experiment: Experiment, console: Console, sentences: int = 3) -> None:
    """Show each pairing of data and model once. Raises one error that names every problem."""
    backbones, distinct = Backbones(), dict[str, Config]()
    for config in experiment.configs:
        model = config.backbone
        reading = [config.task, config.data, model.kind, model.name, model.spacing, model.lowercase]
        distinct.setdefault(repr([reading, reading_options(config)]), config)

    def show(config: Config) -> None:
        # The layer has no bearing on what is shown, so a wrong one must not hide the data's faults.
        makers: list[Any] = [make_task, lambda own: backbones[recipe_of(own)]]
        task, backbone = each(lambda make: make(config), makers)
        console.print(f"{config.task} from {backbone.name}\n", style="bold")
        _show(config, task, Source(backbone), console, sentences)

    def plan(_: object) -> None:
        made = make_plan(experiment)
        console.print(str(made), soft_wrap=True)
        cache = next(path for path in (cache_folder(), *cache_folder().parents) if path.exists())
        if made.disk_bytes > (free := shutil.disk_usage(cache).free):
            raise UserError(
                f"The vectors need {made.disk_bytes / 1e9:,.1f} GB, and {cache} has "
                f"{free / 1e9:,.1f} GB free. Set LIGHTPROBE_CACHE, or run lightprobe cache prune."
            )

    steps: list[Any] = [*((show, config) for config in distinct.values()), (plan, None)]
    each(lambda step: step[0](step[1]), steps)
    console.print("Nothing stands in the way of training.")


def _show(config: Config, task: AnyTask, source: Source, console: Console, sentences: int) -> None:
    backbone, preview = source.backbone, task.preview([source])
    texts = preview.texts
    if preview.tokens is None:
        pieces = {split: backbone.pieces(own) for split, own in texts.items()}
    else:
        pieces = {"train": Pieces([[token] for token in preview.tokens], Counter())}
    backbone.release()
    for block in lined_up(preview, pieces, backbone, sentences, min(console.width, 100)):
        console.print(block, "\n", sep="", soft_wrap=True)
    rows = [_split_row(split, preview, pieces.get(split)) for split in texts]
    console.print(table_of(list(rows[0]), [list(row.values()) for row in rows]), "")

    total, names = preview.frequencies.total(), preview.frequencies
    shares = [f"{name} {n:,} ({n / total:.1%})" for name, n in names.most_common(MAX_SHOWN_LABELS)]
    if shares:
        console.print(
            f"{len(names):,} labels: {', '.join(shares)}{', …' * (len(names) > len(shares))}"
        )
    for note in task.notes:
        console.print(note, soft_wrap=True)
    counts = preview.counts + Counter(
        {f"{split}_{cause}": n for split, own in pieces.items() for cause, n in own.counts.items()}
    )
    warnings = [
        *_warnings(preview, pieces),
        describe_lost(counts, texts, task.expected_counts),
    ]
    for warning in filter(None, warnings):
        console.print(f"Warning: {warning}", style="yellow", soft_wrap=True)
    console.print()
    most = config.data.max_unknown
    each(lambda name: check_unknown(backbone, texts[name], pieces[name].counts, name, most), pieces)


def _split_row(split: str, preview: Preview, pieces: Pieces | None) -> dict[str, Any]:
    texts, read = preview.texts[split], pieces if preview.tokens is None else None
    sizes = [len(text.words) for text in texts]
    counts = {"words": sum(sizes), "longest": max(sizes)}
    per_word = {
        "subwords per word": f"{sum(map(len, read.of_words)) / sum(sizes):.2f}" if read else ""
    }
    if read and any(text.tokens for own in preview.texts.values() for text in own):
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
    train, own = (
        [
            text.tokens.ids if text.tokens else (*map(spell, text.words),)
            for text in preview.texts[s]
        ]
        for s in ("train", split)
    )
    known = set(train)
    return sum(len(words) for words in own if words in known) / sum(map(len, own))


def _warnings(preview: Preview, pieces: Mapping[str, Pieces]) -> Iterator[str]:
    for split, own in pieces.items():
        if (unknown := own.counts["unknown_words"] / len(own.of_words)) > MANY_UNKNOWN:
            yield f"The model does not know {unknown:.0%} of the words in {split}."
    for split in preview.texts:
        if split != "train" and "train" in preview.texts:  # noqa: SIM102
            if (share := _overlap(preview, split)) > MUCH_REPEATED:
                yield f"{share:.0%} of {split} also occurs in train."
    if len(preview.texts.get("test", ())) in range(1, FEW_TEST_ITEMS):
        yield f"The test set has only {len(preview.texts['test'])} texts, so scores will be rough."
