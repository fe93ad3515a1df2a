"""Ranking a layer's units by how much each one alone says about a label."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from probes.batches import Batch, Member


class Association(NamedTuple):
    """Of each input of a probe with its labels. All are [inputs]."""

    share: Tensor
    """Of its variance that the label explains: eta squared of classes, r squared of a quantity."""
    label: Tensor
    """The class that accounts for the most of that. 0 for a quantity."""
    sign: Tensor
    """1 where it is higher in that class, or rises with the quantity. Otherwise -1."""


def associations(
    members: Sequence[Member], batches: Iterable[Batch], classes: int | None
) -> list[Association]:
    """For each member, in one pass. Without `classes`, the labels are quantities."""
    sums = [_Sums(classes) for _ in members]
    for batch in batches:
        for member, moments in zip(members, sums, strict=True):
            inputs = member.inputs(batch)
            moments.add(inputs, batch["labels"][member.labels].to(inputs.device))
    return [moments.association() for moments in sums]


def best_units(association: Association, width: int) -> Tensor:
    """[width], from the best. Where a probe joins several vectors, a unit has a place in each."""
    return association.share.view(-1, width).sum(0).argsort(descending=True, stable=True)


class _Sums:
    """Moments of inputs x and targets z, which are one-hot or a quantity."""

    def __init__(self, classes: int | None) -> None:
        self.classes, self.count = classes, 0
        self.origins: tuple[Tensor, Tensor] | None = None
        self.sums: list[Tensor] = []

    def add(self, inputs: Tensor, labels: Tensor) -> None:
        """inputs: [rows, dim]. labels: [rows], where a negative class is no target."""
        if self.classes:
            known = (labels >= 0) & (labels < self.classes)
            inputs, labels = inputs[known], labels[known]
        if not len(labels):
            return
        # Sums are taken about the first row, so that a large mean does not swamp the variance.
        self.origins = self.origins or (inputs[0].double(), labels[0].double())
        x = inputs.double() - self.origins[0]
        if self.classes:
            z_sum = z_squares = labels.bincount(minlength=self.classes).double()
            products = x.new_zeros(self.classes, x.shape[1]).index_add_(0, labels, x)
        else:
            z = (labels.double() - self.origins[1])[None]
            z_sum, z_squares, products = z.sum(1), z.square().sum(1), z @ x
        terms = [x.sum(0), x.square().sum(0), z_sum, z_squares, products]
        self.sums = [*map(torch.add, self.sums, terms)] or terms
        self.count += len(x)

    def association(self) -> Association:
        x, x_squares, z, z_squares, products = (total.cpu() / self.count for total in self.sums)
        covariance = products - z[:, None] * x
        spread = z if self.classes else z_squares - z.square()
        parts = covariance.square() / spread[:, None] / (x_squares - x.square())
        parts = parts.nan_to_num(0, 0, 0)  # A constant unit, or a class that training lacks.
        # Two classes lie on opposite sides of the mean, so the second is as telling as the first.
        label = torch.ones_like(x).long() if self.classes == 2 else parts.argmax(0)
        sign = torch.where(covariance.gather(0, label[None])[0] < 0, -1, 1)
        return Association(parts.sum(0), label, sign)
