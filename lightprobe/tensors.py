"""Probing vectors that came from anywhere, with the same scores and controls."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from hashlib import sha256
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal, cast, overload

import numpy as np
import torch
from pandas import isna

from datamodules.base import ProbeDataModule
from datamodules.splitting import fill_missing_splits
from datamodules.tables.datamodule import TensorDataModule, label_array
from datamodules.tables.labels import read_labels
from datamodules.tables.related import drop_copies
from datamodules.tables.rows import Row
from datamodules.tables.splits import keep_first, keep_sample
from datamodules.vectors.sources import Source
from lightprobe.config import registry
from lightprobe.config.cells import load_experiment
from lightprobe.config.data_keys import FileKeys, TableKeys
from lightprobe.config.parsing import Overrides
from lightprobe.config.schema import AskConfig, Config, keys_of
from lightprobe.inference.from_config import put_positive_second
from lightprobe.inference.saved_probe import SavedProbe
from lightprobe.outcome import Leak, Record
from lightprobe.running.assembly import assemble_results, provenance
from lightprobe.running.training import CellProbes, train_cells
from lightprobe.store.result import Result
from lightprobe.tasks.base import Predictions, TrainedTask
from lightprobe.tasks.table import LabelTask
from lightprobe_core.errors import UserError
from probes.batches import as_tensor

UNREAD_KEYS = keys_of(FileKeys, TableKeys, AskConfig) - {"data.label_type", "data.cross_validate"}


@overload
def probe_tensors(vectors: Any, labels: Any, overrides: Overrides = ()) -> Result: ...
@overload
def probe_tensors(
    vectors: Any, labels: Any, overrides: Overrides = (), *, return_probe: Literal[True]
) -> tuple[Result, SavedProbe]: ...
def probe_tensors(
    vectors: Any, labels: Any, overrides: Overrides = (), *, return_probe: bool = False
) -> Any:
    """Fit and score a probe, and return what `results.json` would hold. Nothing is written.

    `vectors` is [examples, dim]: a tensor, an array, a list or a DataFrame. It is split with
    `data.seed`. Both arguments may instead be mappings with the keys `train`, `dev` and `test`.
    Labels are classes or quantities by the same rule as a table's. `overrides` sets `probe.*`,
    `trainer.*`, `scores` and `controls`. `return_probe` gives the results and the probe.
    """
    fixed = {"task": "label", "trainer.save_probe": return_probe}
    experiment = load_experiment(fixed, overrides, names_inputs=False)
    config = experiment.only_config
    scores = registry.scores_of(config.scores).values()
    if set(config.controls) - {"shuffle"} or any(score.needs_embeddings for score in scores):
        raise UserError(
            "With no model and no words, the only control is shuffle, and no score is conditional."
        )
    if config.interventions:
        raise UserError("interventions need a model. To erase from tensors, use probes.Eraser.fit.")
    unread = experiment.given & UNREAD_KEYS
    if unread or config.data.cross_validate is True:
        raise UserError(
            f"{min(unread, default='data.cross_validate')} has no effect on tensors, which have no "
            "texts, columns or folds. To choose the splits, pass mappings."
        )
    if registry.probe_entry(config.probe.kind).pools_tokens:
        raise UserError(
            f"probe.kind={config.probe.kind} reads tokens, and these are one vector each."
        )
    if not isinstance(vectors, Mapping):
        vectors, labels = {"train": vectors}, {"train": labels}
    task = cast(TrainedTask[ProbeDataModule], _TensorTask(config, vectors, labels))
    task.prepare([])
    [run] = train_cells(task, [], [CellProbes.of(config, {None: {0: 0}}, {})])
    results = assemble_results(config, task, run, provenance(config, {}, None, run))[0]
    return (results, run.probe and run.probe.requires_grad_(False)) if return_probe else results


class _TensorTask(LabelTask[TensorDataModule]):
    def __init__(
        self, config: Config, vectors: Mapping[str, Any], labels: Mapping[str, Any]
    ) -> None:
        super().__init__(config)
        if "train" not in vectors or not isinstance(labels, Mapping) or {*labels} != {*vectors}:
            raise UserError("vectors and labels must have the same splits, one of them train.")
        self._vector_of: dict[str, torch.Tensor] = {}
        self._counts = Counter[str]()
        names = {split: label_array(part) for split, part in labels.items()}
        splits = {split: self._rows(split, vectors[split], names[split]) for split in vectors}
        data, sound, origin = config.data, config.protocol == "sound", Path("The data")
        label_type = data.label_type
        if label_type == "auto" and not sound:
            are_floats = all(part.dtype.kind == "f" for part in names.values())
            label_type = "numbers" if are_floats else "classes"
        self.notes = read_labels(splits, self._counts, ("",), label_type, sound)
        if not isinstance(splits["train"][0].label, str):
            self.use_numbers()
        if sound:
            self.notes += drop_copies(splits, self._counts)
        label = attrgetter("label") if sound else None
        self.notes += fill_missing_splits(
            splits, attrgetter("text"), origin, data.seed, label, "distinct vectors"
        )
        if data.limit and sound:
            self.notes += keep_sample(splits, data.limit, data.seed)
        elif data.limit:
            self.notes += keep_first(splits, data.limit, origin)
        self.labels = {split: [row.label for row in rows] for split, rows in splits.items()}
        self.vectors = {
            split: torch.stack([self._vector_of[row.text] for row in rows])
            for split, rows in splits.items()
        }

    def _rows(self, split: str, vectors: Any, names: np.ndarray) -> list[Row]:
        """As a table's, with the digest of each vector as its text, so that copies are known."""
        try:
            matrix = as_tensor(vectors).detach().float().cpu()
        except ValueError as error:
            raise UserError(f"{split}: {error}") from None
        if matrix.ndim != 2 or names.shape != matrix.shape[:1] or not len(matrix):
            raise UserError(
                f"{split}: expected vectors [examples, dim] and labels [examples], and got "
                f"{list(matrix.shape)} and {list(names.shape)}."
            )
        if not matrix.isfinite().all() or (
            names.dtype.kind == "f" and not np.isfinite(names).all()
        ):
            raise UserError(f"{split}: the vectors or labels hold NaN or infinity.")
        if names.dtype == object and any(map(isna, names)):
            raise UserError(f"{split}: some labels are missing.")
        texts = [sha256(vector.tobytes()).hexdigest() for vector in matrix.numpy()]
        self._vector_of.update(zip(texts, matrix, strict=True))
        return [
            Row(text, (0, len(text)), str(name), f"{split}, example {index}")
            for index, (text, name) in enumerate(zip(texts, names.tolist(), strict=True))
        ]

    def records_of(
        self, data: TensorDataModule, split: str, predictions: Predictions
    ) -> Iterator[Record]:
        return iter(())  # Nothing is written.

    def folds(
        self, sources: Sequence[Source], controls: Sequence[str]
    ) -> Iterator[TensorDataModule]:
        data = TensorDataModule(self.vectors, self.labels, **self.data_options(controls))
        data.counts += self._counts
        put_positive_second(self.config, data)
        yield data

    def leaks(self, data: TensorDataModule) -> dict[str, Leak]:
        known = {row.tobytes() for row in self.vectors["train"].numpy()}
        copied = [row.tobytes() in known for row in self.vectors["test"].numpy()]
        return {"test": Leak(float(np.mean(copied)))}
