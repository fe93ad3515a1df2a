"""The DataModules with one vector for each label: of a table's rows, or of given tensors."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict, Unpack

import numpy as np
import torch
from torch import Tensor

from backbones.ranges import members_of
from backbones.text import Text
from datamodules.base import BatchOptions, ProbeDataModule
from datamodules.classes import Labelled, number_classes
from datamodules.splitting import MONITOR_SPLITS
from datamodules.tables.loading import WHOLE, Table
from datamodules.tables.locating import ATTENTION, Located, Locator
from datamodules.tables.related import group_numbers
from datamodules.tables.rows import Label, is_quantity
from datamodules.vectors.examples import Bags, Examples
from datamodules.vectors.matrix import Matrix
from datamodules.vectors.sources import Source, Sources, extract_sources, resolve_sources
from lightprobe_core.errors import UserError

Labels = Mapping[str, Sequence[Label]]
"""By split: names of classes, floats to predict, or tuples of a label for each subtask."""


def label_array(labels: Any) -> np.ndarray:
    """[examples], from a list, an array, a frame of one column, or tensors on any device."""
    if isinstance(labels, list | tuple):
        labels = [label.tolist() if isinstance(label, Tensor) else label for label in labels]
    found = np.asarray(labels.tolist() if isinstance(labels, Tensor) else labels)
    return found[:, 0] if found.shape[1:] == (1,) else found


class ItemDataModule(ProbeDataModule, Labelled):
    """One vector and one label per example. A subclass says where the vectors come from.

    `labels` holds [examples] by split, or [subtasks, examples] for several columns. `also_known`
    are classes that get a number even if training lacks them.
    """

    def __init__(
        self,
        labels: Labels,
        origin: object,
        also_known: Sequence[str] = (),
        **options: Unpack[BatchOptions],
    ) -> None:
        super().__init__(**options)
        self.names = labels
        if not isinstance(first := labels["train"][0], str):
            kind = np.float32 if is_quantity(first) else np.int64
            self.classes = [] if is_quantity(first) else ["0", "1"]
            self.labels = {split: np.array(part, kind).T.copy() for split, part in labels.items()}
        else:
            names = {split: [*map(str, part)] for split, part in labels.items()}
            train, seen = names["train"], set(names["train"])
            padded = {**names, "train": [*train, *also_known]}
            self.classes, self.labels, _ = number_classes(padded, origin)
            self.labels["train"] = self.labels["train"][: len(train)]
            self.counts += Counter(
                f"{split}_unseen_labels"
                for split, part in labels.items()
                for name in part
                if name not in seen
            )
        self.counts.update({f"{split}_examples": len(part) for split, part in labels.items()})

    def gold(self, split: str) -> object:
        return self.names[split]

    def examples_of(
        self, matrices: Mapping[str, Sequence[Matrix]], groups: Mapping[str, np.ndarray]
    ) -> dict[str, Examples]:
        """matrices: by split, one [examples, dim] per source. groups: by split, [examples]."""
        rows = {split: np.arange(len(names)) for split, names in self.names.items()}
        self.fit_statistics(matrices["train"], rows["train"])
        return {
            split: Examples(
                self.vectors_of(matrices[split]),
                rows[split],
                np.atleast_2d(labels),
                np.ones_like(rows[split]),
                groups=groups.get(split),
            )
            for split, labels in self.labels.items()
        }


class TensorDataModule(ItemDataModule):
    """Serves vectors that you already have.

    `vectors` [examples, dim] and `labels` [examples] are each a mapping by split: `train`, `dev`
    and `test`. Floats are predicted as quantities, and other labels as classes. The other options
    are those of `ProbeDataModule`.
    """

    def __init__(
        self,
        vectors: Mapping[str, Tensor],
        labels: Mapping[str, Any],
        **options: Unpack[BatchOptions],
    ) -> None:
        arrays = {split: label_array(part) for split, part in labels.items()}
        for split, part in arrays.items():
            if (count := len(vectors.get(split, ()))) != len(part):
                raise UserError(f"{split}: {count:,} vectors for {len(part):,} labels.")
        kind: Callable[[Any], Label] = float if arrays["train"].dtype.kind == "f" else str
        names = {split: list(map(kind, part.tolist())) for split, part in arrays.items()}
        super().__init__(names, "the tensors", **options)
        self.vectors = {split: part.detach().cpu() for split, part in vectors.items()}

    def build(self) -> dict[str, Examples]:
        return self.examples_of({split: [part] for split, part in self.vectors.items()}, {})


@dataclass
class Pooler:
    """Extracts and pools once, for all the folds that share it."""

    located: dict[str, Located]
    """By part."""
    sources: Sequence[Source]
    pooling: str
    max_unknown: float
    keeps_words: bool = False
    """Whether the cache gets every word's vector, which is then pooled here."""
    counts: list[Counter[str]] = field(default_factory=list, init=False)
    """For each source, what it replaced or cut."""
    _matrices: dict[str, list[Matrix]] = field(default_factory=dict, init=False)

    def texts(self) -> dict[str, Sequence[Text]]:
        by_words = self.keeps_words or self.pooling == ATTENTION
        return {
            part: located.texts if by_words else located.pooled(self.pooling)
            for part, located in self.located.items()
        }

    def matrices(self, device: torch.device) -> dict[str, list[Matrix]]:
        """By part, one [rows, dim] for each source, or the cache's [tokens, dim] for attention."""
        if not self._matrices:
            found = extract_sources(self.sources, self.texts(), device, self.max_unknown)
            self.counts = [source.counts for source in found]
            self._matrices = {
                part: [self._of_rows(located, source.matrices[part]) for source in found]
                for part, located in self.located.items()
            }
        return self._matrices

    def _of_rows(self, located: Located, cached: Matrix) -> Matrix:
        if self.pooling == ATTENTION:
            return cached
        if self.keeps_words:
            return located.pool(cached[:], self.pooling)
        return cached[:].reshape(len(located.words), -1)


class RowOptions(TypedDict, total=False):
    """Which tokens of a row are read, and how they are pooled: `Locator`'s arguments."""

    pooling: str
    tokens: str | None
    generation_prompt: bool
    chat: bool
    system: str | None
    template_kwargs: dict[str, Any]


class TableOptions(BatchOptions, RowOptions, total=False):
    max_unknown: float
    keeps_words: bool


class TableDataModule(ItemDataModule):
    """Serves the rows of `load_table` as vectors with labels.

    `pooling` joins the vectors of a row's words: `mean`, `max`, `first` or `last`. With
    `attention`, batches hold every token. `tokens` is `all` or a role, and has the backbone's
    tokens pooled in place of words. `generation_prompt`, `chat`, `system` and `template_kwargs` are
    as the `data.*` config keys of those names. The cache gets a vector for each row, or with
    `keeps_words` one for each word. The other options are those of `ProbeDataModule`.

    Of a cross-validated table it serves one fold: `table_folds` makes them all, with one `pooler`.
    """

    def __init__(
        self,
        table: Table,
        sources: Sources,
        *,
        pooling: str = "mean",
        tokens: str | None = None,
        generation_prompt: bool = False,
        chat: bool = False,
        system: str | None = None,
        template_kwargs: dict[str, Any] | None = None,
        max_unknown: float = 0.5,
        keeps_words: bool = False,
        pooler: Pooler | None = None,
        **options: Unpack[BatchOptions],
    ) -> None:
        labels = {split: [row.label for row in rows] for split, rows in table.splits.items()}
        classes = [row.label for row in table.rows if isinstance(row.label, str)]
        origin = table.splits["train"][0].where.rpartition(",")[0]
        super().__init__(labels, origin, classes, **options)
        self.table, self.subtasks = table, table.subtasks
        self.sources = resolve_sources(sources)
        self.pooling, self.max_unknown = pooling, max_unknown
        self.counts += table.counts
        for split in MONITOR_SPLITS if table.fold_number else ():  # All the folds share them.
            del self.counts[f"{split}_examples"]
        self.locator = Locator(
            self.sources[0].backbone,
            pooling,
            tokens,
            generation_prompt,
            chat=chat,
            system=system,
            template_kwargs=template_kwargs or {},
        )
        if pooler is None:
            located = {part: self.locator.locate(rows) for part, rows in table.parts.items()}
            pooler = Pooler(located, self.sources, pooling, max_unknown, keeps_words)
            for part, texts in located.items():
                self.counts[f"{part}_words"] += int(texts.weights().sum())
            self.counts += Counter(chats_with_dropped_reasoning=self.locator.dropped_reasoning)
            _check_tokenizers(self.sources, pooler)
        self.pooler, self.located = pooler, pooler.located

    def texts(self) -> dict[str, Sequence[Text]]:
        return self.pooler.texts()

    def forms(self, split: str) -> list[str]:
        return [
            row.marked + (f"\t{row.text[slice(*row.second_span)]}" if row.second_span else "")
            for row in self.table.splits[split]
        ]

    def gold(self, split: str) -> object:
        """With the groups, if any were linked: paired intervals need the same draws of them."""
        rows = self.table.splits[split]
        groups = group_numbers(rows)
        if rows[0].related is None or groups.max() + 1 == len(rows):
            return self.names[split]
        return [self.names[split], groups.tolist()]

    def exported(self, part: str) -> dict[str, Tensor]:
        """Also each row's `words` [rows, 2], and its `pooled` vector from the first source."""
        self.setup()
        located, labels = self.located[part], self.labels
        found = {"words": located.words}
        if part == WHOLE:
            names = [row.label for row in self.table.rows]
            numbers = {name: number for number, name in enumerate(self.classes)}
            values = np.vectorize(numbers.__getitem__)(names) if self.classes else names
            found["labels"] = np.array(values, labels["train"].dtype).T.copy()
        else:
            found["labels"] = labels[part]
        tensors = {name: torch.from_numpy(array) for name, array in found.items()}
        if self.pooling != ATTENTION:
            tensors["pooled"] = self.pooler.matrices(self.device)[part][0][:]
        return tensors

    def words_of(self, split: str) -> tuple[str, np.ndarray]:
        """The part that holds a split's texts, and each row's range of words there: [rows, 2]."""
        if split in self.table.fold:
            return WHOLE, self.located[WHOLE].words[self.table.fold[split]]
        return split, self.located[split].words

    def lengths_read(self, split: str) -> tuple[str, np.ndarray]:
        """Whether the probe reads tokens or words, and how many of each row: [rows]."""
        part, words = self.words_of(split)
        located = self.located[part]
        ends = np.cumsum(np.append(0, located.weights()))
        unit = "tokens" if located.texts[0].tokens else "words"
        return unit, ends[words[:, 1]] - ends[words[:, 0]]

    def build(self) -> dict[str, Examples]:
        pooled = self.pooler.matrices(self.device)
        self.source_counts = self.pooler.counts
        groups = {split: group_numbers(rows) for split, rows in self.table.splits.items()}
        if self.pooling == ATTENTION:
            return self._bags(pooled, groups)
        matrices = pooled | {
            split: [matrix[indices] for matrix in pooled[WHOLE]]
            for split, indices in self.table.fold.items()
        }
        return self.examples_of(matrices, groups)

    def _bags(
        self, matrices: Mapping[str, Sequence[Matrix]], groups: Mapping[str, np.ndarray]
    ) -> dict[str, Examples]:
        part, words = self.words_of("train")
        self.fit_statistics(matrices[part], members_of(words))
        vectors = {part: self.vectors_of(by_source) for part, by_source in matrices.items()}
        return {
            split: Bags(
                vectors[part],
                np.arange(len(words)),
                np.atleast_2d(labels),
                np.ones(len(words), np.int64),
                words,
                groups=groups[split],
            )
            for split, labels in self.labels.items()
            for part, words in [self.words_of(split)]
        }


def _check_tokenizers(sources: Sequence[Source], pooler: Pooler) -> None:
    has_ids = any(text.tokens for part in pooler.located.values() for text in part.texts)
    if has_ids and len({source.backbone.name for source in sources}) > 1:
        raise UserError("Texts that are read token by token need sources of one model.")


def table_folds(
    table: Table, sources: Sources, **options: Unpack[TableOptions]
) -> Iterator[TableDataModule]:
    """A DataModule for each fold, or just one without cross-validation. Texts are read once."""
    pooler = None
    for fold in [table, *table.later_folds()]:
        data = TableDataModule(fold, sources, pooler=pooler, **options)
        pooler = data.pooler
        yield data
