"""Looking at data and tokenisation before anything is extracted or trained."""

import operator
import shutil
from collections import Counter
from functools import partial
from typing import Any

from rich.console import Console

from backbones.base import Pieces
from datamodules.vectors.sources import Source, check_unknown
from lightprobe.commands.lining_up import lined_up
from lightprobe.commands.split_statistics import split_row, split_warnings
from lightprobe.config.cells import Experiment
from lightprobe.config.schema import Config
from lightprobe.inference.texts import reading_options
from lightprobe.models import Backbones, recipe_of
from lightprobe.running.plan import make_plan
from lightprobe.tasks.base import AnyTask, make_task
from lightprobe.views.terminal import show_cautions, table_of
from lightprobe.views.warnings.evidence import Note
from lightprobe.views.warnings.rules import (
    describe_lost,
)
from lightprobe_core.errors import UserError, each
from lightprobe_core.storage import cache_folder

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

    def plan() -> None:
        made = make_plan(experiment)
        console.print(str(made), soft_wrap=True)
        cache = next(path for path in (cache_folder(), *cache_folder().parents) if path.exists())
        if made.disk_bytes > (free := shutil.disk_usage(cache).free):
            raise UserError(
                f"The vectors need {made.disk_bytes / 1e9:,.1f} GB, and {cache} has "
                f"{free / 1e9:,.1f} GB free. Set LIGHTPROBE_CACHE, or run lightprobe cache prune."
            )

    steps = [*(partial(show, config) for config in distinct.values()), partial(plan)]
    each(operator.call, steps)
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
    rows = [split_row(split, preview, pieces.get(split)) for split in texts]
    console.print(table_of(list(rows[0]), [list(row.values()) for row in rows]), "")

    total, names = preview.frequencies.total(), preview.frequencies
    shares = [f"{name} {n:,} ({n / total:.1%})" for name, n in names.most_common(MAX_SHOWN_LABELS)]
    if shares:
        console.print(
            f"{len(names):,} labels: {', '.join(shares)}{', …' * (len(names) > len(shares))}"
        )
    counts = preview.counts + Counter(
        {f"{split}_{cause}": n for split, own in pieces.items() for cause, n in own.counts.items()}
    )
    lost = describe_lost(counts, texts, task.expected_counts)
    show_cautions([*split_warnings(preview, pieces), lost, *map(Note, task.notes)], console)
    console.print()
    most = config.data.max_unknown
    each(lambda name: check_unknown(backbone, texts[name], pieces[name].counts, name, most), pieces)
