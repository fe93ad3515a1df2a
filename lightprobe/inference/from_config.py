"""What a run's config means for its probe: the record, how rows are read, and the class to flag.

Training and the record take these from the same functions, so a saved probe reads as it learned.
"""

import json
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from backbones.base import Backbone
from datamodules.classes import Labelled
from datamodules.tables.datamodule import RowOptions
from datamodules.tables.locating import ATTENTION
from datamodules.treebanks.annotations import marks_spans
from datamodules.vectors.examples import Examples
from datamodules.vectors.matrix import ROWS_AT_ONCE
from lightprobe.config import registry
from lightprobe.config.schema import DEFAULTS, Config
from lightprobe.inference.answers import Answer
from lightprobe.inference.networks import Network
from lightprobe.inference.probe_file import Model, ProbeRecord, TextSettings, Unit, describe_unnamed
from lightprobe.models import recipe_of
from lightprobe_core.errors import UserError

COLUMN_KEYS = ("text_column", "label_column", "span_column", "minimal_pair", "prompt")
POSITIVE_OF = {"0": "1", "0.0": "1.0", "false": "true", "no": "yes", "negative": "positive"}
"""The pairs whose names leave no doubt, in lower case."""
THRESHOLD_METRICS = ("recall_at_fpr", "false_positive_rate")


def describe_probe(
    config: Config,
    backbone: Backbone | None,
    network: Network,
    answer: Answer,
    *,
    heads: Sequence[str],
    classes: Sequence[str],
    marks_spans: bool,
    reads_chats: bool,
    threshold: float | None,
    threshold_negatives: int,
) -> ProbeRecord:
    columns = {key: getattr(config.data, key) for key in COLUMN_KEYS}
    texts = TextSettings(
        _unit_of(config),
        config.backbone.spacing,
        **row_options(config),
        columns=columns if registry.task_entry(config.task).reads_table else None,
        marks_spans=marks_spans,
        reads_chats=reads_chats,
    )
    is_projection = answer in ("edges", "depth") and network.kind == "linear"
    is_alone = len(heads) == 1  # A record holds one threshold, so several labels have none.
    return ProbeRecord(
        config.task,
        answer,
        list(heads),
        list(classes),
        replace(network, is_projection=is_projection),
        texts,
        _describe_model(config, backbone, texts.unit) if backbone else None,
        can_flag=can_flag(classes) and is_alone,
        has_positive=has_positive(config, classes) and is_alone,
        false_positive_rate=config.data.false_positive_rate,
        threshold=threshold if is_alone else None,
        threshold_negatives=threshold_negatives if is_alone else 0,
        threshold_in_sample=config.protocol == "paper",
    )


def _unit_of(config: Config) -> Unit:
    task = registry.task_entry(config.task)
    if task.reads_lexicon:
        return "token" if task.reads_embeddings(config.data.level) else "word"
    return "row" if task.labels_rows else "sentence"


def _describe_model(config: Config, backbone: Backbone, unit: Unit) -> Model:
    recipe, layer = recipe_of(config), config.backbone.layer
    return Model(
        recipe.kind,
        dict(recipe.options),
        layer if isinstance(layer, int) else None,
        json.loads(json.dumps(backbone.fingerprint)),
        backbone.token_table_identity if unit == "token" else backbone.identity,
    )


def row_options(config: Config) -> RowOptions:
    attends = registry.probe_entry(config.probe.kind).pools_tokens
    data = config.data
    return {
        "pooling": ATTENTION if attends else config.backbone.pooling,
        "tokens": data.tokens,
        "generation_prompt": data.generation_prompt,
        "chat": bool(data.chat or data.generation_prompt or data.system or data.template_kwargs),
        "system": data.system,
        "template_kwargs": data.template_kwargs,
    }


def can_flag(classes: Sequence[str]) -> bool:
    """Two BIO tags mark spans, which are scored whole."""
    return len(classes) == 2 and not marks_spans(classes)


def positive_class(config: Config, classes: Sequence[str]) -> str | None:
    """The one that the config names, or else that the classes' names show."""
    if config.data.positive_class is not None:
        return config.data.positive_class
    if not can_flag(classes):
        return None
    if config.protocol == "paper":
        return max(classes)
    for negative, positive in (classes, classes[::-1]):
        if POSITIVE_OF.get(negative.lower()) == positive.lower():
            return positive
    return None


def negative_class(config: Config, classes: Sequence[str]) -> str:
    """The class of every text of the background."""
    if not can_flag(classes):
        found = f"{len(classes):,} classes" if classes else "numbers"
        raise UserError(f"data.background needs two classes, and the labels are {found}.")
    if (positive := positive_class(config, classes)) not in classes:
        raise UserError(
            f"data.background needs data.positive_class, which is {classes[0]!r} or {classes[1]!r}."
        )
    return classes[0] if classes[1] == positive else classes[1]


def has_positive(config: Config, classes: Sequence[str]) -> bool:
    """Whether `classes[1]` is known to be the one to flag."""
    return len(classes) == 2 and classes[1] == positive_class(config, classes)


def put_positive_second(config: Config, data: Labelled) -> None:
    """Call it before `data` is set up. Refuses a run that needs a positive class and has none."""
    is_needed = config.data.require_positive_class or config.headline in THRESHOLD_METRICS
    is_needed |= config.probe.kind == "rolling"  # Its windows look for the positive class alone.
    has_rate = config.data.false_positive_rate != DEFAULTS["data.false_positive_rate"]
    if has_rate and not can_flag(data.classes):
        raise UserError("data.false_positive_rate has no effect without two classes. Remove it.")
    if (positive := positive_class(config, data.classes)) is not None:
        data.make_positive(positive)
    elif is_needed and can_flag(data.classes):
        raise UserError(describe_unnamed(data.classes))


def mean_difference(train: Examples, source: int) -> Tensor | None:
    """[dim], for two classes. None unless each label has one vector, and both classes occur."""
    labels, vectors = train.labels[0], train.vectors.matrices[source]
    sizes = [np.count_nonzero(labels == label) for label in (0, 1)]
    if type(train) is not Examples or train.rows.ndim > 1 or not all(sizes):
        return None
    shares = (labels == 1) / sizes[1] - (labels == 0) / sizes[0]
    weights = torch.from_numpy(np.bincount(train.rows, shares, len(vectors)))
    weights = weights.to(vectors.device, vectors.dtype)
    blocks = [slice(start, start + ROWS_AT_ONCE) for start in range(0, len(vectors), ROWS_AT_ONCE)]
    return torch.stack([weights[block] @ vectors[block] for block in blocks]).sum(0).cpu()
