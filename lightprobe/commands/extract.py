"""`lightprobe extract`: write a layer's vectors out for other tools."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from datamodules.base import ProbeDataModule
from datamodules.spelling.tokens import FoldDataModule
from datamodules.splitting import TRANSFER, UNSEEN
from datamodules.tables.datamodule import TableDataModule
from datamodules.vectors.matrix import Matrix
from datamodules.vectors.sources import Source, extract_sources
from lightprobe.config.cells import Experiment
from lightprobe.config.schema import Config
from lightprobe.models import source_of
from lightprobe.tasks.base import TrainedTask, make_task
from lightprobe_core.errors import UserError
from lightprobe_core.storage import atomic_write, value_digest

FORMAT = 1


def extract(experiment: Experiment, out: Path) -> None:
    for path, shape in export_vectors(experiment.only_config, out).items():
        print(f"{path}: {shape[0]:,} vectors of width {shape[1]}")


def export_vectors(config: Config, out: Path) -> dict[Path, torch.Size]:
    """Each file holds `vectors` [words, dim] and `offsets` [sentences + 1], and names the words.

    It also holds their `labels`, and names any classes, and a table's `rows`.
    A surface task gives the splits of its first fold. Other vectors in `out` are never replaced.
    """
    if isinstance(name := config.backbone.layer, str):
        raise UserError(f"A {name} is learned with a probe. For vectors, set backbone.layer=N.")
    task, source = make_task(config), source_of(config)
    if not isinstance(task, TrainedTask):
        raise UserError(f"task={config.task} uses no vectors.")
    task.prepare([source])
    files, data = {}, next(task.folds([source], ()))
    if isinstance(data, TableDataModule):
        data.pooler.keeps_words = True
    for split, vectors, words in _splits(data, source, config):
        origin = value_digest(
            [source.backbone.fingerprint, source.layer, config.backbone.spacing, words]
        )
        path = out / f"{split}.safetensors"
        if path.exists() and _origin(path) != origin:
            raise UserError(f"--out: {path} holds other vectors. Choose another folder.")
        files[path] = vectors, words, origin, split
    for path, (vectors, words, origin, split) in files.items():
        offsets = torch.from_numpy(np.cumsum([0, *map(len, words)]))
        metadata = {"format": str(FORMAT), "origin": origin, "words": json.dumps(words)}
        metadata |= {"backbone": source.backbone.name, "layer": str(source.layer)}
        metadata |= {
            "classes": json.dumps(list(data.classes)),
            "heads": json.dumps(list(data.subtasks)),
        }
        if isinstance(data, TableDataModule):
            metadata["rows"] = json.dumps([dict(row.place) for row in data.table.parts[split]])
        tensors = {"vectors": vectors[:], "offsets": offsets, **_labels(data, split)}
        tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
        with atomic_write(path) as partial:
            try:
                save_file(tensors, partial, metadata)
            except SafetensorError as error:  # Such as a full disk.
                raise UserError(f"Cannot write {path}: {error}") from None
    return {path: vectors.shape for path, (vectors, *_) in files.items()}


def _splits(
    data: ProbeDataModule, source: Source, config: Config
) -> Iterator[tuple[str, Matrix, list[tuple[str, ...]]]]:
    if isinstance(data, FoldDataModule):
        for split, rows in data.fold.items():
            yield split, data.lexicon.matrices[0][rows], [(data.lexicon.tokens[n],) for n in rows]
        return
    texts = {
        split: split_texts
        for split, split_texts in data.texts().items()
        if not split.startswith((TRANSFER, UNSEEN))
    }
    [found] = extract_sources([source], texts, data.device, config.data.max_unknown)
    for split, split_texts in texts.items():
        yield split, found.matrices[split], [text.words for text in split_texts]


def _labels(data: ProbeDataModule, split: str) -> dict[str, Tensor]:
    """A surface task may leave words out, or pair them: `words` says which each label is about."""
    found = data.exported(split)
    if isinstance(data, FoldDataModule):
        places = np.full(len(data.lexicon.tokens), -1)
        places[data.fold[split]] = np.arange(len(data.fold[split]))
        found["words"] = torch.from_numpy(places[data.splits[split].rows])
    return found


def _origin(path: Path) -> str | None:
    with suppress(SafetensorError), safe_open(path, "pt") as file:
        return (file.metadata() or {}).get("origin")
    return None
