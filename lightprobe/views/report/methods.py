"""A methods paragraph, from the stored configs."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from datamodules.formats.class_files import name_of_files
from datamodules.splitting import TRANSFER
from lightprobe.config import registry
from lightprobe.store.choice import is_chosen_over_folds
from lightprobe.store.files import natural_order
from lightprobe.store.result import ASKED, LIKELIHOOD, PROMPTS, Result, describe_layer, is_blend
from lightprobe.store.study import Study, value_name
from lightprobe.views.replies import replies_by_prompt
from lightprobe.views.text import interventions_in

MAX_LISTED = 8
CONTROLS = {
    "word_type": "arbitrary labels for word types (Hewitt and Liang 2019)",
    "shuffle": "shuffled labels",
    "random": "the same architecture with random weights",
    "random_above_embeddings": "random weights above the trained embeddings",
}


def methods_paragraph(study: Study) -> str:
    parts = (_on_models_and_data, _on_probes, _on_splits, _on_scores, _on_the_choice, _on_software)
    return " ".join(sentence for part in parts for sentence in part(study))


def _on_models_and_data(study: Study) -> Iterator[str]:
    cells, frame = study.cells, study.frame
    tasks = "; ".join(study.defined.tasks[task] for task in frame["task"].unique())
    last = [cells[index] for index in study.places.index[~study.places["is_earlier"]]]
    yield f"We probed {_listed(map(_model, last))}, with frozen weights, for {tasks}."
    for run, course in study.courses.groupby("run"):
        steps = _listed(map("{:.0f}".format, course["step"]), most=None)
        yield f"The checkpoints of {run} were from steps {steps}; the last stands for the model."
    yield f"The data were {_listed(name for cell in cells for name in _data(cell))}."
    transfers = (name_of_files(files) for cell in cells for files in cell.config.data.transfer)
    if others := _listed(Path(name).name for name in transfers):
        yield f"The probes were also tested on {others}."
    if ordinary := _listed(Path(name).name for name in frame["data.background"].dropna()):
        yield f"Separate parts of {ordinary} joined the training negatives and set the threshold."
    if pooling := _values(frame["backbone.pooling"], default="mean"):
        yield f"Vectors were pooled by the rule '{pooling}' in place of the mean."
    if tokens := _values(frame["data.tokens"]):
        yield f"The tokens that were read were chosen by the rule '{tokens}'."
    if limit := _values(frame["data.limit"]):
        yield f"Each split or word list was cut to at most {limit} items."


def _on_probes(study: Study) -> Iterator[str]:
    if (trained := study.frame.dropna(subset="dev_loss")).empty:
        return
    kinds, layers = _values(trained["probe.kind"]), _layers(trained["backbone.layer"])
    yield f"Probes ({kinds}) read {layers} under the {_values(trained['protocol'])} protocol."
    if sites := _values(trained["backbone.site"], default="residual"):
        yield f"Within a layer's block they read the site {sites}."
    for name, rows in trained.groupby("probe.solver"):
        # A description names config keys in braces.
        parts = re.split(r"[{}]", registry.solver_of(name).description)
        parts[1::2] = [_values(rows[key]) for key in parts[1::2]]
        yield f"They were {''.join(parts)}."
    if hidden := _values(trained["probe.hidden"]):
        yield f"Hidden layers had {hidden} units."
    structural = [name for name, task in registry.TASKS.items() if task.is_structural]
    if rank := _values(trained["probe.rank"][trained["task"].isin(structural)]):
        yield f"Structural probes had rank {rank}."
    if any(cell.provenance.precision == "bfloat16" for cell in study.cells):
        yield "Probes were trained in mixed precision (bfloat16)."
    if trained["data.standardise"].all():
        yield "Features were standardised by the training data's mean and deviation."


def _on_splits(study: Study) -> Iterator[str]:
    cells = study.cells
    if folds := _listed(filter(None, map(_folds, cells)), "or"):
        yield f"Cross-validated probes were scored on {folds} folds."
    if sources := _values(study.frame["data.source_column"]):
        yield f"Each value of {sources} was a fold, so every test was of an unseen source."
    if any(is_chosen_over_folds(cell) and cell.config.data.transfer for cell in cells):
        yield "Tests on other files used a final fit to all rows, less any dev share for Adam."
    if groups := _values(study.frame["data.group_column"]):
        yield f"Rows that share a value of {groups} were split and resampled together."
    if any(map(_finds_related_rows, cells)):
        yield (
            "Rows that were copies, shared a key, or were mutual nearest neighbours by word TF-IDF "
            "were split and resampled together."
        )


def _folds(cell: Result) -> str:
    data, run = cell.config.data, len(cell.folds)
    if data.run_folds:
        return f"{data.run_folds} of {data.folds}"
    return f"{run} of {run}" if run else ""


def _finds_related_rows(cell: Result) -> bool:
    task = registry.TASKS.get(cell.config.task)  # A plugin's may not be loaded.
    is_unset = cell.config.data.group_column is None
    return bool(task and task.labels_rows and cell.is_sound and is_unset and not cell.older)


def _on_scores(study: Study) -> Iterator[str]:
    cells, described = study.cells, study.defined.scores
    if any(cell.text_only for cell in cells):
        yield (
            "The text-only baseline was an exact linear model of TF-IDF over word and character "
            "n-grams, on the same splits."
        )
    others = {name for cell in cells for name in cell.other_baselines}
    if ASKED in others:
        yield "The asked baseline was the model's log-probability of each class's answer."
    if LIKELIHOOD in others:
        yield "The model_likelihood baseline was the mean log-probability of a text's tokens."
    if others - {ASKED}:
        yield "The sign and scale of a baseline that is one score were fitted to training rows."
    if scores := [name for cell in cells for name in cell.config.scores]:
        yield f"We also measured {_listed(described.get(name, name) for name in scores)}."
    if controls := [name for cell in cells for name in cell.config.controls]:
        yield f"The controls were {_listed(CONTROLS.get(name, name) for name in controls)}."
    yield from (intervention.description for intervention in interventions_in(*cells).values())
    if any(map(replies_by_prompt, cells)):
        yield (
            "At the chosen layer, we added multiples of the distance between the class means along "
            "the probe's direction to every token but a start token, and generated greedily. The "
            "control was a random direction of the same length."
        )
    seeds = _values(study.means["seeds"])
    yield "Scores are from one seed." if seeds == "1" else f"Scores are means over {seeds} seeds."
    yield "Intervals are 95% percentile intervals from 1,000 bootstrap resamples of the test set."
    if any(cell.is_table and cell.is_sound for cell in cells):
        yield "For tables they were widened to allow for the number of groups that were resampled."


def _on_the_choice(study: Study) -> Iterator[str]:
    if not study.means.duplicated(["question", "model", "init"]).any():
        return
    choices = study.choices.values()
    over_folds = {is_chosen_over_folds(choice.saved[0].results) for choice in choices}
    if False in over_folds:
        scope = "Apart from cross-validated tables, where" if True in over_folds else "Where"
        yield f"{scope} one layer or setting is reported, it was chosen by dev loss."
    if True in over_folds:
        yield (
            "For a cross-validated table, the layer and setting that are named had the best mean "
            "score over the folds."
        )
    if any(choice.is_led_by_nested for choice in choices):
        yield (
            "A cross-validated model's score is nested: each fold chose a layer and setting from "
            "its own training and dev rows, and was tested there."
        )
    if any(len(choice.tied) > 1 for choice in choices):
        yield "Layers within one paired standard error of the chosen one were counted as tied."


def _on_software(study: Study) -> Iterator[str]:
    origins = [cell.provenance for cell in study.cells]
    versions = [" ".join(package) for origin in origins for package in origin.versions.items()]
    devices = _listed(origin.device for origin in origins)
    yield f"The software was {_listed(versions, most=None)}, run on: {devices}."


def _values(column: pd.Series, default: object = None) -> str:
    """Such as "1, 2 or 10". Empty if the column holds only `default`."""
    values = sorted(
        column[column != default].dropna(), key=lambda value: natural_order(f"={value}")
    )
    return _listed(map(value_name, values), "or")


def _layers(layers: Iterable[Any]) -> str:
    if blends := sorted(filter(is_blend, layers := set(layers))):
        numbers = layers.difference(blends)
        return " or ".join([*([_layers(numbers)] if numbers else []), *map(describe_layer, blends)])
    first, *others = sorted(layers)
    is_run = len(others) > 1 and others[-1] - first == len(others)
    which = f"{first} to {others[-1]}" if is_run else _listed(map(str, [first, *others]))
    return f"layers {which}" if others else f"layer {which}"


def _model(cell: Result) -> str:
    revision = cell.provenance.model_revision
    backbone = cell.config.backbone
    name = f"{backbone.name} (revision {revision[:7]})" if revision else str(backbone.name)
    return name if backbone.init == "pretrained" else f"a {backbone.init} twin of {name}"


def _data(cell: Result) -> list[str]:
    data, hashes = cell.config.data, cell.provenance.data_hashes
    if data.name == "sample" and not data.train:
        return ["lightprobe's model-labelled sample"]
    if data.name and not (data.train or data.words):
        return [data.name]
    files = [
        Path(name).name.removesuffix(".gz")
        for name in hashes
        if not name.startswith((TRANSFER, PROMPTS))
    ]
    return files or ["each model's own vocabulary"]


def _listed(items: Iterable[str], word: str = "and", most: int | None = MAX_LISTED) -> str:
    distinct = list(dict.fromkeys(items))
    if most and len(distinct) > most:
        distinct[most - 1 :] = [f"{len(distinct) - most + 1} others"]
    return f" {word} ".join(filter(None, [", ".join(distinct[:-1]), *distinct[-1:]]))
