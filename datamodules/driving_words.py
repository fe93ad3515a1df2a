"""The training words on which a unit is most active."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from backbones.ranges import members_of
from datamodules.base import ProbeDataModule
from datamodules.tables.datamodule import TableDataModule
from datamodules.vectors.sources import extract_sources

# A word's mean is taken as if it had this many more occurrences at the unit's mean, so that words
# which were seen once do not fill the list by luck.
PSEUDO_COUNT = 2


class Words(NamedTuple):
    """Each occurrence of a word in training, and where its vector is."""

    forms: Sequence[str]
    rows: np.ndarray
    """[occurrences]."""
    matrices: Sequence[Tensor]
    """For each source, [rows, dim]."""

    def driving(self, source: int, units: Tensor, signs: Tensor, count: int) -> list[list[str]]:
        """For each of `units`, the words that move it furthest in the direction of its sign."""
        matrix, numbers = self.matrices[source], dict[str, int]()
        owners = torch.tensor([numbers.setdefault(form, len(numbers)) for form in self.forms])
        values = matrix[:, units.to(matrix.device)].cpu()[torch.from_numpy(self.rows)].double()
        values = (values - values.mean(0)) * signs
        sums = values.new_zeros(len(numbers), len(units)).index_add_(0, owners, values)
        means = sums / (owners.bincount() + PSEUDO_COUNT)[:, None]
        best, names = means.argsort(dim=0, descending=True, stable=True)[:count], list(numbers)
        return [[names[index] for index in column] for column in best.T.tolist()]


def training_words(data: ProbeDataModule, width: int) -> Words | None:
    """None unless each label is about one text, or about one word whose vector has this width."""
    if isinstance(data, TableDataModule):
        # Its probes read pooled vectors, and the cache has words.
        part, ranges = data.words_of("train")
        texts, rows = data.located[part].texts, members_of(ranges)
        found = extract_sources(data.sources, {part: texts}, data.device, data.max_unknown)
        words = [word for text in texts for word in text.words]
        return Words(
            [words[row] for row in rows], rows, [source.matrices[part] for source in found]
        )
    train, forms = data.splits["train"], data.forms("train")
    if len(forms) != len(train.rows) or train.vectors.matrices[0].shape[1] != width:
        return None
    return Words(forms, train.labelled_rows, train.vectors.matrices)
