"""The distance probe's loss, with its gradient in closed form.

Autograd has one step to retrace. A CPU computes both in compiled loops. On a GPU, a batch's cost
is the number of operations and not their size, so all that can be is done once for the whole batch.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad


class Slots(NamedTuple):
    """The rows of all the blocks of gold distances, end to end. A slot is a word or a pad."""

    word: Tensor
    """[slots]: its position among the batch's words. A pad has its sentence's first."""
    origin: Tensor
    """[slots]: the position of its sentence's first word."""
    of_word: Tensor
    """[words]: each word's slot."""
    real: Tensor
    """[slots, 1]: 1 for a word, and 0 for a pad."""
    weight: Tensor
    """[slots, 1]: `real` over the square of the sentence's length."""


def suits_closed_form(points: Tensor, gold_blocks: Sequence[Tensor]) -> bool:
    """It has one precision, in which half would overflow, and one derivative: back to `points`."""
    return (
        points.dtype in (torch.float32, torch.float64)
        and {(gold.dtype, gold.requires_grad) for gold in gold_blocks} == {(points.dtype, False)}
        and forward_ad.unpack_dual(points).tangent is None
        and not torch._C._are_functorch_transforms_active()  # noqa: SLF001
    )


def distance_errors(points: Tensor, gold_blocks: Sequence[Tensor], lengths: Tensor) -> Tensor:
    """[members]: the sum over sentences of the mean absolute error of their squared distances.

    points: [members, words, rank]. gold_blocks: each [sentences, n, n]. lengths: [sentences].
    """
    return _DistanceErrors.apply(points, gold_blocks, lengths, torch.is_grad_enabled())


def _slots(gold_blocks: Sequence[Tensor], lengths: np.ndarray, like: Tensor) -> Slots:
    sentences, widths, _ = np.array([gold.shape for gold in gold_blocks]).T
    widths = widths.repeat(sentences)
    origin, length = (lengths.cumsum() - lengths).repeat(widths), lengths.repeat(widths)
    position = np.arange(len(origin)) - (widths.cumsum() - widths).repeat(widths)
    real = position < length
    places = (origin + position * real, origin, np.flatnonzero(real))
    shares = (real[:, None], (real / length**2)[:, None])
    return Slots(
        *(torch.from_numpy(part).to(like.device, non_blocking=True) for part in places),
        *(torch.from_numpy(part).to(like, non_blocking=True) for part in shares),
    )


def by_products(
    points: Tensor, gold_blocks: Sequence[Tensor], lengths: Tensor, with_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    """[members], and its gradient [members, words, rank]."""
    members, slots = len(points), _slots(gold_blocks, lengths.long().numpy(), points)
    # Moving the origin to a word changes no distance, and keeps large norms from cancelling.
    x = points.index_select(1, slots.word).sub_(points.index_select(1, slots.origin))
    norms, real = (x * x).sum(-1, keepdim=True), slots.real.expand(members, -1, -1)
    # A row of `left` times one of `right` is |x - y|^2. All of a pad's row is zero.
    left, right = torch.cat([x * -2, norms, real], -1), torch.cat([x, real, norms], -1)
    sizes = [gold.shape[0] * gold.shape[1] for gold in gold_blocks]
    columns = (part.split_with_sizes(sizes, 1) for part in (left, right, real))
    row_errors, pulls = [], []
    with torch.autocast(points.device.type, enabled=False):
        for gold, size, *parts in zip(gold_blocks, sizes, *columns, strict=True):
            rows, others, kept = (p.reshape(-1, gold.shape[1], p.shape[-1]) for p in parts)
            errors = torch.bmm(rows, others.mT)
            errors.view(members, *gold.shape).sub_(gold)
            row_errors.append(torch.bmm(errors.abs(), kept).view(members, size, 1))
            if with_gradient:
                signs = errors.sign()
                pulls.append(torch.bmm(signs + signs.mT, others).view(members, size, -1))
    total = (torch.cat(row_errors, 1) * slots.weight).sum((1, 2))
    if not with_gradient:
        return total, None
    # Each other word y adds 2 * sign * (x - y) to the gradient of x.
    signed_points, sign_sums, _ = torch.cat(pulls, 1).split_with_sizes([x.shape[-1], 1, 1], -1)
    gradient = torch.addcmul(signed_points, sign_sums, x, value=-1) * (slots.weight * -2)
    return total, gradient.index_select(1, slots.of_word)


class _DistanceErrors(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, points: Tensor, gold_blocks: Sequence[Tensor], lengths: Tensor, training: bool
    ) -> Tensor:
        from probes.kernels.distance_kernel import by_loops  # numba is slow to import.

        compute = by_loops if points.is_cpu else by_products
        total, context.gradient = compute(points, gold_blocks, lengths, training)
        context.save_for_backward(points)
        context.layout = gold_blocks, lengths
        return total

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        gradient = context.gradient
        if torch.is_grad_enabled():  # A second derivative needs the graph of the first.
            [points], (gold_blocks, lengths) = context.saved_tensors, context.layout
            _, gradient = by_products(points, gold_blocks, lengths, with_gradient=True)
        return gradient * upstream.view(-1, 1, 1), None, None, None
