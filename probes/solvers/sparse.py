"""The exact solver on a sparse matrix, such as TF-IDF, which is never made dense."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from probes.solvers.linear.descent import Descent
from probes.solvers.linear.objectives import SquaredError, cross_entropy
from probes.solvers.linear.rows import Spectrum
from probes.solvers.linear.search import Solution, Split, checked, search


@dataclass(frozen=True)
class SparseModel:
    weights: np.ndarray
    """[columns, outputs]."""
    bias: np.ndarray
    """[outputs]."""
    solution: Solution

    def __call__(self, matrix: Any) -> Tensor:
        """Sparse [rows, columns] to logits [rows, classes], or to quantities [rows, 1]."""
        return torch.from_numpy(csr_array(matrix, dtype=np.float32) @ self.weights + self.bias)


def fit_sparse(
    train: Any,
    train_labels: np.ndarray | Tensor,
    dev: Any,
    dev_labels: np.ndarray | Tensor,
    classes: int | None = None,
    penalties: Sequence[float] | None = None,
) -> SparseModel:
    """The objective and search of `ExactFit`, on the CPU, for scipy matrices [rows, columns].

    Labels are [rows]: class numbers as `ClassifierProbe` takes them or, without `classes`, floats.
    """
    loss = SquaredError() if classes is None else cross_entropy(classes)
    # Quantities are centred, so that float32 has its digits to spare for their differences.
    centre = float(torch.as_tensor(train_labels).double().mean()) if classes is None else 0

    def split(matrix: Any, given: np.ndarray | Tensor) -> Split:
        matrix, labels = csr_array(matrix, dtype=np.float32), torch.as_tensor(given)
        if matrix.shape[0] != len(labels):
            raise ValueError(f"There are {matrix.shape[0]:,} rows for {len(labels):,} labels.")
        if classes is None:
            return Split(_SparseRows(matrix), (labels.double() - centre).float())
        return Split(_SparseRows(matrix[(labels >= 0).numpy()]), labels[labels >= 0].long())

    rows, labels = split(train, train_labels)
    solver, splits = Descent([rows], labels, loss), [(rows, split(dev, dev_labels))]
    [(fit, solution)] = search(solver, splits, loss, [checked(penalties)])
    weights, bias = fit.weights, (fit.bias + centre).float()
    if classes == 2:
        weights, bias = (torch.cat([-part, part]) / 2 for part in (weights, bias))
    return SparseModel(weights.T.contiguous().numpy(), bias.numpy(), solution)


class _SparseRows:
    """Rows that are their own one block. The mean is taken from each product, not from them."""

    def __init__(self, matrix: csr_array) -> None:
        self.matrix = matrix
        self.count, dim = matrix.shape
        count = max(self.count, 1)
        mean = matrix.T @ np.full(self.count, 1 / count)
        self.mean = torch.from_numpy(mean).float()
        squares = np.square(matrix.data, dtype=np.float64).sum() / count
        self.variance = max(float(squares - mean @ mean), 0)
        # Dense eigenvectors would cost more in each pass than the rows do.
        typical = self.variance / max(min(count, dim), 1)
        self.spectrum = Spectrum(torch.zeros(0, dim), torch.zeros(0), typical)

    def labelled(self, labels: Tensor) -> Iterator[tuple[Self, Tensor]]:
        yield self, labels

    def outputs(self, weights: Tensor) -> Tensor:
        products = torch.from_numpy(self.matrix @ weights.T.contiguous().numpy())
        return (products - weights @ self.mean).T.contiguous()

    def weighted_sums(self, shares: Tensor) -> Tensor:
        sums = torch.from_numpy(self.matrix.T @ shares.T.contiguous().numpy())
        return torch.addr(sums.T, shares.sum(1), self.mean, alpha=-1)
