"""The codelength of the training targets for a model that sees no vectors."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np
import torch

from probes.effort.portions import PortionedData
from probes.modules.bank import ProbeBank


class Targets(Protocol):
    @property
    def labels(self) -> np.ndarray:
        """[label sets, words]."""

    @property
    def lengths(self) -> np.ndarray:
        """[examples]."""


class LabelledData(PortionedData, Protocol):
    @property
    def splits(self) -> Mapping[str, Targets]: ...


def prior_bits(bank: ProbeBank, data: LabelledData) -> list[float] | None:
    """By member, the bits for the targets that its online code sends, if the probe has a prior.

    Only one example's vectors are read, to count the classes.
    """
    train, size = data.splits["train"], bank.output_size(data.block(0, 1))
    labels, lengths = torch.as_tensor(train.labels), torch.as_tensor(train.lengths)
    bits = {}
    for label_set in {member.labels for member in bank.members}:
        if (own := bank.prior(labels[label_set], lengths, size)) is None:
            return None
        bits[label_set] = float(own)
    return [bits[member.labels] for member in bank.members]
