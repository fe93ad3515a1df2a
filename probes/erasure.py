"""Least-squares concept erasure (LEACE; Belrose et al. 2023)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from probes.batches import as_tensor

ROWS_AT_ONCE = 4096
ROWS_PER_DIMENSION = 5
"""With fewer rows than this for each dimension, the covariance is shrunk."""
MIN_CORRELATION = 1e-7
"""A weaker link between a label and whitened vectors is rounding. Chance alone gives n^-1/2."""


@dataclass(frozen=True)
class Eraser:
    """The smallest affine change after which no linear model of the vectors predicts a label.

    That holds exactly on the data that it was fitted to. Call it on vectors [..., dim].
    """

    mean: Tensor
    """[dim]: that of the vectors that it was fitted to."""
    reads: Tensor
    """[rank, dim]: gives a centred vector's coordinates in the subspace of the label."""
    removes: Tensor
    """[rank, dim]: what a unit of each coordinate takes from the vector."""

    @classmethod
    def fit(cls, vectors: Any, labels: Any) -> "Eraser":
        """The eraser of `labels` from `vectors` [n, dim].

        `labels` is [n] classes, or floats [n] or [n, quantities].
        """
        # An array keeps its precision.
        exact = isinstance(vectors, np.ndarray) and vectors.dtype == np.float64
        return fit_erasers(torch.tensor(vectors) if exact else as_tensor(vectors), [labels])[0]

    @property
    def rank(self) -> int:
        """How many directions it removes: at most the classes less one, or the quantities."""
        return len(self.reads)

    def __call__(self, vectors: Tensor) -> Tensor:
        eraser = self.to(vectors.device, torch.promote_types(vectors.dtype, torch.float32))
        return (vectors - (vectors - eraser.mean) @ eraser.reads.T @ eraser.removes).to(
            vectors.dtype
        )

    def to(self, device: torch.device | str, dtype: torch.dtype | None = None) -> "Eraser":
        return Eraser(*(part.to(device, dtype) for part in (self.mean, self.reads, self.removes)))


class Indexable(Protocol):
    """A tensor, or a matrix on disk that gives its rows as tensors."""

    @property
    def shape(self) -> torch.Size: ...
    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def device(self) -> torch.device: ...
    def __getitem__(self, rows: Tensor, /) -> Tensor: ...


@torch.no_grad()
def fit_erasers(
    vectors: Indexable,
    label_sets: Sequence[Any],
    rows: Tensor | None = None,
    device: torch.device | None = None,
) -> list[Eraser]:
    """An eraser in float64 for each set of labels, from one pass over `vectors` [n, dim].

    If `rows` is given, the labels are those of these rows, and no other row is read.
    """
    if len(vectors.shape) != 2 or not vectors.dtype.is_floating_point:
        raise ValueError(f"Expected floats [n, dim], not {vectors.dtype} {list(vectors.shape)}.")
    rows = torch.arange(vectors.shape[0]) if rows is None else rows
    device = device or vectors.device
    concepts = [_Concept(labels, len(rows), vectors.shape[1], device) for labels in label_sets]
    chunks = rows.to(vectors.device).split(ROWS_AT_ONCE)
    sums = [vectors[chunk].to(device).sum(0, dtype=torch.float64) for chunk in chunks]
    mean = torch.stack(sums).sum(0) / len(rows)
    if not mean.isfinite().all():
        raise ValueError("The vectors hold NaN or infinity.")
    covariance = mean.new_zeros(len(mean), len(mean))
    for number, chunk in enumerate(chunks):
        centred = vectors[chunk].to(device).double() - mean
        covariance.addmm_(centred.T, centred, alpha=1 / len(rows))
        for concept in concepts:
            concept.add(centred, number * ROWS_AT_ONCE)
    axes, spreads = _principal_axes(covariance, mean, len(rows), vectors.dtype)
    erasers = []
    for concept in concepts:
        _, correlations, basis = torch.linalg.svd(
            concept.covariance() @ axes / spreads, full_matrices=False
        )
        basis = basis[correlations > MIN_CORRELATION]
        erasers.append(Eraser(mean, basis / spreads @ axes.T, basis * spreads @ axes.T))
    return erasers


class _Concept:
    """Sums the covariance of centred vectors with one set of labels."""

    def __init__(self, labels: Any, count: int, dim: int, device: torch.device) -> None:
        array = np.asarray(labels.tolist() if isinstance(labels, Tensor) else labels)
        self.has_classes = array.dtype.kind != "f"
        if count < 2 or array.shape[:1] != (count,) or array.ndim > 2 - self.has_classes:
            raise ValueError(
                f"Expected two or more vectors, and for each a class or some floats. There are "
                f"{count:,} vectors, and labels {list(array.shape)} of type {array.dtype}."
            )
        if self.has_classes:
            _, array, sizes = np.unique(array, return_inverse=True, return_counts=True)
            spreads = np.sqrt(sizes / count * (1 - sizes / count))
        elif np.isfinite(array).all():
            array = array.reshape(count, -1).astype(float)
            array = array - array[0]  # So that a constant is exactly zero.
            array, spreads = array - array.mean(0), array.std(0)
        else:
            raise ValueError("The labels hold NaN or infinity.")
        self.labels = torch.from_numpy(array).to(device)
        self.spreads = torch.from_numpy(spreads).to(device)
        self.sums = self.spreads.new_zeros(len(spreads), dim)

    def add(self, centred: Tensor, start: int) -> None:
        labels = self.labels[start : start + len(centred)]
        if self.has_classes:
            self.sums.index_add_(0, labels, centred)
        else:
            self.sums.addmm_(labels.T, centred)

    def covariance(self) -> Tensor:
        """[k, dim], for labels of unit variance. The first class follows from the others."""
        scaled = self.sums / len(self.labels) / self.spreads[:, None]
        return scaled[self.spreads > 0][int(self.has_classes) :]


def _principal_axes(
    covariance: Tensor, mean: Tensor, count: int, stored_as: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The axes [dim, k] along which the vectors vary, and their deviation along each, [k]."""
    variances, axes = torch.linalg.eigh(covariance)
    dim, average = len(variances), variances.mean()
    if count < ROWS_PER_DIMENSION * dim and average > 0:
        share = _shrinkage(variances, count)
        variances = (1 - share) * variances + share * average
    # After a layer norm, vectors lie in a plane but for rounding, which whitening would blow up.
    precision = min(torch.finfo(stored_as).eps, torch.finfo(torch.float32).eps)
    rounding = precision**2 * (average + mean.square().mean())
    varies = variances > torch.maximum(rounding, variances[-1] * dim * torch.finfo(mean.dtype).eps)
    return axes[:, varies], variances[varies].sqrt()


def _shrinkage(variances: Tensor, count: int) -> float:
    """The weight of a round covariance, by oracle approximating shrinkage (Chen et al. 2010)."""
    squares, total = float(variances.square().sum()), float(variances.sum())
    unevenness = (count + 1) * (squares - total**2 / len(variances))
    return min((squares + total**2) / unevenness, 1) if unevenness > 0 else 1
