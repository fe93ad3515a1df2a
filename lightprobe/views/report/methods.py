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
from lightprobe.store.result import (
    ASKED,
    COLUMN,
    LIKELIHOOD,
    PROMPTS,
    Result,
    describe_layer,
    is_mix,
)
from lightprobe.store.study import Study, label_name, value_name
from lightprobe.views.replies import replies_by_prompt
from lightprobe.views.text import interventions_in, listed

CONTROLS = {
    "word_type": "arbitrary labels for word types (Hewitt and Liang 2019)",
    "shuffle": "shuffled labels",
    "random": "the same architecture with random weights",
    "random_above_embeddings": "random weights above the trained embeddings",
}


def methods_paragraph(study: Study) -> str:
    parts = (
        _on_models_and_data,
        _on_templates,
        _on_probes,
        _on_splits,
        _on_scores,
        _on_the_choice,
        _on_software,
    )
    return " ".join(sentence for part in parts for sentence in part(study))


def _on_models_and_data(study: Study) -> Iterator[str]:
    cells = study.cells
    tasks = "; ".join(dict.fromkeys(_target(study, cell) for cell in cells))
    last = [cells[index] for index in study.places.index[~study.places["is_earlier"]]]
    yield f"We probed {listed(map(_model, last))}, with frozen weights, for {tasks}."
    for run, course in study.courses.groupby("run"):
        steps = listed(map("{:.0f}".format, course["step"]), most=None)
        yield f"The checkpoints of {run} were from steps {steps}; the last stands for the model."
    yield f"The data were {listed(name for cell in cells for name in _data(cell))}."
    yield from _by_value(study, "The probes were also tested on {}.", map(_transfers, cells))
    ordinary = (Path(cell.config.data.background or "").name for cell in cells)
    sentence = "Separate parts of {} joined the training negatives and set the threshold."
    yield from _by_value(study, sentence, ordinary)
    sentence = "Training rows were also buried in text of {}, and trained on in both forms."
    yield from _by_value(study, sentence, map(_buried_in, cells))
    sentence = "Vectors were pooled by the rule '{}'."
    yield from _by_key(study, sentence, "backbone.pooling", default="mean")
    yield from _by_key(
        study, "The tokens that were read were chosen by the rule '{}'.", "data.tokens"
    )
    yield from _by_key(study, "Each split or word list was cut to at most {} items.", "data.limit")


def _target(study: Study, cell: Result) -> str:
    task, label = cell.config.task, label_name(cell)
    return study.defined.tasks[task] if label == task else f'the label "{label}"'


def _on_templates(study: Study) -> Iterator[str]:
    yield from _by_key(study, 'The columns of each row filled the template "{}".', "data.prompt")
    yield from _by_value(study, "Chats were written with {}.", map(_chat_template, study.cells))
    yield from _by_key(study, 'The system prompt was "{}".', "data.system")
    opened = (cell.config.data.generation_prompt for cell in study.cells)
    yield from _where(study, "Each chat ended with the opening of the assistant's turn.", opened)
    yield from _by_key(study, 'The model was asked "{}".', "ask.prompt")


def _chat_template(cell: Result) -> str:
    if not (template := cell.provenance.chat_template):
        return ""
    lender, source = cell.config.backbone.chat_template, template["source"]
    if not source:
        return "no chat template"
    text = f"the chat template of {lender}" if lender else "the model's own chat template"
    if given := cell.config.data.template_kwargs:
        text += f" ({', '.join(f'{key}={value}' for key, value in given.items())})"
    return text


def _transfers(cell: Result) -> str:
    return listed(Path(name_of_files(files)).name for files in cell.config.data.transfer)


def _where(study: Study, sentence: str, holds: Iterable[object]) -> Iterator[str]:
    """The sentence if it holds for any cell, with their count if it does not hold for all."""
    count, cells = sum(map(bool, holds)), len(study.cells)
    if count == cells:
        yield sentence
    elif count:
        yield f"In {count:,} of the {cells:,} runs, {sentence[0].lower()}{sentence[1:]}"


def _buried_in(cell: Result) -> str:
    piece = registry.PROBES.get(cell.config.probe.kind)
    return Path(cell.config.data.background or "").name if piece and piece.pools_tokens else ""


def _by_value(study: Study, sentence: str, values: Iterable[str]) -> Iterator[str]:
    """`sentence` has a place for a cell's value. It does not hold where that is empty."""
    values = list(values)
    named = sorted(filter(None, values), key=lambda value: natural_order(f"={value}"))
    yield from _where(study, sentence.format(listed(named, "or")), values)


def _by_key(study: Study, sentence: str, key: str, default: object = None) -> Iterator[str]:
    values = (
        "" if pd.isna(value) or value == default else value_name(value)
        for value in study.frame[key]
    )
    yield from _by_value(study, sentence, values)


def _on_probes(study: Study) -> Iterator[str]:
    if (trained := study.frame.dropna(subset="dev_loss")).empty:
        return
    kinds, layers = _values(trained["probe.kind"]), _layers(trained["backbone.layer"])
    yield f"Probes ({kinds}) read {layers} under the {_values(trained['protocol'])} protocol."
    sentence = "Within a layer's block they read the site {}."
    yield from _by_key(study, sentence, "backbone.site", default="residual")
    for name, rows in trained.groupby("probe.solver"):
        # A description names config keys in braces.
        parts = re.split(r"[{}]", registry.solver_of(name).description)
        parts[1::2] = [_values(rows[key]) for key in parts[1::2]]
        yield from _where(study, f"They were {''.join(parts)}.", study.frame.index.isin(rows.index))
    yield from _by_key(study, "Hidden layers had {} units.", "probe.hidden")
    structural = [name for name, task in registry.TASKS.items() if task.is_structural]
    if rank := _values(trained["probe.rank"][trained["task"].isin(structural)]):
        yield f"Structural probes had rank {rank}."
    is_mixed = (cell.provenance.precision == "bfloat16" for cell in study.cells)
    yield from _where(study, "Probes were trained in mixed precision (bfloat16).", is_mixed)
    sentence = "Features were standardised by the training data's mean and deviation."
    yield from _where(study, sentence, trained["data.standardise"])


def _on_splits(study: Study) -> Iterator[str]:
    cells = study.cells
    if folds := listed(filter(None, map(_folds, cells)), "or"):
        yield f"Cross-validated probes were scored on {folds} folds."
    sentence = "Each value of {} was a fold, so every test was of an unseen source."
    yield from _by_key(study, sentence, "data.source_column")
    sentence = "Tests on other files used a final fit to {}."
    yield from _by_value(study, sentence, map(_final_fit, cells))
    sentence = "Rows that share a value of {} were split and resampled together."
    yield from _by_key(study, sentence, "data.group_column")
    sentence = (
        "Rows that were copies, shared a key, or were mutual nearest neighbours by word TF-IDF "
        "were split and resampled together."
    )
    yield from _where(study, sentence, map(_finds_related_rows, cells))


def _final_fit(cell: Result) -> str:
    if not (is_chosen_over_folds(cell) and cell.config.data.transfer):
        return ""
    return "all rows but a dev share" if cell.config.probe.solver == "adam" else "all rows"


def _folds(cell: Result) -> str:
    data, run = cell.config.data, len(cell.folds)
    if data.run_folds:
        return f"{data.run_folds} of {data.folds}"
    return str(run or "")


def _finds_related_rows(cell: Result) -> bool:
    task = registry.TASKS.get(cell.config.task)  # A plugin's may not be loaded.
    is_unset = cell.config.data.group_column is None
    return bool(task and task.labels_rows and cell.is_sound and is_unset and not cell.older)


def _on_scores(study: Study) -> Iterator[str]:
    cells, described = study.cells, study.defined.scores
    sentence = (
        "The text-only baseline was an exact linear model of TF-IDF over word and character "
        "n-grams, on the same splits."
    )
    yield from _where(study, sentence, (cell.text_only for cell in cells))
    others = {name for cell in cells for name in cell.other_baselines}
    if ASKED in others:
        yield "The asked baseline was the model's log-probability of each class's answer."
    if LIKELIHOOD in others:
        yield "The model_likelihood baseline was the mean log-probability of a text's tokens."
    if columns := sorted(name.removeprefix(COLUMN) for name in others - {ASKED, LIKELIHOOD}):
        yield f"The table's own scores in {listed(columns)} served as a baseline."
    if others - {ASKED}:
        yield "The sign and scale of a baseline that is one score were fitted to training rows."
    scores = (listed(described.get(name, name) for name in cell.config.scores) for cell in cells)
    yield from _by_value(study, "We also measured {}.", scores)
    controls = (listed(CONTROLS.get(name, name) for name in cell.config.controls) for cell in cells)
    yield from _by_value(study, "The controls were {}.", controls)
    for name, intervention in interventions_in(*cells).items():
        is_judged = (name in interventions_in(cell) for cell in cells)
        yield from _where(study, intervention.description, is_judged)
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
    devices = listed(origin.device for origin in origins)
    yield f"The software was {listed(versions, most=None)}, on {devices}."


def _values(column: pd.Series) -> str:
    """Such as "1, 2 or 10"."""
    values = sorted(column.dropna(), key=lambda value: natural_order(f"={value}"))
    return listed(map(value_name, values), "or")


def _layers(layers: Iterable[Any]) -> str:
    if mixes := sorted(filter(is_mix, layers := set(layers))):
        numbers = layers.difference(mixes)
        return " or ".join([*([_layers(numbers)] if numbers else []), *map(describe_layer, mixes)])
    first, *others = sorted(layers)
    is_run = len(others) > 1 and others[-1] - first == len(others)
    which = f"{first} to {others[-1]}" if is_run else listed(map(str, [first, *others]))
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
