"""The exact solver on a sparse matrix, such as TF-IDF, which is never made dense.

With many classes and many columns, the weights alone would fill the memory. But the best weights
are sums of training rows, so such a problem is solved for the rows' coefficients instead.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn.functional import embedding_bag

from probes.solvers.linear.descent import Descent
from probes.solvers.linear.objectives import SquaredError, cross_entropy
from probes.solvers.linear.rows import Rows, Spectrum
from probes.solvers.linear.search import LinearFit, Solution, Split, checked, search

# Fewer weights than this are solved for directly.
MIN_WEIGHTS_FOR_COEFFICIENTS = 500_000
# The weights of only this many classes exist at a time, and so stay in the processor's cache.
CLASSES_AT_ONCE = 32


@dataclass(frozen=True)
class SparseModel:
    fit: LinearFit
    rows_of: Callable[[csr_array], Rows]
    """A matrix as the fit's weights read it."""
    solution: Solution
    two_classes: bool

    def __call__(self, matrix: Any) -> Tensor:
        """Sparse [rows, columns] to logits [rows, classes], or to quantities [rows, 1]."""
        rows = self.rows_of(csr_array(matrix, dtype=np.float32))
        [(block, _)] = rows.labelled(torch.zeros(rows.count))
        outputs = block.outputs(self.fit.weights).T + self.fit.outputs_at(rows.mean)
        return torch.cat([-outputs, outputs], 1) / 2 if self.two_classes else outputs.contiguous()


def fit_sparse(
    train: Any,
    train_labels: np.ndarray | Tensor,
    dev: Any,
    dev_labels: np.ndarray | Tensor,
    classes: int | None = None,
    penalties: Sequence[float] | None = None,
    on_pass: Callable[[], object] = lambda: None,
) -> SparseModel:
    """The objective and search of `ExactFit`, on the CPU, for scipy matrices [rows, columns].

    Labels are [rows]: class numbers as `ClassifierProbe` takes them or, without `classes`, floats.
    `on_pass` is called after each pass over the training rows.
    """
    loss = SquaredError() if classes is None else cross_entropy(classes)
    # Quantities are centred, so that float32 has its digits to spare for their differences.
    centre = float(torch.as_tensor(train_labels).double().mean()) if classes is None else 0

    def with_targets(matrix: Any, given: np.ndarray | Tensor) -> tuple[csr_array, Tensor]:
        matrix, labels = csr_array(matrix, dtype=np.float32), torch.as_tensor(given)
        if matrix.shape[0] != len(labels):
            raise ValueError(f"There are {matrix.shape[0]:,} rows for {len(labels):,} labels.")
        if classes is None:
            return matrix, (labels.double() - centre).float()
        return matrix[(labels >= 0).numpy()], labels[labels >= 0].long()

    train, labels = with_targets(train, train_labels)
    dev, dev_labels = with_targets(dev, dev_labels)
    count, columns = train.shape
    rows_of: Callable[[csr_array], Rows] = _SparseRows
    is_large = loss.size * columns >= MIN_WEIGHTS_FOR_COEFFICIENTS
    if is_large and 2 * count < columns:
        rows_of = _Basis(_SparseRows(train)).rows_of
    rows = rows_of(train)
    solver = Descent([rows], labels, loss, on_pass)
    splits = [(rows, Split(rows_of(dev), dev_labels))]
    [(fit, solution)] = search(solver, splits, loss, [checked(penalties)], choose_roughly=is_large)
    return SparseModel(fit._replace(bias=fit.bias + centre), rows_of, solution, classes == 2)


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

    def norm_gradient(self, weights: Tensor) -> Tensor:
        return weights

    def precondition(self, gradients: Tensor, scales: Tensor, shifts: Tensor) -> Tensor:
        return self.spectrum.solve(gradients, scales, shifts)


class _Product(NamedTuple):
    """A sparse matrix that multiplies many columns, several times as fast as scipy's does."""

    columns: Tensor
    starts: Tensor
    values: Tensor

    @classmethod
    def of(cls, matrix: csr_array) -> Self:
        parts = matrix.indices.astype(np.int64), matrix.indptr[:-1].astype(np.int64), matrix.data
        return cls(*map(torch.from_numpy, parts))

    def __matmul__(self, dense: Tensor) -> Tensor:
        return embedding_bag(
            self.columns, dense, self.starts, mode="sum", per_sample_weights=self.values
        )


class _Basis:
    """The centred training rows X, [n, columns]. Coefficients A, [size, n], stand for A X."""

    def __init__(self, train: _SparseRows) -> None:
        self.train = train
        transposed = train.matrix.T.tocsr()
        self.transposed = _Product.of(transposed)
        # Many n-grams occur in one row only, and those add to nothing but the diagonal of X X'.
        is_shared = np.diff(transposed.indptr) > 1
        shared = transposed[is_shared]
        self.shared = _Product.of(shared.T.tocsr()), _Product.of(shared)
        self.diagonal = torch.from_numpy(transposed[~is_shared].power(2).sum(0)).float()[:, None]

    def rows_of(self, matrix: csr_array) -> "_RowsByCoefficients":
        return _RowsByCoefficients(self, matrix)

    def outputs(self, rows: _Product, coefficients: Tensor) -> Tensor:
        """[size, n] to [size, rows], for any rows, less the training rows' mean."""
        parts = []
        for chunk in _centred_chunks(coefficients):
            weights = self.transposed @ chunk
            parts.append((rows @ weights - self.train.mean @ weights).T)
        return torch.cat(parts)

    def training_outputs(self, coefficients: Tensor) -> Tensor:
        """The same for the training rows themselves: A X X', [size, n]."""
        (rows, columns), parts = self.shared, []
        for chunk in _centred_chunks(coefficients):
            outputs = (rows @ (columns @ chunk)).addcmul_(self.diagonal, chunk)
            parts.append(outputs.sub_(outputs.mean(0)).T)
        return torch.cat(parts)


def _centred_chunks(coefficients: Tensor) -> Iterator[Tensor]:
    """Each [n, some classes]. With a sum of zero, it makes no difference whether X is centred."""
    for chunk in coefficients.split(CLASSES_AT_ONCE):
        yield (chunk - chunk.mean(1, keepdim=True)).T.contiguous()


class _RowsByCoefficients:
    """Rows for "weights" [size, 2n]: coefficients A, and beside them their outputs A X X'.

    A gradient has the same halves, swapped and halved. Its dot product with a step is then that
    of the weights which they stand for, so L-BFGS takes the path that it would take on those.
    """

    def __init__(self, basis: _Basis, matrix: csr_array) -> None:
        self.basis, self.product, self.count = basis, _Product.of(matrix), matrix.shape[0]
        self.is_basis = matrix is basis.train.matrix
        self.mean, self.variance = torch.zeros(2 * basis.train.count), basis.train.variance

    def labelled(self, labels: Tensor) -> Iterator[tuple[Self, Tensor]]:
        yield self, labels

    def outputs(self, weights: Tensor) -> Tensor:
        coefficients, outputs = weights.chunk(2, -1)
        return outputs if self.is_basis else self.basis.outputs(self.product, coefficients)

    def weighted_sums(self, shares: Tensor) -> Tensor:
        return torch.cat([self.basis.training_outputs(shares), shares], -1).div_(2)

    def norm_gradient(self, weights: Tensor) -> Tensor:
        return _swapped(weights).div_(2)

    def precondition(self, gradients: Tensor, scales: Tensor, shifts: Tensor) -> Tensor:
        return _swapped(gradients).mul_(2 / (scales * self.basis.train.spectrum.rest + shifts))


def _swapped(halves: Tensor) -> Tensor:
    return halves.roll(halves.shape[-1] // 2, -1)
