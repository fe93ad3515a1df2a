"""Queries as the tensors of one forward pass."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from backbones.batching import pad_ids
from backbones.editing.base import Edit, Query

# Rows of logits that stay in the processor's cache while they are normalised.
ROWS_AT_ONCE = 16


class Batch:
    """Padded on the right. Queries that have the same place to score share its output."""

    def __init__(self, queries: Sequence[Query], device: torch.device) -> None:
        def flat(parts: list[np.ndarray]) -> tuple[Tensor, Tensor]:
            rows = np.arange(len(parts)).repeat([len(part) for part in parts])
            return torch.from_numpy(rows), torch.from_numpy(np.concatenate(parts)).long()

        self.ids, self.mask = pad_ids([query.ids for query in queries], device)
        size = self.ids.shape[1]
        self.edited = flat([query.edited for query in queries])
        self.owners = torch.tensor([query.owner for query in queries])[self.edited[0]]
        rows, columns = flat([query.places for query in queries])
        distinct, self._outputs = (rows * size + columns).unique(return_inverse=True)
        self.scored = distinct // size, distinct % size
        """The rows and columns whose outputs are needed."""
        self._targets = flat([query.targets for query in queries])[1]

    def apply(self, edit: Edit, states: Tensor) -> Tensor:
        """An edited copy of states [batch, tokens, dim]."""
        changed = states.clone()
        new = edit.change(states[self.edited].float(), self.owners.to(states.device))
        changed[self.edited] = new.to(states.dtype)
        return changed

    def log_probabilities(self, logits: Tensor) -> Tensor:
        """From the logits [scored, vocabulary] to [targets], in float64 on the CPU."""
        parts = logits.split(ROWS_AT_ONCE if logits.is_cpu else len(logits))
        totals = torch.cat([part.float().logsumexp(-1) for part in parts])
        chosen = logits[self._outputs, self._targets]
        return chosen.cpu().double() - totals[self._outputs].cpu().double()
