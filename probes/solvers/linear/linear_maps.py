"""What a member's network leaves to be solved, and how the answer becomes its weights."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from probes.modules.bank import ProbeBank
from probes.modules.binary import BinaryProbe
from probes.modules.classifier import ClassifierProbe
from probes.modules.regression import RegressionProbe
from probes.networks.layers import Dropout, Readout
from probes.solvers.linear.fits import Fit
from probes.solvers.linear.objectives import (
    Logistic,
    Loss,
    ReadoutSoftmax,
    Softmax,
    SquaredError,
)

# A direction in which class vectors differ by less than this share of the most is rounding.
FLOOR = 1e-5


class LinearMap(NamedTuple):
    layer: nn.Linear
    loss: Loss
    lift: Tensor | None = None
    """[layer's outputs, loss's size], where the layer's outputs are not the loss's own."""
    offset: float = 0
    """What the network adds after the layer."""

    def fill(self, fit: Fit) -> None:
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
