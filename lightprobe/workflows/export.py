"""Writing vectors out for other tools."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from datamodules.splitting import SPLITS
from datamodules.vectors.sources import extract_sources
from lightprobe.building.backbones import Backbones
from lightprobe.config.schema import Config
from lightprobe.core.errors import UserError
from lightprobe.core.storage import atomic_write, value_digest
from lightprobe.running.job import make_task
from lightprobe.tasks.base import TrainedTask

FORMAT = 1


def export_vectors(config: Config, out: Path) -> dict[Path, torch.Size]:
    """Each file holds `vectors` [words, dim] and `offsets` [sentences + 1], and names the words.

    A surface task gives the splits of its first fold. Other vectors in `out` are never replaced.
    """
    task, source = make_task(config), Backbones().source(config)
    if not isinstance(task, TrainedTask):
        raise UserError(f"task={config.task} uses no vectors.")
    task.prepare([source])
    files = {}
    for split, vectors, words in _splits(next(task.folds([source], ())), config):
        origin = value_digest(
            [source.backbone.fingerprint, source.layer, config.backbone.spacing, words]
        )
        path = out / f"{split}.safetensors"
        if path.exists() and _origin(path) != origin:
            raise UserError(f"--out: {path} holds other vectors. Choose another folder.")
        files[path] = vectors, words, origin
    for path, (vectors, words, origin) in files.items():
        offsets = torch.from_numpy(np.cumsum([0, *map(len, words)]))
        metadata = {"format": str(FORMAT), "origin": origin, "words": json.dumps(words)}
        metadata |= {"backbone": source.backbone.name, "layer": str(source.layer)}
        with atomic_write(path) as partial:
            try:
                save_file({"vectors": vectors.contiguous(), "offsets": offsets}, partial, metadata)
            except SafetensorError as error:  # Such as a full disk.
                raise UserError(f"Cannot write {path}: {error}") from None
    return {path: vectors.shape for path, (vectors, _, _) in files.items()}


def _splits(data: Any, config: Config) -> Iterator[tuple[str, Tensor, list[Any]]]:
    if texts := data.texts():
        own = {split: texts[split] for split in SPLITS}
        [found] = extract_sources(data.sources, own, data.device, config.data.max_unknown)
        for split in SPLITS:
            yield split, found.matrices[split], [text.words for text in texts[split]]
        return
    for split, rows in data.fold.items():
        yield split, data.lexicon.matrices[0][rows], [[data.lexicon.tokens[row]] for row in rows]


def _origin(path: Path) -> str | None:
    with suppress(SafetensorError), safe_open(path, "pt") as file:
        return (file.metadata() or {}).get("origin")
    return None
