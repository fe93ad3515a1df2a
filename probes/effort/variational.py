"""The variational code of Voita and Titov (2020), with the layers of Louizos et al. (2017)."""

from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor, nn
from torch.nn import functional

from probes.codes import BITS_PER_NAT
from probes.networks.layers import Noisy

FIRST_LOG_VARIANCE = -9.0
# The fit of Molchanov et al. (2017) to the KL divergence from a log-uniform prior.
K1, K2, K3 = 0.63576, 1.87320, 1.48695


class BayesianLinear(Noisy):
    """A linear layer whose weights are Gaussians, times one Gaussian scale for each input.

    It samples in evaluation too: the code pays for the data under weights drawn from the posterior.
    """

    def __init__(self, layer: nn.Linear, seed: int) -> None:
        super().__init__(seed)
        weight = layer.weight.detach()
        self.has_bias = layer.bias is not None
        # The bias is the last column: a weight on a constant input, with no scale.
        mean = torch.cat([weight, layer.bias.detach()[:, None]], 1) if self.has_bias else weight
        self.mean = nn.Parameter(mean.clone())
        self.log_variance = nn.Parameter(torch.full_like(mean, FIRST_LOG_VARIANCE))
        self.scale_mean = nn.Parameter(torch.ones_like(weight[0]))
        self.scale_log_variance = nn.Parameter(torch.full_like(weight[0], FIRST_LOG_VARIANCE))

    def forward(self, inputs: Tensor) -> Tensor:
        """[words, inputs] to [words, outputs]. Each word draws its own pre-activations."""
        width, variance = inputs.shape[-1], self.log_variance.exp()
        scales = self._draw(self.scale_mean, self.scale_log_variance.exp())
        # The scales are drawn once a batch, and so fold into the weights instead of the inputs.
        mean = functional.linear(
            inputs, self.mean[:, :width] * scales, self.mean[:, -1] if self.has_bias else None
        )
        spread = functional.linear(
            inputs.square(),
            variance[:, :width] * scales.square(),
            variance[:, -1] if self.has_bias else None,
        )
        return self._draw(mean, spread + 1e-12)

    def divergence(self) -> Tensor:
        """KL(posterior, prior) in nats: standard normal weights and log-uniform scales."""
        weights = (self.log_variance.exp() + self.mean.square() - 1 - self.log_variance) / 2
        log_alpha = self.scale_log_variance - (self.scale_mean.square() + 1e-8).log()
        scales = K1 - K1 * (K2 + K3 * log_alpha).sigmoid() + functional.softplus(-log_alpha) / 2
        return weights.sum() + scales.sum()

    def _draw(self, mean: Tensor, variance: Tensor) -> Tensor:
        noise = torch.empty_like(mean).normal_(generator=self.generator(mean.device))
        return mean + variance.sqrt() * noise


def make_bayesian(network: nn.Module, seed: int = 0) -> nn.Module:
    """Replace each trained linear layer of `network` with a `BayesianLinear`, in place."""
    network = nn.Sequential(network) if isinstance(network, nn.Linear) else network
    for index, (name, layer) in enumerate(list(network.named_modules())):
        if isinstance(layer, nn.Linear) and layer.weight.requires_grad:
            network.set_submodule(name, BayesianLinear(layer, seed + index))
        elif any(weight.requires_grad for weight in layer.parameters(recurse=False)):
            raise ValueError(f"The variational code has no prior for {type(layer).__name__}.")
    return network


class VariationalCode(Callback):
    """Train a bank of `make_bayesian` classifiers on their codelength, and record it.

    Each list has an entry per member, in bits. The code is `model_bits` plus `data_bits`.
    """

    def __init__(self) -> None:
        self.model_bits: list[float] = []
        self.data_bits: list[float] = []
        self.uniform_bits: list[float] = []

    def state_dict(self) -> dict[str, Any]:
        return {
            "model_bits": self.model_bits,
            "data_bits": self.data_bits,
            "uniform_bits": self.uniform_bits,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)

    def on_train_start(self, trainer: Any, bank: Any) -> None:
        self._batches = trainer.datamodule.block(0, trainer.datamodule.train_size)
        self._targets = bank.measure(self._batches).targets.to(bank.dtype)

    def on_after_backward(self, trainer: Trainer, bank: Any) -> None:
        # The loss is a mean over the batch's targets, so each carries its share of the KL.
        (self._divergence_bits(bank) / self._targets).sum().backward()

    def on_train_end(self, trainer: Trainer, bank: Any) -> None:
        code = bank.measure_code(self._batches)
        self.model_bits = self._divergence_bits(bank).tolist()
        self.data_bits, self.uniform_bits = code.bits.tolist(), code.uniform_bits.tolist()

    @staticmethod
    def _divergence_bits(bank: Any) -> Tensor:
        by_member = [
            torch.stack([m.divergence() for m in network.modules() if type(m) is BayesianLinear])
            for network in bank.networks
        ]
        return torch.stack([layers.sum() for layers in by_member]) * BITS_PER_NAT
