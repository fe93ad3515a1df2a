"""How well ridge regression predicts each group of rows from all the others, in closed form.

It ranks layers by every row of a small table, where a dev split would use a tenth of them. With
sources for groups, it ranks them by what holds on a new source.
"""

from collections.abc import Iterator

import torch
from scipy.stats import rankdata
from torch import Tensor

PENALTIES = torch.logspace(1, -6, 15, dtype=torch.float64)
"""As multiples of the largest variance along any direction."""
# A direction with less than this share of that variance is rounding.
FLOOR = 1e-12
MAX_FITS = 5
"""Where there are more sources, several are left out at once."""


def left_out_loss(vectors: Tensor, targets: Tensor, groups: Tensor) -> float:
    """The mean squared error on left-out groups, at the best of `PENALTIES`.

    vectors: [rows, dim]. targets: [rows, outputs], one-hot for classes. groups: [rows], two or
    more. The loss is a share of the targets' variance, so a useless layer gets about 1. Predictions
    are clipped to the targets' range: to be very sure and right is no error.
    """
    targets = targets.double()
    predictions = _left_out_predictions(vectors.double(), targets, groups)
    return _least_error(predictions, targets)


def left_out_source_loss(
    vectors: Tensor, targets: Tensor, sources: Tensor, *, most_rows: int, by_rank: bool
) -> float:
    """As `left_out_loss`, for a few large groups, on a fixed sample of about `most_rows` rows.

    With `by_rank`, of two classes, it is 1 less the mean AUROC of the sources that have both. A new
    source often shifts all the predictions alike, which costs squared error but no AUROC.
    """
    names, shuffled = sources.unique(), torch.Generator().manual_seed(0)
    order = torch.randperm(len(sources), generator=shuffled).to(sources.device)
    share = max(most_rows // len(names), 1)
    kept = torch.cat([order[sources[order] == name][:share] for name in names])
    vectors, targets, sources = vectors[kept].double(), targets[kept].double(), sources[kept]
    predictions = targets.mean(0).expand(len(PENALTIES), *targets.shape).clone()
    parts = torch.searchsorted(names, sources) % MAX_FITS
    for part in parts.unique() if len(names) > 1 else ():
        out = parts == part
        predictions[:, out] = _ridge_predictions(vectors[~out], targets[~out], vectors[out])
    tests = [rows for name in names if targets[rows := sources == name, -1].unique().numel() > 1]
    if not (by_rank and tests):
        return _least_error(predictions, targets)
    aurocs = [_aurocs(predictions[:, rows, -1], targets[rows, -1] == 1) for rows in tests]
    return 1 - float(torch.stack(aurocs).mean(0).max())


def _ridge_predictions(vectors: Tensor, targets: Tensor, others: Tensor) -> Tensor:
    """[penalties, other rows, outputs], from a fit to `vectors` [rows, dim]."""
    centred, others = vectors - vectors.mean(0), others - vectors.mean(0)
    basis, variances = _principal_components(centred)
    largest = variances[-1:].sum()
    weights = 1 / (variances + largest * PENALTIES.to(variances)[:, None])
    similarities = others @ (centred.T @ basis)
    return targets.mean(0) + similarities @ (weights[..., None] * (basis.T @ targets))


def _aurocs(scores: Tensor, is_positive: Tensor) -> Tensor:
    """[penalties], from scores [penalties, rows]. Those that differ only by rounding are tied."""
    ranks = torch.from_numpy(rankdata(scores.float().cpu().numpy(), axis=1))
    positives = int(is_positive.sum())
    wins = ranks[:, is_positive.cpu()].sum(1) - positives * (positives + 1) / 2
    return wins / (positives * (len(is_positive) - positives))


def _least_error(predictions: Tensor, targets: Tensor) -> float:
    errors = predictions.clamp(targets.amin(0), targets.amax(0)) - targets
    variance = float(targets.var(0, correction=0).mean())
    return float(errors.square().mean((1, 2)).min()) / (variance or 1)


def _left_out_predictions(vectors: Tensor, targets: Tensor, groups: Tensor) -> Tensor:
    """[penalties, rows, outputs].

    The fit to all rows predicts H y. If a group's residuals there are r, those of the fit without
    the group are (I - its block of H)^-1 r.
    """
    basis, shares = _hat_matrices(vectors)
    residuals = targets - basis @ (shares[..., None] * (basis.T @ targets))
    for rows in _groups_by_size(groups):
        block, identity = basis[rows], torch.eye(rows.shape[1]).to(basis)
        if rows.shape[1] < len(shares):  # A row of the blocks at a time, for all the penalties.
            hats = torch.stack([(block * row[:, None]) @ shares.T for row in block.unbind(1)], 1)
            matrices = identity - hats.permute(3, 0, 1, 2)
            residuals[:, rows] = torch.linalg.solve(matrices, residuals[:, rows])
            continue
        for residual, share in zip(residuals, shares, strict=True):
            hat = (block * share) @ block.mT
            residual[rows] = torch.linalg.solve(identity - hat, residual[rows])
    return targets - residuals


def _hat_matrices(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """An orthonormal basis [rows, rank], and the share of each column that each penalty keeps.

    The last column is the bias, which is kept whole.
    """
    basis, values = _principal_components(vectors - vectors.mean(0))
    shares = values / (values + values[-1:].sum() * PENALTIES.to(values)[:, None])
    pad = torch.nn.functional.pad
    return pad(basis, (0, 1), value=len(basis) ** -0.5), pad(shares, (0, 1), value=1)


def _principal_components(centred: Tensor) -> tuple[Tensor, Tensor]:
    """An orthonormal basis [rows, rank], and the rising sums of squares along it [rank]."""
    is_wide = len(centred) < centred.shape[1]
    values, basis = torch.linalg.eigh(centred @ centred.T if is_wide else centred.T @ centred)
    real = values > FLOOR * values[-1]
    values, basis = values[real], basis[:, real]
    return basis if is_wide else centred @ (basis / values.sqrt()), values


def _groups_by_size(groups: Tensor) -> Iterator[Tensor]:
    """For each size, the rows of all the groups that have it: [groups, size]."""
    order = groups.argsort(stable=True)
    sizes = groups.bincount()[groups[order]]
    for size in sizes.unique().tolist():
        yield order[sizes == size].view(-1, size)
