"""The summed weight of all the spanning trees of a graph."""

import numpy as np
import torch
from torch import Tensor

from probes.kernels.compiling import compiled


def log_tree_sums(weights: Tensor) -> Tensor:
    """Symmetric [..., n, n] to [...], in float64 and on the same device."""
    graphs = weights.double().numpy(force=True).reshape(-1, *weights.shape[-2:]).copy()
    return torch.from_numpy(_eliminate(graphs)).view(weights.shape[:-2]).to(weights.device)


@compiled
def _eliminate(graphs: np.ndarray) -> np.ndarray:
    """Take out each graph's last word in turn. Only the lower triangles are read and written."""
    totals = np.zeros(len(graphs))
    for index, weights in enumerate(graphs):
        for last in range(len(weights) - 1, 0, -1):
            links = weights[last, :last]
            degree = links.sum()
            totals[index] += np.log(degree)
            for row in range(1, last):
                if links[row] > 0:
                    share = links[row] / degree
                    for column in range(row):
                        weights[row, column] += share * links[column]
    return totals
