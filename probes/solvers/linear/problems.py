"""From a bank and its batches to linear problems, and from their solutions back to weights."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from probes.batches import Batch, Member
from probes.modules.bank import ProbeBank
from probes.modules.classifier import BinaryProbe, ClassifierProbe
from probes.modules.regression import RegressionProbe
from probes.networks.layers import Dropout, Readout
from probes.solvers.linear.objectives import (
    Logistic,
    Loss,
    ReadoutSoftmax,
    Softmax,
    SquaredError,
)
from probes.solvers.linear.rows import DenseRows
from probes.solvers.linear.search import LinearFit, Solution, Split

# A direction in which class vectors differ by less than this share of the most is rounding.
FLOOR = 1e-5
HOST_BYTES = 4_000_000_000
GPU_SHARE = 0.5
# Designs are solved side by side up to this size. Beyond it, little overhead is left to share.
TOGETHER_BYTES = 128_000_000


class LinearMap(NamedTuple):
    layer: nn.Linear
    loss: Loss
    lift: Tensor | None = None
    """[layer's outputs, loss's size], where the layer's outputs are not the loss's own."""
    offset: float = 0
    """What the network adds after the layer."""

    def fill(self, fit: LinearFit) -> None:
        weights, bias = fit.weights, fit.bias - self.offset
        if self.lift is not None:
            weights, bias = self.lift @ weights, self.lift.double() @ bias
        self.layer.load_state_dict({"weight": weights, "bias": bias})


def linear_map(bank: ProbeBank, network: nn.Module) -> LinearMap:
    """Raises a ValueError unless the network is one linear layer, perhaps with a fixed readout."""
    if not isinstance(bank, ClassifierProbe | BinaryProbe | RegressionProbe):
        raise ValueError(
            f"Only classifiers and regressions can be solved. A {type(bank).__name__} needs Adam."
        )
    layer, readout = _layers(network)
    outputs = (layer if readout is None else readout).out_features
    if isinstance(bank, ClassifierProbe):
        if readout is not None:
            return _through_class_vectors(layer, readout)
        if outputs == 2:
            return LinearMap(layer, Logistic(), layer.weight.new_tensor([[-0.5], [0.5]]))
        return LinearMap(layer, Softmax(outputs))
    if (layer.out_features, outputs) != (1, 1):
        raise ValueError(f"Each network of a {type(bank).__name__} must have one output.")
    loss = Logistic() if isinstance(bank, BinaryProbe) else SquaredError()
    if readout is None:
        return LinearMap(layer, loss)
    # The inverse of the scale, or 0 where a constant target has made that 0.
    lift = torch.linalg.pinv(readout.weight)
    return LinearMap(layer, loss, lift, 0 if readout.bias is None else float(readout.bias))


def _layers(network: nn.Module) -> tuple[nn.Linear, Readout | None]:
    # Dropout acts only in Adam's steps.
    parts = [part for part in network.modules() if type(part) not in (nn.Sequential, Dropout)]
    readout = parts[-1] if parts and isinstance(parts[-1], Readout) else None
    match [part for part in parts if part is not readout]:
        case [nn.Linear(bias=Tensor()) as layer] if type(layer) is nn.Linear:
            return layer, readout
    names = ", ".join(type(part).__name__ for part in parts)
    raise ValueError(
        f"Only one linear layer with a bias can be solved. A network of {names} needs Adam."
    )


def _through_class_vectors(layer: nn.Linear, readout: Readout) -> LinearMap:
    """The best weights lie where class vectors differ, which is often a far smaller space."""
    if readout.bias is not None:
        raise ValueError("A classifier whose readout has a bias needs Adam.")
    vectors = readout.weight - readout.weight.mean(0)
    _, lengths, directions = torch.linalg.svd(vectors.double(), full_matrices=False)
    lift = directions[lengths >= FLOOR * lengths[0]].T.to(vectors)
    return LinearMap(layer, ReadoutSoftmax(vectors @ lift), lift)


class Design(NamedTuple):
    """A design matrix, and the members that read it. They share all work that needs no labels."""

    train: DenseRows
    dev: DenseRows
    labels: dict[int, tuple[Tensor, Tensor]]
    """By member, the labels of both: [rows]."""

    def splits(self, index: int) -> tuple[Split, Split]:
        train, dev = self.labels[index]
        return Split(self.train, train), Split(self.dev, dev)


def solve_designs(
    bank: ProbeBank,
    data: Any,
    budget: float | None,
    solve: Callable[[list[Design]], dict[int, Solution]],
) -> list[Solution]:
    """By member. `solve` is given one design or a few small ones, and also answers by member.

    As many designs as fit in `budget` bytes are read together. One that is larger is streamed.
    """
    train = _Reader(bank, data.block(0, data.portion or data.train_size))
    dev = _Reader(bank, data.val_dataloader())
    members, budget = bank.members, _default_budget(bank.device) if budget is None else budget
    alike: dict[object, list[int]] = {}
    for index, member in enumerate(members):
        masks = (split.has_target[member.labels].numpy().tobytes() for split in (train, dev))
        alike.setdefault((member.source, member.columns, *masks), []).append(index)

    def labels_of(indices: list[int]) -> dict[int, tuple[Tensor, Tensor]]:
        return {i: (train.labels_of(members[i]), dev.labels_of(members[i])) for i in indices}

    solutions: dict[int, Solution] = {}
    waiting = list(alike.values())
    while waiting:
        firsts = [members[indices[0]] for indices in waiting]
        sizes = [train.bytes_of(first) + dev.bytes_of(first) for first in firsts]
        fitting = firsts[: _how_many(sizes, budget)]
        train_rows, dev_rows = (
            reader.keep(fitting) if fitting else [reader.stream(firsts[0])]
            for reader in (train, dev)
        )
        while train_rows:  # Popped, so that no rows outlive their solve.
            count = max(_how_many(sizes[: len(train_rows)], TOGETHER_BYTES), 1)
            solutions |= solve(
                [
                    Design(train_rows.pop(0), dev_rows.pop(0), labels_of(indices))
                    for indices in waiting[:count]
                ]
            )
            del waiting[:count], sizes[:count]
    return [solutions[index] for index in bank.everyone]


def _how_many(sizes: Iterable[int], room: float) -> int:
    return sum(total <= room for total in accumulate(sizes))


class _Reader:
    """One split's batches, which must be the same at every pass."""

    def __init__(self, bank: ProbeBank, batches: Iterable[Batch]) -> None:
        self.bank, self.batches = bank, batches
        parts = []
        for batch in batches:
            parts.append(batch["labels"].cpu())
        self.labels = torch.cat(parts, 1)
        self.has_target = (self.labels >= 0) | (not bank.skips_negative_labels)
        self._dtype = next(bank.parameters()).dtype
        self._source_width, self._joins = batch["features"].shape[-1], 1 + ("pairs" in batch)

    def labels_of(self, member: Member) -> Tensor:
        return self.labels[member.labels, self.has_target[member.labels]].to(self.bank.device)

    def bytes_of(self, member: Member) -> int:
        sources = 1 if isinstance(member.source, int) else len(member.source)
        rows = int(self.has_target[member.labels].sum())
        width = len(member.columns) if member.columns else self._source_width
        return rows * sources * width * self._joins * self._dtype.itemsize

    def keep(self, members: Sequence[Member]) -> list[DenseRows]:
        kept: list[list[Tensor]] = [[] for _ in members]
        for batch in self._moved():
            for member, matrices in zip(members, kept, strict=True):
                matrices.append(self._rows(member, batch))
        return list(map(DenseRows, kept))

    def stream(self, member: Member) -> DenseRows:
        return DenseRows(lambda: (self._rows(member, batch) for batch in self._moved()))

    def _moved(self) -> Iterator[Batch]:
        return (self.bank.transfer_batch_to_device(b, self.bank.device, 0) for b in self.batches)

    def _rows(self, member: Member, batch: Batch) -> Tensor:
        """A copy of the member's inputs that have a target."""
        wanted = (batch["labels"][member.labels] >= 0) | (not self.bank.skips_negative_labels)
        return member.inputs(batch).index_select(0, wanted.nonzero()[:, 0]).to(self._dtype)


def _default_budget(device: torch.device) -> float:
    return GPU_SHARE * torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else HOST_BYTES
